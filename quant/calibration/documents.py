"""The documents that a data set yields, their tokens, and the count of the rows that yield none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.template import Message, Tool
from ling_edge.errors import LingEdgeError
from ling_edge.progress import Notify, no_notices

_CHARACTERS_PER_TOKEN = 8  # a generous first guess at how much of a long text is needed
_CUT_MARGIN = 64  # tokens before a cut in a text that the cut may change
_LONGEST_CAUSE = 300  # characters


class Origin(NamedTuple):
    """An origin is the file and line at which a row begins."""

    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation is a document that goes through the chat template."""

    messages: list[Message]
    tools: list[Tool]
    origin: Origin = field(compare=False)


Document = str | Conversation


class SkippedRows:
    """Counts a data set's unusable rows, so that one notice can cover those of the reader and of the template."""

    def __init__(self, notify: Notify = no_notices) -> None:
        self.count = 0
        self._notify = notify
        self._first: tuple[Origin, str] | None = None

    def add(self, origin: Origin, cause: str) -> None:
        self.count += 1
        if self._first is None or origin < self._first[0]:
            self._first = origin, cause[:_LONGEST_CAUSE]

    def __str__(self) -> str:
        if self._first is None:
            return "No row was skipped."
        origin, cause = self._first
        if self.count == 1:
            return f"Skipped 1 unusable row, at {origin}: {cause}"
        return f"Skipped {self.count:,} unusable rows. The first is at {origin}: {cause}"

    def report(self) -> None:
        """Gives the notice if there is anything to say, and only once however often the text is used."""
        if self.count:
            self._notify(str(self))
        self._notify = no_notices


def encode_documents(
    documents: Iterable[Document], files: ChatFiles, skipped: SkippedRows, max_tokens: int | None = None
) -> Iterator[tuple[Document, list[int]]]:
    """Yields each usable document with its tokens. Given `max_tokens`, it stops when there are that many in all."""
    left = max_tokens
    for document in documents:
        if isinstance(document, str):
            tokens = _text_tokens(document, files, left)
        else:
            try:
                tokens = _conversation_tokens(document, files)[:left]
            except (LingEdgeError, RecursionError) as error:
                skipped.add(document.origin, str(error))
                continue
        yield document, tokens
        if left is not None:
            left -= len(tokens)
            if left <= 0:
                return


def _conversation_tokens(conversation: Conversation, files: ChatFiles) -> list[int]:
    messages = conversation.messages
    think = any(message.get("reasoning_content") for message in messages)
    return files.encode_conversation(messages, conversation.tools, think, open_reply=False)


def _text_tokens(text: str, files: ChatFiles, limit: int | None) -> list[int]:
    """With a limit, only as much of the text is tokenized as settles that many tokens."""
    if limit is None:
        return files.vocabulary.encode(text)
    needed = limit + _CUT_MARGIN
    characters = _CHARACTERS_PER_TOKEN * needed
    while True:
        tokens = files.vocabulary.encode(text[:characters])
        if len(tokens) >= needed or characters >= len(text):
            return tokens[:limit]
        characters *= 2
