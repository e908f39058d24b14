"""Reads JSON of any size in bounded memory, with the standard decoder doing all but the outermost levels."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

LONGEST_VALUE = 1 << 22  # characters that are sure to be decoded at once
TOO_LONG = object()  # stands for a value that must be read a part at a time
DEEPEST = 8  # levels of arrays and objects that are read a part at a time
_LONGEST_TOKEN = 16  # an error this near the buffer's end may only mean that the value goes on
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark each
# The first half of a surrogate pair stays with the escape that follows it.
_STRING_BLOCK = re.compile(r'(?:[^"\\]{1,256}|\\u[dD][89abAB]..\\u....|\\u....|\\[^u]){0,4096}')


class InvalidJson(Exception):
    """The text breaks JSON's syntax at `line`."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class JsonReader:
    """A reader is a cursor in JSON text that arrives in blocks. `line` is the number of the cursor's line."""

    def __init__(self, blocks: Iterable[str], line: int = 1) -> None:
        self.line = line
        self._blocks = iter(blocks)
        self._has_more = True
        self._buffer = ""
        self._place = 0
        self._peeked_end = 0

    def next_character(self) -> str:
        """Moves to the next character that is not white space and returns it, or returns "" at the end."""
        while True:
            self._fill()
            end = _match_end(_SPACE, self._buffer, self._place)
            if end == self._place:
                return self._buffer[end : end + 1]
            self._move(end)

    def take(self, character: str) -> bool:
        """Moves past `character` if it comes next, and returns whether it did."""
        found = self.next_character() == character
        if found:
            self._place += 1
        return found

    def peek(self) -> Any:
        """Returns the next value, or TOO_LONG, without moving past it."""
        self.next_character()
        try:
            value, self._peeked_end = _DECODER.raw_decode(self._buffer, self._place)
        except json.JSONDecodeError as error:
            reached_end = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_TOKEN
            if reached_end and self._has_more:
                return TOO_LONG
            line = self.line + self._buffer.count("\n", self._place, error.pos)
            raise InvalidJson(explain(error), line) from None
        except (ValueError, RecursionError) as error:
            raise InvalidJson(explain(error), self.line) from None
        return value

    def accept(self) -> None:
        """Moves past the value that `peek` has just returned."""
        self._move(self._peeked_end)

    def skip(self, depth: int = 0) -> None:
        """Moves past the next value, however long it is."""
        if self.peek() is not TOO_LONG:
            self.accept()
        elif self.next_character() == '"':
            for _ in self.string_blocks():
                pass
        else:
            for _ in self.children(depth):
                self.skip(depth + 1)

    def children(self, depth: int) -> Iterator[str | None]:
        """Stops before each value of the next array or object, which the caller must move past. Yields its key."""
        if depth > DEEPEST:
            raise InvalidJson("The nesting is too deep", self.line)
        is_object = self.next_character() == "{"
        opening, closing = "{}" if is_object else "[]"
        self._expect(opening)
        while not self.take(closing):
            yield self._key() if is_object else None
            if self.next_character() != closing:
                self._expect(",")

    def string_blocks(self) -> Iterator[str]:
        """Yields the next value, which is a string, in decoded blocks."""
        self._expect('"')
        while True:
            self._fill()
            end = _match_end(_STRING_BLOCK, self._buffer, self._place)
            if end == self._place:
                break
            try:
                block = json.loads(f'"{self._buffer[self._place : end]}"')
            except json.JSONDecodeError as error:
                raise InvalidJson(explain(error), self.line) from None
            self._move(end)
            yield block
        self._expect('"')

    def _key(self) -> str:
        key = self.peek()
        if not isinstance(key, str):
            raise InvalidJson("Expecting a key in double quotes", self.line)
        self.accept()
        self._expect(":")
        return key

    def _expect(self, character: str) -> None:
        if not self.take(character):
            cause = f"Expecting '{character}'" if self.next_character() else "It ends too soon"
            raise InvalidJson(cause, self.line)

    def _move(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._place, end)
        self._place = end

    def _fill(self) -> None:
        """Keeps the longest value's worth ahead of the cursor. Reading twice that keeps the copying linear."""
        size = len(self._buffer) - self._place
        if size > LONGEST_VALUE or not self._has_more:
            return
        blocks = [self._buffer[self._place :]]
        for block in self._blocks:
            blocks.append(block)
            size += len(block)
            if size > 2 * LONGEST_VALUE:
                break
        else:
            self._has_more = False
        self._buffer = "".join(blocks)
        self._place = 0


def explain(error: ValueError | RecursionError) -> str:
    """Returns the decoder's complaint without its position, which counts from the start of a buffer."""
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "A number is too long, or the nesting too deep"


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
