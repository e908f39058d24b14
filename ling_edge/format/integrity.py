"""Whether a model's files are the ones that were written."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from ling_edge.errors import LingEdgeError
from ling_edge.progress import Progress


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged_files(folder: Path, checksums: dict[str, str], progress: Progress) -> Iterator[tuple[str, str]]:
    """Each with what is wrong with it."""
    sizes = {name: (folder / name).stat().st_size for name in checksums if (folder / name).is_file()}
    done = 0
    for name, expected in checksums.items():
        progress("Checking", done, sum(sizes.values()))
        if name not in sizes:
            yield name, "missing"
        elif checksum(folder / name) != expected:
            yield name, "damaged" if name.endswith(".safetensors") else "damaged or edited"
        done += sizes.get(name, 0)
    progress("Checking", done, done)


def refuse_pointer(path: Path) -> None:
    """A clone without Git LFS has a few lines of text in the place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise LingEdgeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
