"""Refuses work before it fills a disk, and explains a disk that fills all the same."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from ling_edge.errors import Setback

_SPARE_BYTES = 32_000_000  # for headers and the tokenizer
_ELSEWHERE = "or choose a folder on another disk (HF_HOME moves downloads, and LING_EDGE_CACHE moves the cache)."


class NoSpace(Setback):
    """A disk has too little free space for the work."""


def _nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())


def require_space(*needs: tuple[Path, int]) -> None:
    """Each need is a folder and the bytes to be written there. The needs on one disk add up."""
    disks: dict[int, int] = {}
    for path, size in needs:
        if size <= 0:
            continue
        existing = _nearest_existing(path)
        disk = existing.stat().st_dev
        free = shutil.disk_usage(existing).free
        disks[disk] = disks.get(disk, _SPARE_BYTES) + size
        if disks[disk] > free:
            raise NoSpace(
                f"Not enough disk space for {path}: {decimal(disks[disk])} is needed and {decimal(free)} is free. "
                f"Free some space, {_ELSEWHERE}"
            )


@contextmanager
def explain_full_disk(folder: Path) -> Iterator[None]:
    """Turns a write that finds no room into `NoSpace`. Only a write reveals a quota."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise NoSpace(f"No space left on the disk that holds {folder}. Free some space, {_ELSEWHERE}") from None
        if error.errno == errno.EDQUOT:
            raise NoSpace(
                f"Your disk quota for {folder} is used up, even if the disk has free space. "
                f"Delete some of your files there, ask for a larger quota, {_ELSEWHERE}"
            ) from None
        raise
