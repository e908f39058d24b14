"""The unit that `ling-edge list` shows and `ling-edge rm` deletes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ling_edge.cache_use import is_claimed
from ling_edge.errors import LingEdgeError, Setback
from ling_edge.format.manifest import Manifest

IN_USE = "in use"


class Entry(ABC):
    """An entry is something large on disk that can be made or downloaded again."""

    name: str  # as `rm` takes it
    path: Path
    description: str  # what it is, as a phrase in a sentence
    source = ""
    bits = ""
    method = ""

    @property
    def size(self) -> int:
        return total_size(files_under(self.path))

    @property
    def freeable(self) -> int:
        """The bytes that deleting it would free."""
        return self.size

    @property
    def last_used(self) -> float:
        return self.path.stat().st_mtime

    @property
    def state(self) -> str:
        """A word or two if it is not simply lying there."""
        if self.path.is_symlink():
            return "a link"
        return IN_USE if is_claimed(self.path) else ""

    def check_removable(self) -> None:
        if self.state == IN_USE:
            raise Setback(f"{self.name} is in use. Stop the ling-edge that is running or converting it, and try again.")

    def remove(self) -> None:
        """Deletes it. Of a link, only the link goes, since what it leads to may be anyone's."""
        self.check_removable()
        if self.path.is_symlink():
            self.path.unlink()
        else:
            self._delete()

    @abstractmethod
    def _delete(self) -> None: ...

    def _describe_model(self, folder: Path) -> bool:
        """Fills in the source, bits and method from a model folder's manifest, and returns whether it could be read."""
        try:
            manifest = Manifest.read(folder)
        except (LingEdgeError, OSError):
            return False
        sizes = sorted({round(scheme.bits_per_weight, 2) for scheme in manifest.expert_schemes.values()})
        self.source = manifest.source
        self.bits = "/".join(f"{size:g}" for size in sizes)
        self.method = manifest.method or ""
        return True


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files and links in a folder and its subfolders. It follows no link."""
    if not folder.is_symlink():
        for parent, _, names in folder.walk():
            yield from (parent / name for name in names)


def total_size(files: Iterable[Path]) -> int:
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # another process has deleted it
            size += file.lstat().st_size
    return size
