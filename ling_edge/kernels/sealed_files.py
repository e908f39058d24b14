"""Checksums for the files in which Numba and Triton cache compiled kernels.

Both load such a file unchecked. One that a crash or a full disk has left empty or half written then aborts every later
start. A file without a matching seal is not loaded, so that its kernel is compiled again.
"""

import zlib
from contextlib import suppress
from pathlib import Path

from ling_edge.atomic import replacing


def seal(path: Path) -> None:
    """Records the checksum of a file that has just been written. Without it, the file is only compiled again."""
    with suppress(OSError), replacing(_seal_path(path)) as partial:
        partial.write_bytes(_checksum(path))
        partial.chmod(path.stat().st_mode & 0o666)  # whoever may read the file needs its seal too


def is_intact(path: Path) -> bool:
    try:
        return _seal_path(path).read_bytes() == _checksum(path)
    except OSError:
        return False


def _seal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def _checksum(path: Path) -> bytes:
    content = path.read_bytes()
    return f"{len(content)} {zlib.crc32(content):08x}".encode()
