"""Opens a model folder. Weights are memory-mapped, never copied or repacked."""

import mmap
from pathlib import Path

import torch
from safetensors import SafetensorError

from ling_edge import host_memory
from ling_edge.errors import DamagedModel
from ling_edge.format.integrity import refuse_pointer
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import Manifest
from ling_edge.format.tensors import Stored, stored_files
from ling_edge.format.verification import find_differences, refuse_damage, remedy
from ling_edge.format.weights import Weights
from ling_edge.progress import Notify, Progress


class ModelFolder(Weights):
    """A quantized model on disk. Opening it checks the tensors' shapes, and `verify` checks their contents."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.config = read_json(path / "config.json", remedy(path, ["config.json"]))
        architecture = self.manifest.stored_architecture(self.config)
        super().__init__(architecture, self.manifest.schemes)
        for file, contents in stored_files(architecture).items():
            self._map(path / file, contents)

    def verify(self, notify: Notify, progress: Progress) -> None:
        """Raises DamagedModel if a file does not match its stored checksum. Only new and changed files are read."""
        refuse_damage(self.path, find_differences(self.path, self.manifest.checksums, progress), notify)

    def page_in(self, progress: Progress) -> bool:
        """Touches the weights in order, if they fit in RAM. Page faults in the middle of a reply cost far more."""
        total = self.running_bytes()
        if total >= host_memory.available_ram():
            return False
        tensors = [self.tensors[name] for name in self.running_tensors()]
        for tensor in tensors:
            host_memory.prefer_huge_pages(tensor)
        done = 0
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
            tensors = self.files.map(file, self.manifest.checksums.get(file.name))
        except PermissionError:
            raise
        except (OSError, SafetensorError) as error:
            advice = remedy(self.path, [file.name])
            raise DamagedModel(f"{file} is missing or truncated ({error}). {advice}") from None
        for stored in contents:
            # Kernels trust these shapes and do no bounds checks.
            tensor = tensors.get(stored.name)
            if tensor is None or (tensor.dtype, tensor.shape) != stored.on_disk(self.schemes.get(stored.name)):
                advice = remedy(self.path, [file.name, "config.json"])
                raise DamagedModel(f"{stored.name} in {file} is missing or does not match config.json. {advice}")
            self.tensors[stored.name] = tensor
