"""The safetensors files of a checkpoint, read one tensor at a time."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json
from ling_edge.format.tensors import Shape

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape
    shard: Any


class Shards:
    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        listed = _listed_tensors(folder)
        for file in sorted(set(listed.values())) or [SINGLE_FILE]:
            shard = _open(folder / file)
            for name in shard.offset_keys():
                if listed.get(name, file) == file:
                    header = shard.get_slice(name)
                    self.entries[name] = Entry(header.get_dtype(), tuple(header.get_shape()), shard)

    def read(self, name: str) -> Tensor:
        return self.entries[name].shard.get_tensor(name)


def _listed_tensors(folder: Path) -> dict[str, str]:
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
    try:
        # Plain reads: flash's data is not aligned, and a map would count a whole 11 GB shard as memory.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise LingEdgeError(
            f"The shard {path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). Download it again."
        ) from None
