"""Decodes the small text files and piped input that are read whole."""

from pathlib import Path

from ling_edge.errors import LingEdgeError


def decode_text(data: bytes, origin: str) -> str:
    """Decodes UTF-8 with or without a byte order mark, and with any line endings."""
    refusal = LingEdgeError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
    if b"\0" in data:  # UTF-16 without a mark is valid UTF-8
        raise refusal
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise refusal from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))
