"""The safetensors files of a checkpoint, read one tensor at a time."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer
from ling_edge.format.json_file import read_json
from ling_edge.format.tensors import Shape
from ling_edge.quant.sources.gguf import refuse_gguf

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


class Entry(NamedTuple):
    """An entry is what a shard's header says of one tensor."""

    dtype: str  # as safetensors spells it
    shape: Shape


class OpenShard(NamedTuple):
    """Pairs the handle of an open shard with the names of its tensors."""

    handle: Any
    names: set[str]


class Shards:
    """Reads a checkpoint's tensors by name. A shard is opened when one of its tensors is first asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened: dict[str, OpenShard] = {}
        if (folder / INDEX).exists():
            self.files = listed_tensors(folder)
        else:
            self.files = dict.fromkeys(self._shard(SINGLE_FILE).names, SINGLE_FILE)

    def entry(self, name: str) -> Entry | None:
        if name not in self.files:
            return None
        shard = self._shard_of(name)
        if name not in shard.names:
            return None
        header = shard.handle.get_slice(name)
        return Entry(header.get_dtype(), tuple(header.get_shape()))

    def read(self, name: str) -> Tensor:
        return self._shard_of(name).handle.get_tensor(name)

    def close(self) -> None:
        self._opened.clear()

    def _shard_of(self, name: str) -> OpenShard:
        return self._shard(self.files[name])

    def _shard(self, file: str) -> OpenShard:
        if file not in self._opened:
            handle = _open(self._path(file))
            self._opened[file] = OpenShard(handle, set(handle.offset_keys()))
        return self._opened[file]

    def _path(self, file: str) -> Path:
        return self._folder / file


def listed_tensors(folder: Path) -> dict[str, str]:
    """Returns the shard of each tensor, according to the index."""
    index = folder / INDEX
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(map(_is_file_name, listed.values())):
        raise LingEdgeError(f"{index} must map tensors to files in its own folder. Download it again.")
    return listed


def check_shard(path: Path) -> None:
    """Refuses a shard that is absent, or is evidently another kind of file."""
    if not path.is_file():
        raise missing_shard(path.parent, path.name)
    refuse_pointer(path)
    refuse_gguf(path)


def missing_shard(place: Path | str, name: str) -> LingEdgeError:
    if name == SINGLE_FILE:
        return LingEdgeError(f"{place} has neither {INDEX} nor {name}. Download the safetensors release, whole.")
    return LingEdgeError(f"The shard {name} is missing from {place}. Download it again.")


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and Path(value).name == value


def _open(path: Path) -> Any:
    check_shard(path)
    try:
        # Plain reads: flash's data is not aligned, and a map would count a whole 11 GB shard as memory.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise LingEdgeError(
            f"The shard {path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). Download it again."
        ) from None
