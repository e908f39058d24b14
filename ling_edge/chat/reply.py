"""Splits what the model writes into reasoning, answer and tool calls, as it arrives."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ling_edge.chat.files import END_OF_TURN
from ling_edge.chat.template import Tool
from ling_edge.engine.engine import Usage

_CALL, _CALL_END, _THINK_END = "<tool_call>", "</tool_call>", "</think>"
_ARGUMENT = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
_NAME = re.compile(r"\s*([^\s<\\]*)")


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
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning, **calls}


class ReplyReader:
    """Fills in `reply` as the deltas are taken from `read`."""

    def __init__(self, reply: Reply, thinking: bool, tools: Sequence[Tool]) -> None:
        self._reply, self._tools = reply, tools
        # The prompt has already opened the reasoning. A call may begin before it is closed.
        self._section: Literal["reasoning", "content", "call"] = "reasoning" if thinking else "content"
        self._call = ""

    def read(self, pieces: Iterable[str]) -> Iterator[Delta]:
        yield from self._split(pieces)
        if self._section == "reasoning" and self._reply.usage.finish == "stop":
            # The turn ended with its reasoning still open, so that was the answer.
            self._section, answer, self._reply.reasoning = "content", self._reply.reasoning, ""
            yield from self._take(answer)

    def _split(self, pieces: Iterable[str]) -> Iterator[Delta]:
        held = ""
        for piece in pieces:
            held += piece
            while found := re.search("|".join(map(re.escape, self._markers())), held):
                yield from self._take(held[: found.start()])
                if found[0] == END_OF_TURN:  # the model sometimes spells it in ordinary tokens
                    self._reply.usage.finish = "stop"
                    return
                self._cross(found[0])
                held = held[found.end() :]
            start = held.rfind("<")
            if start < 0 or not any(marker.startswith(held[start:]) for marker in self._markers()):
                start = len(held)
            yield from self._take(held[:start])
            held = held[start:]
        yield from self._take(held)

    def _markers(self) -> list[str]:
        if self._section == "call":
            return [END_OF_TURN, _CALL_END]
        # With no tools on offer, a call is only text that the model was asked to write.
        opening = [_CALL] if self._tools else []
        closing = [_THINK_END] if self._section == "reasoning" or self._reply.tool_calls else []
        return [END_OF_TURN, *opening, *closing]

    def _cross(self, marker: str) -> None:
        if self._call.rfind("<arg_value>") > self._call.rfind("</arg_value>"):
            self._call += marker  # it is part of a value
            return
        if marker == _CALL_END:  # a call that is cut off never gets here
            self._reply.tool_calls.append(parse_call(self._call, self._tools))
        self._section, self._call = "call" if marker == _CALL else "content", ""

    def _take(self, text: str) -> Iterator[Delta]:
        if self._section == "call":
            self._call += text
            return
        so_far = getattr(self._reply, self._section)
        if text := text if so_far else text.lstrip("\n"):
            setattr(self._reply, self._section, so_far + text)
            yield Delta(self._section, text)


def parse_call(text: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Strings are written raw and other values as JSON, so only the tool's schema tells "123" from 123."""
    name = _NAME.findall(text)[0]
    functions = (tool.get("function", tool) for tool in tools)
    parameters = next((function.get("parameters") for function in functions if function.get("name") == name), None)
    schemas = (parameters or {}).get("properties", {})
    arguments = {key.strip(): _typed(value, schemas.get(key.strip(), {})) for key, value in _ARGUMENT.findall(text)}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _allows(schema: Any, kind: str, value: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    listed = value in schema.get("enum", ()) or ("const" in schema and schema["const"] == value)
    return listed or kind in str(schema.get("type")) or any(_allows(option, kind, value) for option in options)


def _typed(value: str, schema: Any) -> Any:
    if _allows(schema, "string", value) and not (value == "null" and _allows(schema, "null", None)):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value
