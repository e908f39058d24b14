"""Lists everything that ling-edge keeps, and finds an entry by the name that a user types."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ling_edge.cache_folder import cache_root
from ling_edge.cache_use import is_locked
from ling_edge.errors import LingEdgeError
from ling_edge.quant.storage.conversions import conversions
from ling_edge.quant.storage.downloads import downloads
from ling_edge.quant.storage.entry import IN_USE, Entry, files_under, total_size

_HASHED_NAME = re.compile(r"[0-9a-f]{32}[.-].+")


class CachedResults(Entry):
    """These are files that only save time. Their readers cope when one disappears, so they can go at any moment."""

    def __init__(self, name: str, description: str) -> None:
        self.name = name
        self.path = cache_root() / name
        self.description = description

    @property
    def size(self) -> int:
        return total_size(self._files())

    @property
    def last_used(self) -> float:
        times = [super().last_used]
        for file in self._files():
            with suppress(FileNotFoundError):
                times.append(file.lstat().st_mtime)
        return max(times)

    def _files(self) -> list[Path]:
        files = files_under(self.path)
        return [file for file in files if file.parent == self.path and _HASHED_NAME.fullmatch(file.name)]

    def _delete(self) -> None:
        for file in self._files():
            file.unlink(missing_ok=True)


class StreamedShards(Entry):
    """These are the shards that an `eval` on a small disk is streaming, or left behind when it was killed."""

    name = "shards"
    description = "shards that an eval fetched"

    def __init__(self) -> None:
        self.path = cache_root() / self.name

    @property
    def size(self) -> int:
        return total_size(file for folder in self._folders() for file in files_under(folder))

    @property
    def state(self) -> str:
        return IN_USE if any(is_locked(_lock_of(folder)) for folder in self._folders()) else super().state

    def _folders(self) -> list[Path]:
        if self.path.is_symlink():
            return []
        return [folder for folder in self.path.glob("[0-9]*") if _lock_of(folder).exists() and not folder.is_symlink()]

    def _delete(self) -> None:
        for folder in self._folders():
            with suppress(Timeout), FileLock(_lock_of(folder)).acquire(timeout=0):
                shutil.rmtree(folder)


def other_entries() -> list[Entry]:
    """Returns what else in the cache folder can grow large."""
    entries = [
        CachedResults("references", "the reference's results, which speed up eval"),
        CachedResults("prompts", "the prompts that --cache-disk keeps"),
        StreamedShards(),
    ]
    return [entry for entry in entries if entry.size]


def find_entries(names: list[str]) -> list[Entry]:
    """Looks the names up among the entries. They are never used as paths, so nothing else can be deleted."""
    entries = [*conversions(), *downloads(), *other_entries()]
    by_name = {name: entry for entry in entries for name in (entry.name, str(entry.path))}
    found = [by_name.get(name.rstrip("/\\")) for name in names]
    for name, entry in zip(names, found, strict=True):
        if entry is None:
            raise _not_kept(name)
    return list(dict.fromkeys(filter(None, found)))


def conversions_of(source: str) -> list[str]:
    """Returns the names of the conversions of a hub id, or of a folder of this name."""
    return [entry.name for entry in conversions() if source in (entry.source, entry.source.partition("@")[0])]


def _not_kept(name: str) -> LingEdgeError:
    if name and Path(name).exists():
        return LingEdgeError(
            f"{name} is not something that ling-edge keeps, and `rm` never deletes your own files. "
            "`ling-edge list` shows what it can delete."
        )
    if name and (made := conversions_of(name)):
        return LingEdgeError(f"There is no download of {name}. To delete a conversion of it, name {' or '.join(made)}.")
    return LingEdgeError(f"Nothing is kept under the name {name!r}. `ling-edge list` shows the names.")


def _lock_of(folder: Path) -> Path:
    return Path(f"{folder}.lock")
