"""Reads a text file of any size, gzipped or not, and cuts long texts into parts and pieces."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer

BLOCK = 1 << 20  # characters; a longer line is read in several blocks
_PART = 1 << 19  # characters that are tokenized at once, which takes a hundred times as many bytes
_PIECE = 2000  # characters, or about 500 tokens
_GZIP_SIGNATURE = b"\x1f\x8b"
_EXPORT = "Export its rows as JSON Lines, as the datasets library's `to_json` does."
_UNPACK = "Unpack it, and give the text or JSON file inside, plain or gzipped."
_BINARY_FORMATS = {
    b"PAR1": f"a Parquet file. {_EXPORT}",
    b"ARROW1": f"an Arrow file. {_EXPORT}",
    b"\xff\xff\xff\xff": f"an Arrow file. {_EXPORT}",
    b"PK\x03\x04": f"a zip archive. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    b"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    b"BZh": f"compressed with bzip2. {_UNPACK}",
}


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines with their ends, a block at most at a time. The file may be a pipe.

    Bytes that are not UTF-8 become lone surrogates, so that the caller can choose to skip only their row.
    """
    refuse_pointer(path)
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_SIGNATURE) else file
        try:
            _refuse_binary(path, data.peek(io.DEFAULT_BUFFER_SIZE))
            with io.TextIOWrapper(data, "utf-8-sig", "surrogateescape") as text:
                while line := text.readline(BLOCK):
                    if "\0" in line:  # UTF-16 without a byte order mark is valid UTF-8
                        raise not_text(path)
                    yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise LingEdgeError(f"{path} is a truncated or damaged gzip file ({error}). Download it again.") from None


def not_text(path: Path) -> LingEdgeError:
    return LingEdgeError(f"{path} is not UTF-8 text. Save it as UTF-8, as plain text, JSON or JSON Lines.")


def _refuse_binary(path: Path, start: bytes) -> None:
    if "\ufffd" not in start.decode(errors="replace")[:-1] and b"\0" not in start:
        return  # a text may begin with the same letters as a signature
    for signature, explanation in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise LingEdgeError(f"{path} is {explanation}")
    if start[257:262] == b"ustar":
        raise LingEdgeError(f"{path} is a tar archive. {_UNPACK}")


def cut_pieces(text: str) -> Iterator[str]:
    """Yields the text in pieces of about 500 tokens, which end with a line where one ends near enough."""
    start = 0
    while len(text) - start > _PIECE:
        line_end = text.rfind("\n", start + _PIECE // 2, start + _PIECE + 1) + 1
        end = line_end or start + _PIECE
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]


def join_parts(blocks: Iterable[str]) -> Iterator[str]:
    """Yields a text whole, or in parts if it has over a million characters.

    Parts end where pieces do, so the pieces of the parts are those of the whole text.
    """
    pending = list[str]()
    size = 0
    for block in blocks:
        pending.append(block)
        size += len(block)
        if size <= 2 * _PART:
            continue
        text = "".join(pending)
        start = 0
        end = 0
        for piece in cut_pieces(text):
            end += len(piece)
            if end - start >= _PART and size - end >= _PART // 2:
                yield text[start:end]
                start = end
        pending = [text[start:]]
        size -= start
    yield "".join(pending)
