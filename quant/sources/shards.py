"""The safetensors files of a checkpoint, read one tensor at a time."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer
from ling_edge.format.json_file import read_json
from ling_edge.format.tensors import Shape

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape


class Shards:
    """A shard is opened when one of its tensors is first asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened = dict[str, tuple[Any, set[str]]]()
        self.files = listed_tensors(folder) or dict.fromkeys(self._shard(SINGLE_FILE)[1], SINGLE_FILE)  # by tensor

    def entry(self, name: str) -> Entry | None:
        shard, names = self._holding(name) if name in self.files else (None, set())
        header = shard.get_slice(name) if shard and name in names else None
        return None if header is None else Entry(header.get_dtype(), tuple(header.get_shape()))

    def read(self, name: str) -> Tensor:
        return self._holding(name)[0].get_tensor(name)

    def close(self) -> None:
        self._opened.clear()

    def _holding(self, name: str) -> tuple[Any, set[str]]:
        return self._shard(self.files[name])

    def _shard(self, file: str) -> tuple[Any, set[str]]:
        if file not in self._opened:
            self._opened[file] = (shard := _open(self._path(file))), set(shard.offset_keys())
        return self._opened[file]

    def _path(self, file: str) -> Path:
        return self._folder / file


def listed_tensors(folder: Path) -> dict[str, str]:
    index = folder / INDEX
    if not index.exists():
        if (folder / SINGLE_FILE).exists():
            return {}
        raise LingEdgeError(f"{folder} has neither {INDEX} nor {SINGLE_FILE}. Download the safetensors release, whole.")
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(f, str) and Path(f).name == f for f in listed.values()):
        raise LingEdgeError(f"{index} must map tensors to files in its own folder. Download it again.")
    return listed


def _open(path: Path) -> Any:
    if not path.is_file():
        raise LingEdgeError(f"The shard {path} is missing. Download it again.")
    refuse_pointer(path)
    try:
        # Plain reads: flash's data is not aligned, and a map would count a whole 11 GB shard as memory.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise LingEdgeError(
            f"The shard {path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). Download it again."
        ) from None
