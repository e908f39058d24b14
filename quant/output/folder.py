"""Guards the folders that we write: no one else's files are touched, and half a model never loads."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from ling_edge.chat.files import CHAT_FILES
from ling_edge.disk_space import explain_full_disk
from ling_edge.errors import LingEdgeError, Setback
from ling_edge.format.manifest import MANIFEST

JOURNAL = "resume.safetensors"
SHARDS = "shards.partial"
LOCK = "ling-edge.lock"


@dataclass(frozen=True)
class Contents:
    """Describes the files that one kind of folder holds."""

    seal: str  # nothing loads without it, so it appears last
    weights: str  # a pattern for the names of the weight files, and of those that are there only meanwhile

    @property
    def mark(self) -> str:
        """The seal's name while the folder is unfinished. Its presence marks the other files as ours to overwrite."""
        return f"{self.seal}.unfinished"

    def includes(self, name: str) -> bool:
        return name in (self.mark, "config.json", "README.md", *CHAT_FILES) or bool(re.fullmatch(self.weights, name))


MODEL = Contents(MANIFEST, rf"(ends|layer-\d+)\.safetensors|{JOURNAL}(\.\w+\.partial)?|{SHARDS}")


def leftovers(out: Path, contents: Contents) -> list[Path]:
    """Returns what an interrupted run left in `out`. A folder that holds anything else is refused."""
    if not out.exists():
        return []
    if not out.is_dir():
        raise LingEdgeError(f"{out} is a file. Choose a new or empty folder.")
    files = [path for path in sorted(out.iterdir()) if path.name != LOCK]
    if (out / contents.seal).exists():
        raise LingEdgeError(f"{out} already holds a model. Delete it, or choose a new or empty folder.")
    others = [path for path in files if not (contents.includes(path.name) and (out / contents.mark).exists())]
    if others:
        raise LingEdgeError(f"{out} holds other files, such as {others[0].name}. Choose a new or empty folder.")
    return files


@contextmanager
def writing(out: Path, contents: Contents) -> Iterator[Callable[[str], object]]:
    """Locks `out` while the body fills it, and yields a function that takes the text of the seal.

    The seal appears only if the body succeeds. If it fails, its files are removed, unless there is a journal and
    either an earlier run began it or a later one could succeed.
    """
    leftovers(out, contents)
    with explain_full_disk(out), locked(out):
        resumed = out / JOURNAL in leftovers(out, contents)
        try:
            (out / contents.mark).touch()
            yield partial((out / contents.mark).write_text, encoding="utf-8")
        except BaseException as error:
            hopeless = isinstance(error, LingEdgeError) and not (resumed or isinstance(error, Setback))
            if hopeless or not (out / JOURNAL).exists():
                remove_leftovers(out, contents)
                (out / contents.mark).unlink(missing_ok=True)
            raise
        (out / JOURNAL).unlink(missing_ok=True)
        (out / contents.mark).replace(out / contents.seal)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. It makes the folder, and removes it again if it was new and stays empty."""
    created = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / LOCK).acquire(timeout=0)
    except Timeout:
        raise LingEdgeError(f"Another ling-edge is writing {out}. Wait for it to finish.") from None
    with ExitStack() as leaving:
        if created:
            leaving.callback(_remove_if_empty, out)
        leaving.enter_context(lock)
        leaving.callback(clear_lock, out)  # before the release, after which the file may be another run's
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def clear_lock(out: Path) -> None:
    with suppress(OSError):
        (out / LOCK).unlink()


def remove_leftovers(out: Path, contents: Contents, kept: Collection[str] = ()) -> None:
    """Removes the files of an earlier run, other than those in `kept`. Call it only while `writing`."""
    for path in out.iterdir():
        if not contents.includes(path.name) or path.name == contents.mark or path.name in kept:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
