"""One sequence's part of a pool, as a prefill sees it."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ling_edge.format.architecture import Architecture
from ling_edge.kernels.interface import Backend, KdaState, LatentCache
from ling_edge.model.pool import Pool, pages_for, upload


class State:
    """The model's memory of one sequence. Each token overwrites the recurrent state, and adds a row to each cache."""

    def __init__(self, pool: Pool, backend: Backend, slot: int, length: int = 0) -> None:
        """The slot holds `length` tokens, and the pool has mapped pages for those that will follow."""
        self.pool = pool
        self.slot = slot
        self.length = length
        self._backend = backend
        # The next pass copies the recurrent state into each of these, after that many of its tokens.
        self.marks: dict[int, Tensor] = {}
        self._table = torch.empty(3, 4, dtype=torch.int32, device=backend.device)  # so that its rows are aligned
        self._slots, self.positions, self._mtp_positions = self._table[:, :1]
        self.advance(0)

    @classmethod
    def alone(cls, architecture: Architecture, backend: Backend, capacity: int, mtp: bool = False) -> Self:
        """Returns an empty state for up to `capacity` tokens, in a pool of its own."""
        return cls.filling(Pool(architecture, backend, capacity, pages_for(capacity), 1, mtp), backend)

    @classmethod
    def filling(cls, pool: Pool, backend: Backend) -> Self:
        """Returns an empty state in the first slot and pages of a pool that nothing else uses."""
        pool.map_pages(0, 0, range(pages_for(pool.context)))
        state = cls(pool, backend, 0)
        state.reset()
        return state

    def recurrent(self, layer: int) -> KdaState:
        window, memory = self.pool.kda[layer]
        return KdaState(window[self.slot], memory[self.slot])

    def cache(self, layer: int) -> LatentCache:
        return self.pool.cache(layer, self._slots, self.positions, self._mtp_positions)

    def advance(self, tokens: int) -> None:
        self.length += tokens
        upload(self._table, [[value] * 4 for value in (self.slot, self.length, max(self.length - 1, 0))])

    def reset(self) -> None:
        self.advance(-self.length)
        self.pool.states[self.slot].zero_()

    def pieces(self, layer: int, x: Tensor) -> Iterator[Tensor]:
        """Yields the rows of x, cut at the marks. The layer must take each piece in before it asks for the next."""
        live = self.pool.by_layer[layer][self.slot]
        start = 0
        for end, copy in self.marks.items():
            yield x[start:end]
            self._backend.enqueue(partial(self.pool.split(copy)[layer].copy_, live))
            start = end
        yield x[start:]
