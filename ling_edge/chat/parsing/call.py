"""Reads one tool call, from just after its opening tag.

The guide keeps the model from leaving a tag out. The reader still mends such a call where its meaning is plain, since
no guide holds a call while it is unknown whether a `</think>` before it was quoted.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Event
from ling_edge.chat.parsing.arguments import ArgumentWriter
from ling_edge.chat.parsing.quoting import SourceText
from ling_edge.chat.parsing.signatures import Filled, Signature
from ling_edge.chat.parsing.tags import Piece, Tag

# The name, and a first key that lacks its opening tag. The model sometimes spells a line break.
_HEADING = re.compile(r"\s*+([^\s\\]*+)(?:\s|\\n?)*+(\S*+)")
_SPACING = re.compile(r"(?:[\s.,]|\\n?)*+")
_LONGEST_HEADING = 300
_LONGEST_GAP = 8
_ARGUMENT_ENDINGS = (Tag.KEY, Tag.CALL_END, Tag.CALL)


class Place(Enum):
    """This is how far a reader has come. The last three places are final."""

    NAME = auto()
    BETWEEN_ARGUMENTS = auto()
    KEY = auto()
    BEFORE_VALUE = auto()
    VALUE = auto()
    AFTER_QUOTED_END = auto()  # what follows will show whether a `</arg_value>` was part of the value
    WHOLE = auto()
    BROKEN = auto()
    NO_CALL = auto()  # the opening tag was only mentioned


class CallReader:
    """A reader is fed the pieces of one call. It emits `CallEnd` only if the call is whole, with its required keys."""

    def __init__(self, tools: Mapping[str, Signature], in_reasoning: bool) -> None:
        self._tools = tools
        self._in_reasoning = in_reasoning
        self._events: list[Event] = []
        self._text: list[str] = []  # since the last tag, outside a value
        self._source = SourceText()
        self._quoted_tags = set[Tag]()  # in this value
        self._inner_values = 0  # how many values of a quoted call are open
        self._has_started = False
        self.ends_in_quoted_call = False
        self.place = Place.NAME
        self.signature: Signature  # these two are set when the name is whole
        self.arguments: ArgumentWriter

    @property
    def filled(self) -> Filled:
        """The arguments so far, if the call goes on with its next key or its closing tag."""
        return self.arguments.filled_if_closed() if self.place is Place.AFTER_QUOTED_END else self.arguments.filled

    def take(self, piece: Piece) -> list[Event]:
        if piece.tag:
            self._take_tag(piece.tag)
        else:
            self._take_text(piece.text)
        return self._take_events()

    def end(self) -> list[Event]:
        """The model has ended its turn. A call that lacks only its closing tag is kept."""
        if self.place is Place.NAME:
            name, _ = self._heading()
            if name not in self._tools:
                self.place = Place.NO_CALL
            elif not any(variant.keys for variant in self._tools[name].variants):
                self._take_tag(Tag.CALL_END)
        elif self.place in (Place.BETWEEN_ARGUMENTS, Place.AFTER_QUOTED_END):
            self._take_tag(Tag.CALL_END)
        if self.place not in (Place.WHOLE, Place.NO_CALL):
            self.place = Place.BROKEN
        return self._take_events()

    def is_text_in_value(self, tag: Tag) -> bool:
        """Says whether the tag would be quoted, at this point of a value."""
        if self._quoted_tags or self._source.quotes:
            return True
        if tag in (Tag.THINK, Tag.THINK_END) and not self._in_reasoning:
            return True
        return tag in (Tag.THINK, Tag.CALL) and self._source.last == "\n"

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        if self._has_started and (text := self.arguments.take_output()):
            events.append(Arguments(text))
        if self.place is Place.WHOLE:
            events.append(CallEnd())
        return events

    def _take_text(self, text: str) -> None:
        if self.place is Place.VALUE:
            self._extend_value(text)
            return
        self._text.append(text)
        if self.place is Place.NAME and not self._could_be_heading():
            self.place = Place.NO_CALL
        elif self.place is Place.BEFORE_VALUE and not self._is_gap():
            self.place = Place.VALUE  # its opening tag was left out
            self._extend_value(self._take_written().lstrip("\n"))
        elif self.place is Place.AFTER_QUOTED_END and not self._is_gap():
            self._resume_value()

    def _take_tag(self, tag: Tag) -> None:
        match self.place, tag:
            case Place.NAME, _:
                self._end_heading(tag)
            case Place.BETWEEN_ARGUMENTS, Tag.KEY:
                self._text.clear()
                self.place = Place.KEY
            case Place.BETWEEN_ARGUMENTS, Tag.CALL_END | Tag.CALL if self.filled.is_complete:
                self.arguments.close()
                self.place = Place.WHOLE
            case Place.BETWEEN_ARGUMENTS | Place.KEY, Tag.KEY_END:
                self._end_key()
            case Place.KEY, Tag.VALUE:
                self._take_tag(Tag.KEY_END)
                self._take_tag(Tag.VALUE)
            case Place.BEFORE_VALUE, Tag.VALUE:
                self._text.clear()
                self.place = Place.VALUE
            case Place.VALUE, _:
                self._take_tag_in_value(tag)
            case Place.AFTER_QUOTED_END, _:
                if tag in _ARGUMENT_ENDINGS:
                    self._end_value(by_its_tag=True)
                else:
                    self._resume_value()
                self._take_tag(tag)
            case _:
                self.place = Place.BROKEN

    def _take_written(self) -> str:
        text = "".join(self._text)
        self._text.clear()
        return text

    def _is_gap(self) -> bool:
        text = "".join(self._text)
        if len(text) > _LONGEST_GAP:
            return False
        return text.isspace() or (self.place is Place.BEFORE_VALUE and text.strip() in ("\\", "\\n"))

    def _heading(self) -> tuple[str, str]:
        """Returns the name and the key in the text after the opening tag, or empty strings if that is prose."""
        text = "".join(self._text)
        found = _HEADING.fullmatch(text) if len(text) <= _LONGEST_HEADING else None
        return (found[1], found[2]) if found else ("", "")

    def _could_be_heading(self) -> bool:
        start = "".join(self._text).lstrip()
        if not start:
            return self._is_gap()
        return self._heading()[0] in self._tools or any(name.startswith(start) for name in self._tools)

    def _end_heading(self, tag: Tag) -> None:
        name, key = self._heading()
        signature = self._tools.get(name)
        expected = (Tag.KEY_END,) if key else (Tag.KEY, Tag.CALL_END)
        if not signature or tag not in expected or (tag is Tag.CALL_END and not Filled(signature.variants).is_complete):
            self.place = Place.NO_CALL
            return
        self._has_started = True
        self.signature = signature
        self.arguments = ArgumentWriter(signature)
        self._events.append(CallStart(name))
        self._text = [key]
        self.place = Place.BETWEEN_ARGUMENTS
        self._take_tag(tag)

    def _end_key(self) -> None:
        key = self._take_written()
        if not any(key in variant.keys for variant in self.filled.variants):
            if self.place is Place.BETWEEN_ARGUMENTS:
                key = _SPACING.sub("", key, count=1)
            key = key.strip() or key
            if not key:
                self.place = Place.BROKEN
                return
        if key in self.filled.keys:  # the first value has been sent, and this may be part of another call
            self.place = Place.BROKEN
            return
        self.arguments.open_value(key)
        self._source = SourceText()
        self._quoted_tags.clear()
        self.place = Place.BEFORE_VALUE

    def _take_tag_in_value(self, tag: Tag) -> None:
        is_quoted = self.is_text_in_value(tag)
        if tag is Tag.VALUE_END and self._inner_values:
            self._inner_values -= 1
            self._quote(tag)
        elif tag is Tag.VALUE_END and is_quoted:
            self.place = Place.AFTER_QUOTED_END
        elif tag is Tag.VALUE_END:
            self._end_value(by_its_tag=True)
        elif is_quoted:
            self._inner_values += tag is Tag.VALUE and Tag.KEY_END in self._quoted_tags
            self._quote(tag)
        elif tag in (Tag.KEY, Tag.CALL_END):
            self._end_value(by_its_tag=False)
            self._take_tag(tag)
        else:
            self.place = Place.BROKEN

    def _quote(self, tag: Tag) -> None:
        self._extend_value(tag.value)
        self._quoted_tags.add(tag)
        self.ends_in_quoted_call = tag is Tag.CALL_END

    def _extend_value(self, text: str) -> None:
        self._source.take(text)
        self.arguments.extend_value(text)
        self.ends_in_quoted_call &= text.isspace()

    def _resume_value(self) -> None:
        self.place = Place.VALUE
        self._quote(Tag.VALUE_END)
        self._extend_value(self._take_written())

    def _end_value(self, by_its_tag: bool) -> None:
        self.arguments.close_value(by_its_tag)
        self._text.clear()
        self._inner_values = 0
        self.ends_in_quoted_call = False
        self.place = Place.BETWEEN_ARGUMENTS
