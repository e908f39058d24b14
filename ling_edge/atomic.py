"""Replaces a file in one step, so that no reader and no crash sees half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole. Only its owner can read it."""
    target = Path(os.path.realpath(path))
    descriptor, name = tempfile.mkstemp(".partial", f"{target.name[:100]}.", target.parent)
    os.close(descriptor)
    try:
        yield Path(name)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)
