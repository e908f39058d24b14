"""The events that a reply is parsed into. The terminal, the Python API and every protocol read these.

A reply is any `Reasoning`, then `Text` and calls in the order in which they were written, then one `Finish`. A call is
a `CallStart`, its `Arguments` and a `CallEnd`. Only a call that was cut off lacks its `CallEnd`, and `Finish` follows.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's thinking."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """A call to one of the offered tools begins."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """The next piece of the open call's arguments. Joined, the pieces of a whole call are one JSON object."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """The open call is whole, and may be run."""


@dataclass(frozen=True)
class Finish:
    """The reply has ended."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None  # the one that ended it, if any did


type Event = Reasoning | Text | CallStart | Arguments | CallEnd | Finish
