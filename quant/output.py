"""Guards the folders that we write: no one else's files are touched, and half a model never loads."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ling_edge.chat.files import CHAT_FILES
from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST

_LOCK = "ling-edge.lock"
_SPARE_BYTES = 32_000_000  # for headers and the tokenizer


@dataclass(frozen=True)
class Contents:
    """The files of one kind of folder."""

    seal: str  # nothing loads without it, so it appears last
    weights: str  # a pattern for the names of the weight files

    @property
    def mark(self) -> str:
        """The seal's name until then. Its presence marks the other files as ours to overwrite."""
        return f"{self.seal}.unfinished"

    def includes(self, name: str) -> bool:
        return name in (self.mark, "config.json", "README.md", *CHAT_FILES) or bool(re.fullmatch(self.weights, name))


_MODEL = Contents(MANIFEST, r"(ends|layer-\d+)\.safetensors")


def _nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())


def require_space(*needs: tuple[Path, int]) -> None:
    """Each need is a folder and bytes. Those on one disk add up."""
    disks: dict[int, int] = {}
    for path, size in (need for need in needs if need[1]):
        existing = _nearest_existing(path)
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        disks[disk] = disks.get(disk, _SPARE_BYTES) + size
        if disks[disk] > free:
            raise LingEdgeError(
                f"Not enough disk space for {path}: {decimal(disks[disk])} is needed and {decimal(free)} is free. "
                "Free some space, or choose a folder on another disk."
            )


def leftovers(out: Path, contents: Contents = _MODEL) -> list[Path]:
    """What an interrupted run left in `out`. A folder that holds anything else is refused."""
    if not out.exists():
        return []
    if not out.is_dir():
        raise LingEdgeError(f"{out} is a file. Choose a new or empty folder.")
    files = [path for path in sorted(out.iterdir()) if path.name != _LOCK]
    if (out / contents.seal).exists():
        raise LingEdgeError(f"{out} already holds a model. Delete it, or choose a new or empty folder.")
    others = [path for path in files if not (contents.includes(path.name) and (out / contents.mark).exists())]
    if others:
        raise LingEdgeError(f"{out} holds other files, such as {others[0].name}. Choose a new or empty folder.")
    return files


def copy_chat_files(source: Path, out: Path) -> None:
    for name in CHAT_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)


def writing_model(out: Path, size: int) -> AbstractContextManager[Callable[[str], object]]:
    return writing(out, _MODEL, size)


@contextmanager
def writing(out: Path, contents: Contents, size: int) -> Iterator[Callable[[str], object]]:
    """The body writes the other files, and gives the seal's text. That appears if it succeeds; if not, all goes."""
    leftovers(out, contents)
    created = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / _LOCK).acquire(timeout=0)
    except Timeout:
        raise LingEdgeError(f"Another ling-edge is writing {out}. Wait for it to finish.") from None
    try:
        with lock:
            _remove(leftovers(out, contents), contents.mark)
            require_space((out, size))
            try:
                (out / contents.mark).touch()
                yield partial((out / contents.mark).write_text, encoding="utf-8")
            except BaseException:
                _remove([path for path in out.iterdir() if contents.includes(path.name)], contents.mark)
                raise
            (out / contents.mark).replace(out / contents.seal)
    finally:
        (out / _LOCK).unlink(missing_ok=True)
        if created:
            with suppress(OSError):  # unless it is empty
                out.rmdir()


def _remove(files: list[Path], mark: str) -> None:
    for path in sorted(files, key=lambda path: path.name == mark):  # the mark goes last
        path.unlink()
