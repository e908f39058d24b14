"""Opens a source's checkpoint. Where the disk cannot hold its download, shards are fetched and dropped in turn."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ling_edge.format.tensors import stored_files
from ling_edge.progress import Notify, Progress
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.output import NoSpace, require_space
from ling_edge.quant.shards import INDEX, Shards, listed_tensors
from ling_edge.quant.source import Source

_SUFFIXES = ("", "_packed", "_scale", "_scale_inv")


class Window(Shards):
    """It writes and deletes only in a folder of its own. Shards that the source already holds are read in place."""

    def __init__(self, source: Source, scratch: Path, progress: Progress) -> None:
        self._source, self._scratch, self._progress, self._sizes = source, scratch, progress, source.missing_shards
        self._held = [path.name for path in scratch.glob("*.safetensors") if path.name in self._sizes]  # oldest first
        listed = listed_tensors(source.folder)
        by_file = (
            {listed.get(part + suffix) for stored in contents for part in stored.parts for suffix in _SUFFIXES}
            for contents in stored_files(source.architecture).values()
        )
        self.room = max(sum(self._sizes.get(str(file), 0) for file in files) for files in by_file)  # one layer's shards
        super().__init__(source.folder)

    def _shard(self, file: str) -> tuple[Any, set[str]]:
        if file in self._sizes and self._held[-1:] != [file]:
            self._held = [*(name for name in self._held if name != file), file]
            while sum(map(self._sizes.__getitem__, self._held)) > self.room and len(self._held) > 1:
                self._opened.pop(oldest := self._held.pop(0), None)
                (self._scratch / oldest).unlink(missing_ok=True)
        return super()._shard(file)

    def _path(self, file: str) -> Path:
        if file not in self._sizes:
            return super()._path(file)
        if not (self._scratch / file).exists():
            self._source.fetch_shard(file, self._scratch, self._progress)
        return self._scratch / file


@contextmanager
def open_checkpoint(
    source: Source, scratch: Path, need: tuple[Path, int], notify: Notify, progress: Progress
) -> Iterator[Checkpoint]:
    """`need` is the space that the caller will take. `scratch` is made if it is needed, and removed on success."""
    try:
        require_space(source.download, need)
        window = None
    except NoSpace:
        if not source.missing_shards or not (source.fetch(progress, weights=False) / INDEX).exists():
            raise
        window = Window(source, scratch, progress)
        require_space(need, (scratch, window.room - sum(path.stat().st_size for path in scratch.glob("*.safetensors"))))
        notify(
            f"The disk cannot hold the download of {decimal(source.download[1])}, so its shards are fetched as they "
            f"are needed and dropped again, {decimal(window.room)} at a time."
        )
    yield Checkpoint(source.folder, window) if window else Checkpoint(source.fetch(progress))
    if window:
        window.close()
    shutil.rmtree(scratch, ignore_errors=True)
