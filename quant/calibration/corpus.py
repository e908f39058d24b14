"""Text for calibration and evaluation: plain files, and conversations as data sets hold them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.messages import checked_messages
from ling_edge.chat.template import Message, Tool
from ling_edge.chat.vocabulary import require_unicode
from ling_edge.errors import LingEdgeError
from ling_edge.text import read_text

_SHAPES = 'Each line must be {"messages": [...]}, a list of messages, or {"text": "..."}.'

_CHARACTERS_PER_TOKEN = 8  # a generous first guess at how much of a long text is needed


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    origin: str = field(default="A conversation", compare=False)  # its file and line, for errors


Document = str | Conversation


def read_documents(path: Path) -> list[Document]:
    """A text file is one document. A .jsonl file holds one on each line."""
    text = read_text(path)
    documents = list[Document]()
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        for number, line in enumerate(text.split("\n"), 1):  # splitlines would also cut at U+2028 inside a string
            if line.strip():
                documents.append(_parse_line(line, f"{path}, line {number}"))
    else:
        documents.append(text)
    documents = [document for document in documents if not isinstance(document, str) or document.strip()]
    if not documents:
        raise LingEdgeError(f"{path} is empty. Give a file that holds some text.")
    return documents


def read_domains(folder: Path) -> dict[str, list[Document]]:
    """The documents of each DOMAIN.txt and DOMAIN.jsonl in a folder."""
    return {path.stem: read_documents(path) for path in sorted(folder.iterdir()) if path.suffix in (".txt", ".jsonl")}


def encode_documents(documents: Iterable[Document], files: ChatFiles, max_tokens: int | None = None) -> list[list[int]]:
    """The tokens of each document. Given `max_tokens`, it stops when there are that many in all."""
    encoded = []
    left = max_tokens
    for document in documents:
        if left is not None and left <= 0:
            break
        encoded.append(_encode(document, files, left))
        left = None if left is None else left - len(encoded[-1])
    return encoded


def _encode(document: Document, files: ChatFiles, limit: int | None) -> list[int]:
    if isinstance(document, Conversation):
        think = any(
            message.get("reasoning_content") or "</think>" in message["content"] for message in document.messages
        )
        try:
            return files.encode_conversation(document.messages, document.tools, think, open_reply=False)[:limit]
        except LingEdgeError as error:
            raise LingEdgeError(f"{document.origin}: {error}") from None
    characters = len(document) if limit is None else _CHARACTERS_PER_TOKEN * (limit + 64)
    # A cut changes the tokens just before it, so it must lie well past the last one that is kept.
    while len(tokens := files.vocabulary.encode(document[:characters])) < (limit or 0) + 64:
        if characters >= len(document):
            break
        characters *= 2
    return tokens[:limit]


def _parse_line(line: str, origin: str) -> Document:
    try:
        entry = _parse_json(line, "This line")
        entry = {"messages": entry} if isinstance(entry, list) else entry
        if isinstance(entry, dict) and entry.get("messages") is not None:
            messages = [
                message | {"tool_calls": _listed(message.get("tool_calls") or [], "tool_calls")}
                for message in _listed(entry["messages"], "messages")
            ]
            return Conversation(checked_messages(messages), _listed(entry.get("tools") or [], "tools"), origin)
        if isinstance(entry, dict) and isinstance(entry.get("text"), str):
            return require_unicode(entry["text"])
        raise LingEdgeError(f"It holds neither messages nor text. {_SHAPES}")
    except LingEdgeError as error:
        raise LingEdgeError(f"{origin}: {error}") from None


def _parse_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise LingEdgeError(f"{subject} is not valid JSON ({cause}). Each line must be one whole entry.") from None


def _listed(value: Any, name: str) -> list[Any]:
    """Tables with a fixed schema keep nested values as JSON in a string."""
    value = _parse_json(value, f'"{name}"') if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise LingEdgeError(f'"{name}" is not a list of objects. Mend or remove the line.')
    return value
