"""What the model remembers of one sequence: a recurrent state per KDA layer and a latent cache per MLA layer."""

import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, ROPE, TAPS, Architecture
from ling_edge.kernels.interface import CACHE_STEP, CACHE_WIDTH, Backend, KdaState, LatentCache

Snapshot = list[Tensor]


def rotation_table(capacity: int, theta: float) -> Tensor:
    """[capacity, 32, 2]. Angles are float32 products, as in training: exact ones differ at long positions."""
    frequencies = 1.0 / theta ** (torch.arange(0, ROPE, 2, dtype=torch.float32) / ROPE)
    angles = torch.arange(capacity, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


class State:
    def __init__(self, architecture: Architecture, backend: Backend, capacity: int = 1) -> None:
        self._architecture, self._backend = architecture, backend
        heads, device = architecture.heads, backend.device
        self.position = torch.zeros(1, dtype=torch.int32, device=device)
        self.recurrent = {
            layer: KdaState(
                torch.zeros(TAPS - 1, 3 * heads * HEAD, device=device), torch.zeros(heads, HEAD, HEAD, device=device)
            )
            for layer in range(architecture.layers)
            if not architecture.is_mla(layer)
        }
        self.uncommitted: dict[int, Tensor] = {}  # each KDA layer's inputs in the last tentative pass
        self.caches: dict[int, LatentCache] = {}
        self.capacity = 0
        self.reserve(capacity)

    def reserve(self, length: int) -> None:
        """Makes room for `length` tokens. Caches that must grow at least double, and their addresses change."""
        if length <= self.capacity:
            return
        architecture, backend = self._architecture, self._backend
        capacity = max(length + -length % CACHE_STEP, 2 * self.capacity)
        rotations = rotation_table(capacity, architecture.rope_theta).to(backend.device)
        caches = {}
        for layer in filter(architecture.is_mla, range(architecture.layers)):
            entries = torch.empty(capacity, CACHE_WIDTH, dtype=backend.cache_dtype, device=backend.device)
            if layer in self.caches:
                entries[: self.capacity] = self.caches[layer].entries
            caches[layer] = LatentCache(entries, rotations, self.position)
        self.caches, self.capacity = caches, capacity

    def reset(self) -> None:
        for tensor in self._overwritten():
            tensor.zero_()

    def snapshot(self) -> Snapshot:
        """Valid until the state is reset: latent caches only grow at their end, so they are not copied."""
        return [tensor.clone() for tensor in self._overwritten()]

    def restore(self, snapshot: Snapshot) -> None:
        for tensor, saved in zip(self._overwritten(), snapshot, strict=True):
            tensor.copy_(saved)

    def _overwritten(self) -> list[Tensor]:
        return [self.position, *(tensor for state in self.recurrent.values() for tensor in state)]
