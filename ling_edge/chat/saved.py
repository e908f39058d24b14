"""A conversation in a file: JSON with `messages`, as a request has them."""

import json
from collections.abc import Sequence
from pathlib import Path

from ling_edge.atomic import replacing
from ling_edge.chat.messages import checked_messages, map_strings
from ling_edge.chat.template import Message
from ling_edge.chat.vocabulary import require_unicode
from ling_edge.errors import LingEdgeError
from ling_edge.text import read_text

_MOST_BYTES = 1 << 26


def save_chat(path: Path, messages: Sequence[Message]) -> None:
    with replacing(path) as partial:
        saved = {"messages": checked_messages(messages)}
        partial.write_text(json.dumps(saved, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def load_chat(path: Path) -> tuple[list[Message], bool]:
    """Returns the messages, and whether they are all that the file holds."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise LingEdgeError(f"{path} is not a file of up to 64 MiB. Name one that /save wrote.")
    try:
        saved = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LingEdgeError(f"{path} is not JSON ({error}). Mend that, or name a file that /save wrote.") from None
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise LingEdgeError(f'{path} holds no list of "messages". Name a file that /save wrote.')
    try:
        checked = map_strings(checked_messages(messages), require_unicode)
    except (LingEdgeError, RecursionError) as error:
        raise LingEdgeError(f"{path}: {error}") from None
    return checked, saved == {"messages": checked}
