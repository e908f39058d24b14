"""Guards the folder that `quantize` writes: no one else's files are touched, and half a model never loads."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ling_edge.chat.files import CHAT_FILES
from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST, Manifest

_UNFINISHED = f"{MANIFEST}.unfinished"  # its presence marks the other files as ours to overwrite
_LOCK = "ling-edge.lock"
_SPARE_BYTES = 32_000_000  # for headers and the tokenizer


def _is_ours(name: str) -> bool:
    return name in (_UNFINISHED, "config.json", *CHAT_FILES) or bool(
        re.fullmatch(r"(ends|layer-\d+)\.safetensors", name)
    )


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


def leftovers(out: Path) -> list[Path]:
    """What an interrupted run left in `out`. A folder that holds anything else is refused."""
    if not out.exists():
        return []
    if not out.is_dir():
        raise LingEdgeError(f"{out} is a file. Choose a new or empty folder.")
    files = [path for path in sorted(out.iterdir()) if path.name != _LOCK]
    if (out / MANIFEST).exists():
        raise LingEdgeError(f"{out} already holds a model. Delete it, or choose a new or empty folder.")
    others = [path for path in files if not (_is_ours(path.name) and (out / _UNFINISHED).exists())]
    if others:
        raise LingEdgeError(f"{out} holds other files, such as {others[0].name}. Choose a new or empty folder.")
    return files


@contextmanager
def writing_model(out: Path, manifest: Manifest, size: int) -> Iterator[None]:
    """The body writes the model's files. The manifest appears if it succeeds; if not, they are removed."""
    leftovers(out)
    created = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / _LOCK).acquire(timeout=0)
    except Timeout:
        raise LingEdgeError(f"Another ling-edge is writing {out}. Wait for it to finish.") from None
    try:
        with lock:
            _remove(leftovers(out))
            require_space((out, size))
            try:
                (out / _UNFINISHED).write_text(manifest.to_json(), encoding="utf-8")
                yield
            except BaseException:
                _remove([path for path in out.iterdir() if _is_ours(path.name)])
                raise
            (out / _UNFINISHED).replace(out / MANIFEST)
    finally:
        (out / _LOCK).unlink(missing_ok=True)
        if created:
            with suppress(OSError):  # unless it is empty
                out.rmdir()


def _remove(files: list[Path]) -> None:
    for path in sorted(files, key=lambda path: path.name == _UNFINISHED):  # the mark goes last
        path.unlink()
