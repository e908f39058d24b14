"""Records when a conversion or a download was last used, and whether some process is using it now."""

import os
import re
import uuid
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from ling_edge.cache_folder import cache_path

CONVERSION_NAME = re.compile(r".*-[0-9a-f]{16}")  # the source's name, and the start of the fingerprint
_DOWNLOAD_NAME = re.compile(r"models--.+")


def note_use(path: Path) -> None:
    """Sets the time of last use, which is the modification time of the conversion's or download's folder."""
    if folder := _kept_folder(path):
        with suppress(OSError):  # a read-only cache still serves
            os.utime(folder)


def claim(path: Path, owner: object) -> None:
    """Keeps `ling-edge rm` away from the conversion or download that holds `path`, for as long as `owner` lives.

    A claim is a locked file, so the operating system ends it when its process is killed.
    """
    folder = _kept_folder(path)
    if folder is None:
        return
    from filelock import FileLock  # a model in a folder of its own starts without the 30 ms that this takes

    is_claimed(folder)  # which clears what killed processes left
    file = cache_path("claims", folder.name).with_suffix(f".{uuid.uuid4().hex}")
    release = ExitStack()
    with suppress(OSError):
        release.enter_context(FileLock(file, thread_local=False).acquire(timeout=0))
        release.callback(_delete, file)
    weakref.finalize(owner, release.close)


def is_claimed(folder: Path) -> bool:
    stem = cache_path("claims", folder.name)
    for file in stem.parent.glob(f"{stem.name}.*"):
        if is_locked(file):
            return True
        _delete(file)
    return False


def is_locked(file: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        if file.exists():
            FileLock(file).acquire(timeout=0).lock.release()
    except Timeout:
        return True
    except OSError:  # whoever cannot open the lock cannot delete what it guards either
        pass
    return False


def _kept_folder(path: Path) -> Path | None:
    """Returns the conversion or download that a model folder is, or is a variant or a snapshot of."""
    path = path.resolve()
    if path.parent.name in ("variants", "snapshots"):
        path = path.parents[1]
    return path if CONVERSION_NAME.fullmatch(path.name) or _DOWNLOAD_NAME.fullmatch(path.name) else None


def _delete(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
