"""Types an argument. Strings are written raw and other values as JSON, so only the schema tells "123" from 123."""

import ast
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ling_edge.chat.bounds import require_bounded
from ling_edge.chat.schemas import Schema, allows_text, constants, is_plain_text
from ling_edge.errors import LingEdgeError

_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_INITIALS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}
_WORDS = ("true", "false", "null")
_JSON_SPACE = " \t\r\n"


def spelling(value: Any) -> str:
    """Returns a value as a call spells it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class ValueType:
    """A value type is the union of the alternatives that a schema allows for one argument."""

    def __init__(self, schemas: Sequence[Schema], strict: bool) -> None:
        self.schemas = schemas or [{}]  # a schema that contradicts itself is no reason to lose a call
        lists = {id(each): each for each in map(constants, self.schemas)}  # many branches may inherit one list
        self.constants = [value for each in lists.values() for value in each]
        self.is_listed = all(map(constants, self.schemas))  # whether it allows nothing but its constants
        self._types = {each.get("type") for each in self.schemas if not constants(each)}  # None stands for any
        self._takes_text = any(map(allows_text, self.schemas))
        self._quotes_text = strict and any(allows_text(each) and not is_plain_text(each) for each in self.schemas)

    def allows(self, value: Any) -> bool:
        """Says whether the value is one of the constants or has one of the types."""
        if None in self._types or not self._types.isdisjoint(_TYPE_NAMES[type(value)]):
            return True
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in self.constants)

    def is_surely_text(self, start: str) -> bool:
        """Says whether every value that starts like this is read as the text itself."""
        start = start.lstrip(_JSON_SPACE)
        if not self._takes_text or self._quotes_text:
            return False
        if self._types == {"string"} and not self.constants:
            return True
        if any(word.startswith(start.rstrip(_JSON_SPACE)) for word in _WORDS):
            return False
        names = self._types | {name for value in self.constants for name in _TYPE_NAMES.get(type(value), ())}
        return not any(start[0] in initials for name, initials in _INITIALS.items() if names & {name, None})

    def read(self, text: str) -> Any:
        """Returns the text itself or the value that it spells, whichever the schema asks for."""
        if text in self.constants:
            return text
        if self._takes_text:
            for value in _parsed(text, json.loads):
                if self._quotes_text if isinstance(value, str) else self.allows(value):
                    return value
            return text
        readings = list(_lenient_readings(text))
        for value in [*readings, text.strip()]:
            if isinstance(value, float) and value.is_integer() and not self.allows(value):
                value = int(value)
            if self.allows(value):
                return value
        # The client can explain the mistake best if it gets what the model wrote.
        return readings[0] if readings and not self.is_listed else text


def _lenient_readings(text: str, unwraps: bool = True) -> Iterator[Any]:
    """Yields what the text means as JSON with raw control characters or else as Python, and then without its quotes."""
    readings = _parsed(text, json.JSONDecoder(strict=False).decode) or _parsed(text.strip(), ast.literal_eval)
    for value in readings:
        yield value
        if unwraps and isinstance(value, str):
            yield from _lenient_readings(value, unwraps=False)


def _parsed(text: str, parse: Callable[[str], Any]) -> list[Any]:
    """Returns the parsed value alone in a list, if it is fit to send to the client and to come back next turn."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError, LingEdgeError):
        value = parse(text)
        require_bounded(value, "An argument")
        return [json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())]
    return []
