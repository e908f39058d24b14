"""What the model remembers of one sequence: a recurrent state per KDA layer and a latent cache per MLA layer."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, TAPS, Architecture
from ling_edge.format.rope import rotation_table
from ling_edge.kernels.interface import CACHE_STEP, CACHE_WIDTH, DECODE_TOKENS, Backend, KdaState, LatentCache


def _kda_shapes(architecture: Architecture) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the two parts of a `KdaState`."""
    return (TAPS - 1, 3 * architecture.heads * HEAD), (architecture.heads, HEAD, HEAD)


def recurrent_sizes(architecture: Architecture, mtp: bool) -> dict[int, int]:
    """The floats of recurrent state, by layer. The MTP layer's state is the last token's hidden states."""
    kda_size = sum(map(math.prod, _kda_shapes(architecture)))
    sizes = {layer: kda_size for layer in range(architecture.layers) if not architecture.is_mla(layer)}
    if mtp:
        sizes[architecture.layers] = architecture.hidden
    return sizes


class State:
    """The model's memory of one sequence. Each token overwrites the recurrent state, and adds a row to each cache."""

    def __init__(
        self,
        architecture: Architecture,
        backend: Backend,
        capacity: int = 1,
        mtp: bool = False,
        cache_step: int = CACHE_STEP,
    ) -> None:
        """The rows of a cache are a multiple of `cache_step`."""
        self._architecture = architecture
        self._backend = backend
        self._cache_step = cache_step
        self.mtp = mtp
        self.position = torch.zeros(1, dtype=torch.int32, device=backend.device)
        self._counted = 0  # the host's own count of the position
        self._cached_layers = list(filter(architecture.is_mla, range(architecture.layers + mtp)))
        self._sizes = recurrent_sizes(architecture, mtp)
        self.recurrent_state = torch.zeros(sum(self._sizes.values()), device=backend.device)
        self.by_layer = self._split(self.recurrent_state)
        self.recurrent = {
            layer: self._kda_state(flat) for layer, flat in self.by_layer.items() if not architecture.is_mla(layer)
        }
        # The next pass copies the recurrent state into each of these, after that many of its tokens.
        self.marks: dict[int, Tensor] = {}
        self.uncommitted: dict[int, Tensor] = {}  # what would have advanced each layer in the last tentative pass
        self.caches: dict[int, LatentCache] = {}
        self.capacity = 0
        self.moves = 0  # how often the caches have changed their addresses
        self.reserve(capacity)

    def known_length(self) -> int:
        """The tokens that it holds, as far as that can be told without waiting for a GPU.

        The host does not see a recorded pass being replayed, so whoever replays one must `reserve` for it.
        """
        return int(self.position) if self.position.is_cpu else self._counted

    def reserve(self, length: int) -> None:
        """Makes room for `length` tokens. Caches that must grow do so by half at least, and their addresses change."""
        if length <= self.capacity:
            return
        architecture = self._architecture
        backend = self._backend
        self.moves += 1
        rows = max(length, self.capacity * 3 // 2) + DECODE_TOKENS  # a tile may read a little past the last token
        rows += -rows % self._cache_step
        rotations = rotation_table(rows, architecture.rope_theta, architecture.yarn).to(backend.device)
        for layer in self._cached_layers:
            entries = torch.empty(rows, CACHE_WIDTH, dtype=backend.cache_dtype, device=backend.device)
            if layer in self.caches:
                entries[: self.capacity] = self.caches[layer].entries[: self.capacity]
            self.caches[layer] = LatentCache(entries, rotations, self.position)
        self.capacity = rows - DECODE_TOKENS

    def advance(self, tokens: int) -> None:
        """Moves the position on, after the operations that the backend has been given so far."""
        self._backend.enqueue(partial(self.position.add_, tokens))
        self._counted += tokens

    def reset(self) -> None:
        self._counted = 0
        self.position.zero_()
        self.recurrent_state.zero_()

    def restore(self, length: int, recurrent_state: Tensor) -> None:
        """Goes to an earlier state, whose `length` rows the caches must hold already."""
        self._counted = length
        self.position.fill_(length)
        self.recurrent_state.copy_(recurrent_state)

    def pieces(self, layer: int, x: Tensor) -> Iterator[Tensor]:
        """Yields the rows of x, cut at the marks. The layer must take each piece in before it asks for the next."""
        start = 0
        for end, copy in self.marks.items():
            yield x[start:end]
            self._backend.enqueue(partial(self._split(copy)[layer].copy_, self.by_layer[layer]))
            start = end
        yield x[start:]

    def _kda_state(self, flat: Tensor) -> KdaState:
        window, memory = _kda_shapes(self._architecture)
        split = math.prod(window)
        return KdaState(flat[:split].view(window), flat[split:].view(memory))

    def _split(self, recurrent_state: Tensor) -> dict[int, Tensor]:
        return dict(zip(self._sizes, recurrent_state.split(list(self._sizes.values())), strict=True))
