"""Text for calibration and evaluation: plain files and data sets, read a document at a time."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ling_edge.chat.vocabulary import require_unicode
from ling_edge.errors import LingEdgeError
from ling_edge.quant.calibration.documents import Document, SkippedRows
from ling_edge.quant.calibration.json_rows import JsonRows
from ling_edge.quant.calibration.row_shapes import ROW_KEYS, WANTED
from ling_edge.quant.calibration.text_files import join_parts, not_text, read_lines

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_TABLE_SUFFIXES = (".csv", ".tsv")
_SNIFFED = 4096  # characters
_OPENS_OBJECT = re.compile(r'[\s\[]*\{\s*"')
_OPENS_STRINGS = re.compile(r'\s*\[[\s\[]*"')
_ROW_KEY = re.compile(rf'"({"|".join(sorted(ROW_KEYS))})"\s*:', re.IGNORECASE)


def read_documents(path: Path, skipped: SkippedRows) -> Iterator[Document]:
    """Yields a data set's usable rows, or a plain file's text. A very long text comes as several documents."""
    suffix = without_gz(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise LingEdgeError(
            f"{path} is a table, whose separators would be read as text. Export its rows as JSON Lines, or to read it "
            "as it stands give it a name that ends in .txt."
        )
    lines = read_lines(path)
    start = _first_lines(lines)
    lines = chain(start, lines)
    if _holds_rows(suffix, "".join(start)):
        documents = JsonRows(path, skipped).read(lines, named_as_lines=suffix in _JSON_LINES_SUFFIXES)
    else:
        documents = _plain_text(path, lines)
    first = next(documents, None)
    if first is None and skipped.count:
        raise LingEdgeError(f"{path} has no usable row. {skipped} {WANTED}")
    if first is None:
        raise LingEdgeError(f"{path} is empty. Give a file that holds some text.")
    yield first
    yield from documents


def read_domains(folder: Path) -> dict[str, list[Document]]:
    """Returns the documents of each DOMAIN.txt and DOMAIN.jsonl in a folder of the package's own texts."""
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in (".txt", ".jsonl")]
    return {path.stem: list(read_documents(path, SkippedRows())) for path in paths}


def without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _first_lines(lines: Iterator[str]) -> list[str]:
    start = []
    size = 0
    for line in lines:
        start.append(line)
        size += len(line)
        if size >= _SNIFFED:
            break
    return start


def _holds_rows(suffix: str, start: str) -> bool:
    if suffix == ".txt":
        return False
    if suffix in (".json", *_JSON_LINES_SUFFIXES):
        return True
    if not suffix:  # such as a pipe, where JSON of an unknown shape must not pass for prose either
        return bool(_OPENS_OBJECT.match(start) or _OPENS_STRINGS.match(start))
    return bool(_OPENS_OBJECT.match(start) and _ROW_KEY.search(start))


def _plain_text(path: Path, lines: Iterator[str]) -> Iterator[Document]:
    for part in join_parts(lines):
        try:
            require_unicode(part)
        except LingEdgeError:
            raise not_text(path) from None
        if part.strip():
            yield part
