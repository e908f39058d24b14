"""Groups a reply's events into blocks: the reasoning, each stretch of text, and each call."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from ling_edge.server.protocols.base import new_id
from ling_edge.server.protocols.requests.tools import CUSTOM_ARGUMENT, ClientTool, Toolbox

type Kind = Literal["reasoning", "text", "call"]

_NO_TOOL = ClientTool("")
_CUSTOM_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# This matches as much of a JSON string's inside as can be decoded. A surrogate pair is taken only as a whole.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


@dataclass
class Block:
    """A block is what Messages calls a content block, and Responses an output item."""

    kind: Kind
    index: int
    tool: ClientTool = _NO_TOOL  # of a call
    id: str = field(default_factory=new_id)
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        """The text so far. That of a call is its arguments as JSON, or the free text of a custom tool."""
        return "".join(self.pieces)


class Step(NamedTuple):
    """A block opens, grows by any number of pieces, and closes. A call that was cut off never closes."""

    action: Literal["open", "grow", "close"]
    block: Block
    piece: str = ""


class Blocks:
    """This turns the events of one reply into steps. A whole answer is made of the blocks that have closed."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.closed: list[Block] = []
        self.finish = Finish("length")  # until the reply has ended by itself
        self._toolbox = toolbox
        self._open: Block | None = None
        self._count = 0

    def steps(self, events: Iterable[Event]) -> Iterator[Step]:
        tool = _NO_TOOL
        custom_input = _CustomInput()
        for event in events:
            match event:
                case Reasoning(text):
                    yield from self._grow("reasoning", text)
                case Text(text):
                    yield from self._grow("text", text)
                case CallStart(name):
                    # The call opens with its first arguments, since some clients run a call that has none.
                    yield from self._close()
                    tool = self._toolbox.client_tools[name]
                    custom_input = _CustomInput()
                case Arguments(text):
                    yield from self._grow("call", custom_input.read(text) if tool.custom else text, tool)
                case CallEnd():
                    if tool.custom:
                        yield from self._grow("call", custom_input.rest(), tool)
                    yield from self._close()
                case Finish(reason):
                    self.finish = event
                    if self._open and self._open.kind != "call":
                        self._open.cut_off = reason == "length"
                        yield from self._close()

    def _grow(self, kind: Kind, piece: str, tool: ClientTool = _NO_TOOL) -> Iterator[Step]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, self._count, tool)
            self._count += 1
            yield Step("open", self._open)
        if piece:
            self._open.pieces.append(piece)
            yield Step("grow", self._open, piece)

    def _close(self) -> Iterator[Step]:
        if block := self._open:
            self._open = None
            self.closed.append(block)
            yield Step("close", block)


class _CustomInput:
    """This takes a custom tool's free text out of the JSON arguments, as they arrive."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._unread = ""
        self._inside = False
        self._length = 0  # of the text that has been returned

    def read(self, piece: str) -> str:
        self._arguments.append(piece)
        self._unread += piece
        if not self._inside:
            opening = _CUSTOM_OPENING.match(self._unread)
            if opening is None:
                return ""
            self._inside = True
            self._unread = self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole  # the pattern also matches nothing
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"')
        self._length += len(text)
        return text

    def rest(self) -> str:
        """Returns what `read` has not, which is all of the text if the model wrote another argument ahead of it."""
        return str(json.loads("".join(self._arguments))[CUSTOM_ARGUMENT])[self._length :]
