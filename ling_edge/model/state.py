"""What the model remembers of one sequence: a recurrent state per KDA layer and a latent cache per MLA layer."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, TAPS, Architecture
from ling_edge.format.rope import rotation_table
from ling_edge.kernels.interface import CACHE_STEP, CACHE_WIDTH, DECODE_TOKENS, Backend, KdaState, LatentCache


class State:
    def __init__(self, architecture: Architecture, backend: Backend, capacity: int = 1, mtp: bool = False) -> None:
        self._architecture = architecture
        self._backend = backend
        self.mtp = mtp
        heads = architecture.heads
        layers = range(architecture.layers + mtp)
        self.position = torch.zeros(1, dtype=torch.int32, device=backend.device)
        self._cached_layers = list(filter(architecture.is_mla, layers))
        window = (TAPS - 1, 3 * heads * HEAD)
        memory = (heads, HEAD, HEAD)
        sizes = {layer: math.prod(window) + math.prod(memory) for layer in layers if not architecture.is_mla(layer)}
        self._sizes = sizes | ({architecture.layers: architecture.hidden} if mtp else {})
        self.recurrent_state = torch.zeros(
            sum(self._sizes.values()), device=backend.device
        )  # all that a token overwrites
        self.by_layer = self._split(self.recurrent_state)  # the MTP layer's is the last token's stream
        self.recurrent = {
            layer: KdaState(flat[: math.prod(window)].view(window), flat[math.prod(window) :].view(memory))
            for layer, flat in self.by_layer.items()
            if layer in sizes
        }
        self.marks: dict[int, Tensor] = {}  # the next pass copies `carried` into these after that many of its tokens
        self.uncommitted: dict[int, Tensor] = {}  # what would have advanced each layer in the last tentative pass
        self.caches: dict[int, LatentCache] = {}
        self.capacity = self.moves = 0
        self.reserve(capacity)

    def reserve(self, length: int) -> None:
        """Makes room for `length` tokens. Caches that must grow do so by half at least, and their addresses change."""
        if length <= self.capacity:
            return
        architecture = self._architecture
        backend = self._backend
        self.moves = self.moves + 1
        rows = max(length, self.capacity * 3 // 2) + DECODE_TOKENS  # a tile may read a little past the last token
        rows += -rows % CACHE_STEP
        rotations = rotation_table(rows, architecture.rope_theta, architecture.yarn).to(backend.device)
        for layer in self._cached_layers:
            entries = torch.empty(rows, CACHE_WIDTH, dtype=backend.cache_dtype, device=backend.device)
            if layer in self.caches:
                entries[: self.capacity] = self.caches[layer].entries[: self.capacity]
            self.caches[layer] = LatentCache(entries, rotations, self.position)
        self.capacity = rows - DECODE_TOKENS

    def reset(self) -> None:
        self.position.zero_()
        self.recurrent_state.zero_()

    def pieces(self, layer: int, x: Tensor) -> Iterator[Tensor]:
        """The rows of x, cut at the marks. The layer must take each piece in before it asks for the next."""
        start = 0
        for end, copy in self.marks.items():
            yield x[start:end]
            self._backend.enqueue(partial(self._split(copy)[layer].copy_, self.by_layer[layer]))
            start = end
        yield x[start:]

    def _split(self, recurrent_state: Tensor) -> dict[int, Tensor]:
        return dict(zip(self._sizes, recurrent_state.split(list(self._sizes.values())), strict=True))
