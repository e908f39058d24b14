from pathlib import Path

from ling_edge.errors import LingEdgeError


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8 with or without a byte order mark, and with any line endings."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a mark is valid UTF-8
        raise LingEdgeError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))
