"""Splits what the model writes into reasoning, answer and tool calls, as it arrives."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

from ling_edge.chat import calls
from ling_edge.chat.files import END_OF_TURN
from ling_edge.chat.messages import functions
from ling_edge.chat.template import Tool
from ling_edge.engine.engine import Usage
from ling_edge.errors import LingEdgeError

_THINK_END = "</think>"
_CALL_TAGS = (calls.FIRST_KEY, calls.CLOSE)  # one of these follows the name in a call
_LONGEST_HEADING = 300


class Delta(NamedTuple):
    """A delta is the next piece of a reply's reasoning or of its answer."""

    kind: Literal["reasoning", "content"]
    text: str


@dataclass
class Reply:
    """A reply is one turn of the model: its answer, its reasoning, its tool calls and what they cost."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    reasoning_tokens: int = 0

    def __str__(self) -> str:
        return self.content

    @property
    def message(self) -> dict[str, Any]:
        """This turn as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


def _unfinished(text: str, endings: Sequence[str]) -> int:
    """Returns where the text's tail could be the start of one of the endings, or else the text's length."""
    longest = max(map(len, endings), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        tail = text[start:]
        if any(ending.startswith(tail) for ending in endings):
            return start
    return len(text)


def stop_strings(stop: str | Sequence[str]) -> list[str]:
    """Checks the option `stop`, and returns it as a list."""
    strings = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(string, str) and 0 < len(string) <= 1000 for string in strings):
        raise LingEdgeError("Each stop string must be text of 1 to 1,000 characters.")
    return strings


class StopStrings:
    """This filter ends a text at its first stop string, and holds back text that may turn out to begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._pending = ""
        self.met = False

    def take(self, text: str, last: bool = False) -> str:
        """Takes the next piece, and returns the text that can be shown."""
        if self.met:
            return ""
        text = self._pending + text
        spans = []
        for string in self._strings:
            start = text.find(string)
            if start >= 0:
                spans.append((start + len(string), start))
        if spans:
            self.met = True
            _, start = min(spans)  # the one that is complete first, so that it does not matter how the text was split
            return text[:start]
        end = len(text) if last else _unfinished(text, self._strings)
        self._pending = text[end:]
        return text[:end]


def read_plain(reply: Reply, pieces: Iterable[str], stop: Sequence[str]) -> Iterator[Delta]:
    """Fills in `reply` from text that follows no template, as the deltas are taken."""
    stops = StopStrings(stop)
    for piece in chain(pieces, [None]):
        if text := stops.take(piece or "", last=piece is None):
            reply.content += text
            yield Delta("content", text)
        if stops.met:
            reply.usage.finish = "stop"
            return


class ReplyReader:
    """A reader parses one turn of a chat, and fills in `reply` as the deltas are taken from `read`.

    Line breaks that the template puts around reasoning and calls are left out, so a turn renders as it was written.
    """

    def __init__(
        self,
        reply: Reply,
        thinking: bool,
        tools: Sequence[Tool],
        stop: Sequence[str] = (),
        one_call: bool = False,
    ) -> None:
        self._reply = reply
        self._functions = functions(tools)
        self._stops = StopStrings(stop)
        self._one_call = one_call
        # The prompt has already opened the reasoning. A call may begin before it is closed.
        self._section: Literal["reasoning", "content", "call"] = "reasoning" if thinking else "content"
        self._call = ""
        self._breaks = ""
        self._opening = True
        self._ended = False

    def read(self, pieces: Iterable[str]) -> Iterator[Delta]:
        yield from self._split(pieces)
        by_itself = self._ended or self._reply.usage.finish == "stop"
        if self._section == "call" and by_itself:
            # Only its closing tags are missing. A call that was cut off is dropped.
            self._reply.tool_calls.append(calls.parse_call(self._call, self._functions))
        if self._section == "reasoning" and by_itself:
            # The turn ended with its reasoning still open, so that was the answer.
            self._section = "content"
            self._breaks = ""
            answer = self._reply.reasoning
            self._reply.reasoning = ""
            yield from self._take(answer)
        closing = self._breaks if self._section == "content" and not self._reply.tool_calls else ""
        yield from self._add("content", self._stops.take(closing, last=True))
        if self._ended or self._stops.met:
            self._reply.usage.finish = "stop"

    def _split(self, pieces: Iterable[str]) -> Iterator[Delta]:
        pending = ""
        for piece in chain(pieces, [None]):
            last = piece is None
            pending += piece or ""
            while found := re.search("|".join(map(re.escape, self._markers())), pending):
                marker = found[0]
                before = pending[: found.start()]
                rest = pending[found.end() :]
                is_marker = marker != calls.OPEN or self._opens_call(rest, last)
                if is_marker is None:
                    yield from self._take(before)
                    pending = marker + rest
                    break
                yield from self._take(before if is_marker else before + marker)
                pending = rest
                if is_marker and not self._stops.met:
                    self._cross(marker)
                if self._ended or self._stops.met:
                    return
            else:
                start = len(pending) if last else _unfinished(pending, self._markers())
                yield from self._take(pending[:start])
                pending = pending[start:]
            if self._stops.met:
                return

    def _opens_call(self, rest: str, last: bool) -> bool | None:
        """Says whether the tag before `rest` opens a call, since prose may mention it too. None means too early."""
        heading = calls.HEADING.match(rest[:_LONGEST_HEADING])
        assert heading
        name = heading[1]
        following = rest[heading.end() :]
        if following.startswith(_CALL_TAGS):
            return bool(name)
        if following.startswith(END_OF_TURN) or (last and self._reply.usage.finish == "stop"):
            return name in self._functions and (not following or following.startswith("<"))
        if not any(tag.startswith(following) for tag in (*_CALL_TAGS, END_OF_TURN)):
            return False
        return True if last else None

    def _markers(self) -> list[str]:
        """Returns the markers that can end the present section."""
        markers = [END_OF_TURN]  # the model sometimes spells it in ordinary tokens
        if self._section == "call":
            return [*markers, calls.CLOSE]
        if self._functions:  # with no tools on offer, a call is only text that the model was asked to write
            markers.append(calls.OPEN)
        if self._section == "reasoning" or self._reply.tool_calls:
            markers.append(_THINK_END)
        return markers

    def _cross(self, marker: str) -> None:
        if self._section == "call" and not calls.can_close(self._call):
            self._call += marker
        elif marker == END_OF_TURN:
            self._ended = True
        else:
            if marker == calls.CLOSE:
                self._reply.tool_calls.append(calls.parse_call(self._call, self._functions))
                self._ended = self._one_call
            self._section = "call" if marker == calls.OPEN else "content"
            self._call = ""
            self._opening = True
            self._breaks = "\n" if self._reply.content else ""

    def _take(self, text: str) -> Iterator[Delta]:
        if self._section == "call":
            self._call += text
            return
        if self._opening:
            text = text.lstrip("\n")
        if not text:
            return
        self._opening = False
        shown = text.rstrip("\n")
        if not shown:
            self._breaks += text
            return
        trailing_breaks = text[len(shown) :]
        shown = self._breaks + shown
        self._breaks = trailing_breaks
        if self._section == "content":
            shown = self._stops.take(shown)
        yield from self._add(self._section, shown)

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> Iterator[Delta]:
        if text:
            setattr(self._reply, kind, getattr(self._reply, kind) + text)
            yield Delta(kind, text)
