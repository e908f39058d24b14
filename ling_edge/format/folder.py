"""Opens a model folder. Weights are memory-mapped, never copied or repacked."""

import mmap
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.experts import RecordLayout
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import Manifest
from ling_edge.format.schemes import Matrix
from ling_edge.format.tensors import Stored, stored_files
from ling_edge.progress import Progress

_REMEDY = "Copy or download the model's folder again, or quantize again."


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.config = read_json(path / "config.json")
        self.architecture = replace(Architecture.from_config(self.config), mtp_layers=self.manifest.mtp_layers)
        self.stored: dict[str, Stored] = {}
        self.tensors: dict[str, Tensor] = {}
        for file, contents in stored_files(self.architecture).items():
            self._map(path / file, contents)

    def matrix(self, name: str) -> Matrix:
        return Matrix(self.tensors[name], self.manifest.schemes[name], *self.stored[name].shape)

    def record_layout(self, name: str) -> RecordLayout:
        return self.stored[name].record_layout(self.manifest.schemes[name])

    def running_tensors(self) -> list[str]:
        """Those that a backend holds: all but the embedding and the MTP layers."""
        prefixes = ("head", "norm", *(f"layers.{layer}." for layer in range(self.architecture.layers)))
        return [name for name in self.tensors if name.startswith(prefixes)]

    def running_bytes(self) -> int:
        return sum(self.tensors[name].nbytes for name in self.running_tensors())

    def page_in(self, progress: Progress) -> None:
        """Touches the weights in order, if they fit in RAM. Page faults in the middle of a reply cost far more."""
        done, total = 0, self.running_bytes()
        if total < psutil.virtual_memory().available:
            for tensor in map(self.tensors.__getitem__, self.running_tensors()):
                tensor.view(torch.uint8).flatten()[:: mmap.PAGESIZE].max()
                done += tensor.nbytes
                progress("Reading the weights", done, total)

    def _map(self, file: Path, contents: list[Stored]) -> None:
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise LingEdgeError(f"{file} is missing or truncated ({error}). {_REMEDY}") from None
        for stored in contents:
            # Kernels trust these shapes and do no bounds checks.
            tensor = tensors.get(stored.name)
            expected = stored.on_disk(self.manifest.schemes.get(stored.name))
            if tensor is None or (tensor.dtype, tensor.shape) != expected:
                raise LingEdgeError(f"{stored.name} in {file} is missing or does not match config.json. {_REMEDY}")
            self.stored[stored.name] = stored
            self.tensors[stored.name] = tensor
