"""Finds the rows in JSON and JSON Lines, inside whatever arrays and objects wrap them."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ling_edge.chat.vocabulary import require_unicode
from ling_edge.errors import LingEdgeError
from ling_edge.quant.calibration.documents import Document, Origin, SkippedRows
from ling_edge.quant.calibration.json_reader import DEEPEST, LONGEST_VALUE, TOO_LONG, InvalidJson, JsonReader, explain
from ling_edge.quant.calibration.row_shapes import ROW_KEYS, TEXT_KEYS, WRAPPER_KEYS, row_holders, to_document
from ling_edge.quant.calibration.text_files import BLOCK, join_parts

_OPENS_SEVERAL_LINES = re.compile(r"[\[{ ]+|\[.*,")


class JsonRows:
    """Reads the documents of one JSON or JSON Lines file, and counts the rows that give none."""

    def __init__(self, path: Path, skipped: SkippedRows) -> None:
        self._path = path
        self._skipped = skipped

    def read(self, lines: Iterator[str], named_as_lines: bool) -> Iterator[Document]:
        """A broken line of JSON Lines is skipped. Nothing after a break in a longer value can be trusted."""
        number = 1
        for first in lines:
            if first.strip():
                break
            number += first.count("\n")
        else:
            return
        lines = chain([first], lines)
        try:
            if _is_json_lines(first, named_as_lines):
                yield from self._lines(lines, number)
            else:
                yield from self._values(JsonReader(lines, number))
        except InvalidJson as error:
            raise LingEdgeError(
                f"{Origin(self._path, error.line)} is not valid JSON ({error}). Mend it or download it again, or if it "
                "is plain text give it a name that ends in .txt."
            ) from None

    def _lines(self, lines: Iterator[str], first_number: int) -> Iterator[Document]:
        for number, start in enumerate(lines, first_number):
            if not _ends_line(start):
                yield from self._long_line(_rest_of_line(start, lines), number)
                continue
            # Joined files have a byte order mark each, and rows that were cut from an array keep their commas.
            line = start.strip().removeprefix("\ufeff").removesuffix(",")
            if not line:
                continue
            if fault := _syntax_fault(line):
                self._skipped.add(Origin(self._path, number), f"It is not valid JSON ({fault}).")
            else:
                yield from self._value(JsonReader([line], number), 0)

    def _long_line(self, blocks: Iterator[str], number: int) -> Iterator[Document]:
        """Reads a line of several blocks. If it is an array, it may be the whole data set, so a break is an error."""
        reader = JsonReader(blocks, number)
        is_array = reader.next_character() == "["
        try:
            yield from self._values(reader)
        except InvalidJson as error:
            if is_array:
                raise
            self._skipped.add(Origin(self._path, number), f"It is not valid JSON ({error}).")
            for _ in blocks:
                pass

    def _values(self, reader: JsonReader) -> Iterator[Document]:
        while reader.next_character():
            yield from self._value(reader, 0)
            reader.take(",")
            if reader.next_character() not in ("", "{", "["):
                raise InvalidJson("Extra data", reader.line)

    def _value(self, reader: JsonReader, depth: int) -> Iterator[Document]:
        """Reads the next value, which is a row or holds rows."""
        value = reader.peek()
        origin = Origin(self._path, reader.line)
        if value is TOO_LONG:
            yield from self._long_value(reader, origin, depth)
            return
        try:
            document = to_document(value, origin)
        except (LingEdgeError, RecursionError) as error:
            holders = row_holders(value) if depth < DEEPEST else set()
            if holders:
                del value  # it is read again row by row, for the rows' line numbers
                yield from self._children(reader, holders, depth)
            else:
                reader.accept()
                self._skipped.add(origin, str(error))
        else:
            reader.accept()
            yield from self._checked(document, origin)

    def _children(self, reader: JsonReader, keys: set[str | None], depth: int) -> Iterator[Document]:
        for key in reader.children(depth):
            if key in keys:
                yield from self._value(reader, depth + 1)
            else:
                reader.skip(depth + 1)

    def _long_value(self, reader: JsonReader, origin: Origin, depth: int) -> Iterator[Document]:
        opening = reader.next_character()
        if opening == '"':
            yield from self._parts(reader.string_blocks(), origin)
        elif opening == "{":
            yield from self._long_object(reader, origin, depth)
        else:
            yield from self._children(reader, {None}, depth)

    def _long_object(self, reader: JsonReader, origin: Origin, depth: int) -> Iterator[Document]:
        """It is a wrapper, a row with a very long text, or a row with something very long that is not needed."""
        columns = dict[str, Any]()
        is_read = False
        for key in reader.children(depth):
            name = str(key).lower()
            value = reader.peek()
            if reader.next_character() in ("[", "{"):
                is_wanted = name in WRAPPER_KEYS or (value is TOO_LONG and name not in ROW_KEYS)
            else:
                is_wanted = value is TOO_LONG and name in TEXT_KEYS
            if is_wanted:
                is_read = True
                yield from self._value(reader, depth + 1)
                continue
            if name in ROW_KEYS:
                columns[name] = value
            reader.skip(depth + 1)
        if is_read:
            return
        try:
            if not columns or TOO_LONG in columns.values():
                raise LingEdgeError(f'It has over {LONGEST_VALUE:,} characters, and no "text" or list of rows.')
            document = to_document(columns, origin)
        except (LingEdgeError, RecursionError) as error:
            self._skipped.add(origin, str(error))
        else:
            yield from self._checked(document, origin)

    def _checked(self, document: Document, origin: Origin) -> Iterable[Document]:
        """A conversation's characters are checked when it is tokenized."""
        return self._parts([document], origin) if isinstance(document, str) else [document]

    def _parts(self, blocks: Iterable[str], origin: Origin) -> Iterator[str]:
        for part in join_parts(blocks):
            try:
                require_unicode(part)
            except LingEdgeError as error:
                self._skipped.add(origin, str(error))
            else:
                yield part


def _is_json_lines(first_line: str, named_as_lines: bool) -> bool:
    """The first line decides, since people give either form either name."""
    if _syntax_fault(first_line) is None:
        return True
    return named_as_lines and not _OPENS_SEVERAL_LINES.fullmatch(first_line.strip())


def _syntax_fault(line: str) -> str | None:
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return explain(error)
    return None


def _ends_line(block: str) -> bool:
    return len(block) < BLOCK or block.endswith("\n")


def _rest_of_line(start: str, lines: Iterator[str]) -> Iterator[str]:
    for block in chain([start], lines):
        yield block
        if _ends_line(block):
            return
