"""Refuses work before it fills a disk."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from ling_edge.errors import Setback

_SPARE_BYTES = 32_000_000  # for headers and the tokenizer


class NoSpace(Setback):
    """A disk has too little free space for the work."""


def _nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())


def require_space(*needs: tuple[Path, int]) -> None:
    """Each need is a folder and bytes. Those on one disk add up."""
    disks: dict[int, int] = {}
    for path, size in (need for need in needs if need[1] > 0):
        existing = _nearest_existing(path)
        disk = existing.stat().st_dev
        free = shutil.disk_usage(existing).free
        disks[disk] = disks.get(disk, _SPARE_BYTES) + size
        if disks[disk] > free:
            raise NoSpace(
                f"Not enough disk space for {path}: {decimal(disks[disk])} is needed and {decimal(free)} is free. "
                "Free some space, or choose a folder on another disk."
            )
