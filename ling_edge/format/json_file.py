"""Reads a model's JSON files, with a message for each way in which one can be wrong."""

import json
from pathlib import Path
from typing import Any

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer


def read_json(path: Path, remedy: str | None = None) -> dict[str, Any]:
    """`remedy` replaces the usual advice at the end of an error's message."""
    refuse_pointer(path)
    mending = remedy or "Mend it or download it again."
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        fetching = remedy or "Download or copy the model's folder again, whole."
        raise LingEdgeError(f"{path} is missing. {fetching}") from None
    except (ValueError, RecursionError) as error:
        raise LingEdgeError(f"{path} is not valid JSON ({error}). {mending}") from None
    if not isinstance(content, dict):
        raise LingEdgeError(f"{path} does not hold a JSON object. {mending}")
    return content
