"""Opens a source's checkpoint. Where the disk cannot hold its download, shards are fetched and dropped in turn."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ling_edge.cache_folder import cache_root
from ling_edge.disk_space import NoSpace, require_space
from ling_edge.format.tensors import stored_files
from ling_edge.progress import Notify, Progress
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.shards import INDEX, Shards
from ling_edge.quant.sources.source import Source

_SUFFIXES = ("", "_packed", "_scale", "_scale_inv")


class StreamedShards(Shards):
    """It writes and deletes only in a folder of its own. Shards that the source already holds are read in place."""

    def __init__(self, source: Source, scratch: Path, progress: Progress) -> None:
        self._source = source
        self._scratch = scratch
        self._progress = progress
        self._sizes = source.missing_shards
        self._held = [path.name for path in scratch.glob("*.safetensors") if path.name in self._sizes]  # oldest first
        super().__init__(source.folder)
        listed = self.files
        self._beside: dict[str, set[str]] = {}  # for each tensor, the shards to fetch of its whole layer
        for contents in stored_files(source.architecture).values():
            names = [p + end for stored in contents for p in stored.parts for end in _SUFFIXES if p + end in listed]
            self._beside |= dict.fromkeys(names, {listed[name] for name in names} & self._sizes.keys())
        layers = {id(files): files for files in self._beside.values()}.values()
        self.room = max((sum(map(self._sizes.__getitem__, files)) for files in layers), default=0)
        shutil.rmtree(scratch / ".cache", ignore_errors=True)  # half a shard, which the client never resumes

    def _holding(self, name: str) -> tuple[Any, set[str]]:
        if (file := self.files[name]) in self._sizes and file not in self._held:
            spare = [each for each in self._held if each not in self._beside.get(name, ())]
            self._held.append(file)
            while spare and sum(map(self._sizes.__getitem__, self._held)) > self.room:
                self._held.remove(oldest := spare.pop(0))
                self._opened.pop(oldest, None)
                (self._scratch / oldest).unlink(missing_ok=True)
        return super()._holding(name)

    def _path(self, file: str) -> Path:
        if file not in self._sizes:
            return super()._path(file)
        if not (self._scratch / file).exists():
            require_space((self._scratch, self._sizes[file]))
            self._source.fetch_shard(file, self._scratch, self._progress)
        return self._scratch / file


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A place for shards in the cache that no other run is using. It is not made yet, and is removed at the end."""
    with ExitStack() as leaving:
        for number in itertools.count():
            scratch = cache_root() / "shards" / str(number)
            try:
                leaving.enter_context(FileLock(f"{scratch}.lock").acquire(timeout=0))
            except Timeout:
                continue
            except OSError:  # a read-only cache, which matters only if shards are streamed
                pass
            break
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed run left, perhaps of another source
        leaving.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch


@contextmanager
def open_checkpoint(
    source: Source, scratch: Path, need: tuple[Path, int], streamed_before: bool, notify: Notify, progress: Progress
) -> Iterator[Checkpoint]:
    """`need` is the space that the caller will take. `scratch` is made if it is needed, and removed on success."""

    def can_stream() -> bool:
        return bool(source.missing_shards) and (source.fetch(progress, weights=False) / INDEX).exists()

    streams = streamed_before and can_stream()
    try:
        require_space(*[source.download] * (not streams), need)
    except NoSpace:
        if not (streams := can_stream()):
            raise
    if not streams:
        yield Checkpoint(source.fetch(progress))
    else:
        streamed = StreamedShards(source, scratch, progress)
        held = sum(path.stat().st_size for path in scratch.glob("*.safe*"))
        if need[1]:  # otherwise it may turn out that nothing has to be fetched
            require_space(need, (scratch, streamed.room - held))
        notify(
            f"To spare the disk, shards are fetched if needed and dropped again, {decimal(streamed.room)} at a time."
        )
        yield Checkpoint(source.folder, streamed)
        streamed.close()
    shutil.rmtree(scratch, ignore_errors=True)
