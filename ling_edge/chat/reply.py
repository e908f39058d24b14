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
_AFTER_A_NAME = calls.FIRST_KEY, calls.CLOSE, END_OF_TURN
_LONGEST_HEADING = 300


class Delta(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    def __str__(self) -> str:
        return self.content

    @property
    def message(self) -> dict[str, Any]:
        """This turn, to append to the conversation."""
        made = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning, **made}


def _unfinished(text: str, endings: Iterable[str]) -> int:
    """Where the end of the text could be the start of one of those, or else its length."""
    starts = (
        start
        for ending in endings
        for start in range(max(len(text) - len(ending) + 1, 0), len(text))
        if text[start] == ending[0] and ending.startswith(text[start:])
    )
    return min(starts, default=len(text))


class StopStrings:
    """Holds back text that may turn out to begin one."""

    def __init__(self, strings: str | Sequence[str]) -> None:
        self._strings = [strings] if isinstance(strings, str) else list(strings)
        self._held = ""
        self.met = False
        if not all(isinstance(string, str) and 0 < len(string) <= 1000 for string in self._strings):
            raise LingEdgeError("Each stop string must be text of 1 to 1,000 characters.")

    def take(self, text: str, last: bool = False) -> str:
        text = "" if self.met else self._held + text
        self._held = ""
        # The one that is complete first, so that it does not matter how the text was split.
        found = [(start + len(each), start) for each in self._strings if (start := text.find(each)) >= 0]
        if found:
            self.met = True
            return text[: min(found)[1]]
        end = len(text) if last else _unfinished(text, self._strings)
        self._held = text[end:]
        return text[:end]


def read_plain(reply: Reply, pieces: Iterable[str], stops: StopStrings) -> Iterator[Delta]:
    """For text that follows no template."""
    for piece in chain(pieces, [None]):
        if text := stops.take(piece or "", last=piece is None):
            reply.content += text
            yield Delta("content", text)
        if stops.met:
            reply.usage.finish = "stop"
            return


class ReplyReader:
    """Fills in `reply` as the deltas are taken from `read`.

    Line breaks that the template puts around reasoning and calls are left out, so a turn renders as it was written.
    """

    def __init__(
        self,
        reply: Reply,
        thinking: bool,
        tools: Sequence[Tool],
        stop: str | Sequence[str] = (),
        one_call: bool = False,
    ) -> None:
        self._reply = reply
        self._tools = tools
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
        if self._section == "call" and by_itself:  # only tags are missing. One that was cut off is dropped.
            self._reply.tool_calls.append(calls.parse_call(self._call, self._tools))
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
        held = ""
        for piece in chain(pieces, [None]):
            held += piece or ""
            while found := re.search("|".join(map(re.escape, self._markers())), held):
                marker = found[0]
                rest = held[found.end() :]
                opens = marker != calls.OPEN or self._opens_call(rest, last=piece is None)
                yield from self._take(held[: found.end() if opens is False else found.start()])
                held = marker + rest if opens is None else rest
                if opens and not self._stops.met:
                    self._cross(marker)
                if self._ended or self._stops.met:
                    return
                if opens is None:
                    break
            else:
                start = len(held) if piece is None else _unfinished(held, self._markers())
                yield from self._take(held[:start])
                held = held[start:]
            if self._stops.met:
                return

    def _opens_call(self, rest: str, last: bool) -> bool | None:
        """Prose may mention the tag too. None is "too early to tell"."""
        heading = calls.HEADING.match(rest[:_LONGEST_HEADING])
        assert heading
        following = rest[heading.end() :]
        if following.startswith(_AFTER_A_NAME[:2]):
            return bool(heading[1])
        if following.startswith(END_OF_TURN) or (last and self._reply.usage.finish == "stop"):
            return heading[1] in functions(self._tools) and (not following or following.startswith("<"))
        return (last or None) if any(tag.startswith(following) for tag in _AFTER_A_NAME) else False

    def _markers(self) -> list[str]:
        """The model sometimes spells the end of its turn in ordinary tokens."""
        if self._section == "call":
            return [END_OF_TURN, calls.CLOSE]
        # With no tools on offer, a call is only text that the model was asked to write.
        opening = [calls.OPEN] if self._tools else []
        closing = [_THINK_END] if self._section == "reasoning" or self._reply.tool_calls else []
        return [END_OF_TURN, *opening, *closing]

    def _cross(self, marker: str) -> None:
        if self._section == "call" and not calls.can_close(self._call):
            self._call += marker
        elif marker == END_OF_TURN:
            self._ended = True
        else:
            if marker == calls.CLOSE:
                self._reply.tool_calls.append(calls.parse_call(self._call, self._tools))
                self._ended = self._one_call
            self._section = "call" if marker == calls.OPEN else "content"
            self._call = ""
            self._opening = True
            self._breaks = "\n" if self._reply.content else ""

    def _take(self, text: str) -> Iterator[Delta]:
        if self._section == "call":
            self._call += text
        elif text := text.lstrip("\n") if self._opening else text:
            text = self._breaks + text
            self._opening = False
            shown = text.rstrip("\n")
            self._breaks = text[len(shown) :]
            yield from self._add(self._section, self._stops.take(shown) if self._section == "content" else shown)

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> Iterator[Delta]:
        if text:
            setattr(self._reply, kind, getattr(self._reply, kind) + text)
            yield Delta(kind, text)
