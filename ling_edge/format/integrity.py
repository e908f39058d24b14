"""Computes the checksums of files, and remembers them for as long as the files stay unchanged."""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ling_edge.cache_folder import cache_path
from ling_edge.errors import LingEdgeError, Setback
from ling_edge.progress import Progress

_STAGE = "Checking the files"
_THREADS = 8  # one core hashes 0.4 to 2 GB/s, and a fast disk reads 7
_BLOCK_BYTES = 1 << 20
_REPORT_SECONDS = 0.1
_SECOND = 1_000_000_000  # in nanoseconds


class Stamp(NamedTuple):
    """A file's identity according to `stat`. A program can put the mtime back after a write, but not the ctime."""

    device: int
    inode: int
    size: int
    mtime: int  # in nanoseconds
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_coarse(self) -> bool:
        """Whether the file system keeps only whole seconds."""
        return self.ctime % _SECOND == 0

    def across_mounts(self) -> "Stamp":
        """Drops the device, whose number can change with each mount, if the times alone tell two disks apart."""
        return self if self.is_coarse else self._replace(device=0)

    def is_settled(self) -> bool:
        """Whether a write from now on would alter the stamp. Two writes in one tick of the clock get the same times."""
        tick = 2 * _SECOND if self.is_coarse else _SECOND // 50
        now = time.time_ns()
        return abs(now - self.mtime) > tick and abs(now - self.ctime) > tick

    def suggests_write(self, earlier: "Stamp") -> bool:
        """Whether it differs in more than the ctime, which renaming, linking and chmod alter too."""
        return (self.size, self.mtime) != (earlier.size, earlier.mtime)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_checksums(paths: Iterable[Path], progress: Progress) -> dict[Path, str]:
    """Returns the SHA-256 of each file. It reads only those that are new, or have changed since it last read them."""
    recalled = {path: _recall(path) for path in paths}
    unknown = [path for path, digest in recalled.items() if digest is None]
    computed = fresh_checksums(unknown, progress)
    return {path: digest or computed[path] for path, digest in recalled.items()}


def fresh_checksums(paths: Iterable[Path], progress: Progress) -> dict[Path, str]:
    """Reads every file on several threads, and returns and remembers its SHA-256. Progress is told the bytes read."""
    sizes = {path: path.stat().st_size for path in paths}
    if not sizes:
        return {}
    total = sum(sizes.values())
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    done = dict.fromkeys(sizes, 0)
    cancelled = threading.Event()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            futures = {path: pool.submit(_read, path, done, cancelled) for path in largest_first}
            pending = set(futures.values())
            while pending:
                progress(_STAGE, min(sum(done.values()), total), total)
                finished, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()  # raises what the thread raised
        finally:
            cancelled.set()
    progress(_STAGE, total, total)
    return {path: futures[path].result() for path in sizes}


def _read(path: Path, done: dict[Path, int], cancelled: threading.Event) -> str:
    """Hashes one file, and counts its bytes in `done`."""
    hasher = hashlib.sha256()
    block = memoryview(bytearray(_BLOCK_BYTES))
    with path.open("rb", buffering=0) as file:
        before = Stamp.of(os.fstat(file.fileno()))
        settled = before.is_settled()
        try:
            while size := file.readinto(block):
                if cancelled.is_set():
                    return ""
                hasher.update(block[:size])
                done[path] += size
        except OSError as error:
            raise Setback(
                f"{path} cannot be read ({error.strerror}). Check that its disk is connected and sound, "
                "or copy or download the file again."
            ) from None
        after = Stamp.of(os.fstat(file.fileno()))
    if after.suggests_write(before):
        raise Setback(f"{path} changed while it was being read. Wait until it has been written, and try again.")
    if settled and after == before:
        _remember(path, before, hasher.hexdigest())
    return hasher.hexdigest()


def _entry_path(path: Path, stamp: Stamp) -> Path:
    """The name is part of the key, since FAT and FUSE deal out inodes anew, and layers can agree in size and time."""
    return cache_path("checksums", (path.resolve().name, stamp.across_mounts().device, stamp.inode))


def _entry(stamp: Stamp, digest: str) -> str:
    """The second word ties the digest to the stamp, so neither a changed file nor a damaged entry is believed."""
    seal = hashlib.sha256(repr((tuple(stamp.across_mounts()), digest)).encode()).hexdigest()
    return f"{digest} {seal}"


def _recall(path: Path) -> str | None:
    stamp = Stamp.of(path.stat())
    try:
        entry = _entry_path(path, stamp).read_text("ascii")
    except (OSError, ValueError):
        return None
    digest = entry.partition(" ")[0]
    return digest if entry == _entry(stamp, digest) else None


def _remember(path: Path, stamp: Stamp, digest: str) -> None:
    entry_path = _entry_path(path, stamp)
    with suppress(OSError):  # then the file is read again next time
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        entry_path.write_text(_entry(stamp, digest), "ascii")


def refuse_pointer(path: Path) -> None:
    """A clone without Git LFS has a few lines of text in the place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise LingEdgeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
