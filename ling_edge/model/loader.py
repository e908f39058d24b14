from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import Matrix
from ling_edge.kernels.interface import Norm


@dataclass(frozen=True)
class Loader:
    """Hands out a folder's tensors under one prefix, on a device. On the CPU they stay memory-mapped."""

    folder: ModelFolder
    device: torch.device
    prefix: str = ""

    def tensor(self, name: str) -> Tensor:
        return self.folder.tensors[self.prefix + name].to(self.device)

    def matrix(self, name: str) -> Matrix:
        return replace(self.folder.matrix(self.prefix + name), tiles=self.tensor(name))

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(name), self.folder.architecture.epsilon)
