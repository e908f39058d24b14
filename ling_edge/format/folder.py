"""Opens a model folder. Weights are memory-mapped, never copied or repacked."""

import mmap
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ling_edge import host_memory
from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.integrity import refuse_pointer
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import Manifest
from ling_edge.format.schemes import DENSE_SCHEMES
from ling_edge.format.tensors import Kind, Stored, stored_files
from ling_edge.format.verification import find_differences, refuse_damage
from ling_edge.format.weights import Weights
from ling_edge.progress import Notify, Progress

_REMEDY = "Copy or download the model's folder again, or quantize again."


class ModelFolder(Weights):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.config = read_json(path / "config.json")
        architecture = replace(Architecture.from_config(self.config), mtp_layers=self.manifest.mtp_layers)
        super().__init__(architecture, self.manifest.schemes)
        for file, contents in stored_files(architecture).items():
            self._map(path / file, contents)

    def verify(self, notify: Notify, progress: Progress) -> None:
        """Raises DamagedModel if a file does not match its stored checksum. Only new and changed files are read."""
        refuse_damage(self.path, find_differences(self.path, self.manifest.checksums, progress), notify)

    def page_in(self, progress: Progress) -> bool:
        """Touches the weights in order, if they fit in RAM. Page faults in the middle of a reply cost far more."""
        done, total = 0, self.running_bytes()
        if total >= host_memory.available_ram():
            return False
        tensors = [self.tensors[name] for name in self.running_tensors()]
        for tensor in tensors:
            host_memory.prefer_huge_pages(tensor)
        for tensor in tensors:
            tensor.view(torch.uint8).flatten()[:: mmap.PAGESIZE].max()
            done += tensor.nbytes
            progress("Reading the weights", done, total)
        if total + self.size("embedding") < host_memory.available_ram():
            host_memory.read_ahead(self.tensors["embedding"])
        return True

    def _map(self, file: Path, contents: list[Stored]) -> None:
        refuse_pointer(file)
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise LingEdgeError(f"{file} is missing or truncated ({error}). {_REMEDY}") from None
        for stored in contents:
            # Kernels trust these shapes and do no bounds checks.
            tensor = tensors.get(stored.name)
            scheme = self.schemes.get(stored.name)
            readable = stored.kind is Kind.EXPERTS or scheme in (None, *DENSE_SCHEMES)
            if tensor is None or not readable or (tensor.dtype, tensor.shape) != stored.on_disk(scheme):
                raise LingEdgeError(f"{stored.name} in {file} is missing or does not match config.json. {_REMEDY}")
            self.tensors[stored.name] = tensor
