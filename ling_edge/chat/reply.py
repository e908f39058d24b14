"""A reply, and the stream of events from which it is put together."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from ling_edge.chat.parsing.parser import ReplyParser
from ling_edge.chat.parsing.stops import StopStrings
from ling_edge.chat.vocabulary import Vocabulary
from ling_edge.engine.sequence import Usage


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
    reasoning_tokens: int = 0  # of `usage.new_tokens`

    def __str__(self) -> str:
        return self.content

    @property
    def message(self) -> dict[str, Any]:
        """This turn as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class ReplyStream:
    """A stream yields one reply as deltas or as events. `reply` holds what has been taken so far."""

    def __init__(self, reply: Reply, events: Iterable[Event]) -> None:
        self.reply = reply
        self._events = _recorded(reply, events)

    def events(self) -> Iterator[Event]:
        return self._events

    def whole(self) -> Reply:
        """Takes the rest of the reply, and returns it."""
        for _ in self._events:
            pass
        return self.reply

    def __iter__(self) -> Iterator[Delta]:
        for event in self._events:
            if isinstance(event, Reasoning | Text):
                yield Delta("reasoning" if isinstance(event, Reasoning) else "content", event.text)


def _recorded(reply: Reply, events: Iterable[Event]) -> Iterator[Event]:
    name = ""
    arguments: list[str] = []
    for event in events:
        match event:
            case Reasoning(text):
                reply.reasoning += text
            case Text(text):
                reply.content += text
            case CallStart():
                name = event.name
                arguments.clear()
            case Arguments(text):
                arguments.append(text)
            case CallEnd():
                function = {"name": name, "arguments": json.loads("".join(arguments))}
                reply.tool_calls.append({"type": "function", "function": function})
            case Finish(reason):
                reply.usage.finish = "length" if reason == "length" else "stop"
        yield event


def chat_events(
    parser: ReplyParser, tokens: Generator[int], reply: Reply, remember: Callable[[list[int]], object]
) -> Iterator[Event]:
    """Parses a chat's reply. `remember` gets its tokens when `reply` is whole, before a client can answer it."""
    written = []
    with closing(tokens):
        for token in tokens:
            if not parser.ends_turn(token):
                written.append(token)
            events = parser.take(token)
            reply.reasoning_tokens = parser.reasoning_tokens
            yield from events
            if parser.has_ended:
                break
    *events, finish = parser.finish(is_cut_off=reply.usage.finish != "stop")
    reply.reasoning_tokens = parser.reasoning_tokens
    yield from events
    if not reply.reasoning_tokens:  # reasoning that was never closed has become the answer
        reply.reasoning = ""
    remember(written)
    yield finish


def text_events(vocabulary: Vocabulary, tokens: Generator[int], stop: Sequence[str], usage: Usage) -> Iterator[Event]:
    """Returns the events of text that follows no template."""
    stops = StopStrings(stop)
    with closing(tokens):
        for piece in vocabulary.decode(tokens):
            if text := stops.take(piece):
                yield Text(text)
            if stops.met:
                break
    if text := stops.flush():
        yield Text(text)
    yield Finish("stop" if stops.met or usage.finish == "stop" else "length", stops.met)
