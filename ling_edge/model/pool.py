"""The memory that all of an engine's sequences share: slots for recurrent states, and pages for latent caches."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, ROPE, TAPS, Architecture
from ling_edge.format.rope import rotation_table
from ling_edge.kernels.interface import CACHE_WIDTH, PAGE, Backend, KdaState, LatentCache

_ROTATION_STEP = 1024  # positions whose rotations are computed at a time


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


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates through numpy, which asks for huge pages. Small ones would take longer to fault in than to fill."""
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def upload(target: Tensor, values: Sequence[int] | Sequence[Sequence[int]]) -> None:
    """Writes numbers into a tensor after the work that is queued on its device, without waiting for that work."""
    target.copy_(torch.tensor(values, dtype=target.dtype), non_blocking=True)


class Pool:
    """A pool holds the tensors, and knows nothing of who uses them. On the CPU, a part takes RAM once it is written."""

    def __init__(
        self, architecture: Architecture, backend: Backend, context: int, pages: int, slots: int, mtp: bool
    ) -> None:
        """`context` is the most tokens of one sequence."""
        device = backend.device
        self.architecture = architecture
        self.context = context
        self.pages = pages
        self.slots = slots
        self.mtp = mtp
        self.on_host = device.type == "cpu"
        self._sizes = recurrent_sizes(architecture, mtp)
        self.states = torch.empty(slots, sum(self._sizes.values()), device=device)
        self.state_bytes = self.states[0].nbytes
        self.by_layer = self.split(self.states)
        self.kda = {layer: self._kda(flat) for layer, flat in self.by_layer.items() if layer < architecture.layers}
        cached_layers = filter(architecture.is_mla, range(architecture.layers + mtp))
        self.entries = {
            layer: torch.empty(pages * PAGE, CACHE_WIDTH, dtype=backend.cache_dtype, device=device)
            for layer in cached_layers
        }
        self._page_form = (len(self.entries), PAGE, CACHE_WIDTH), backend.cache_dtype
        self.page_bytes = self.empty_page().nbytes
        self.page_table = torch.zeros(slots, pages_for(context), dtype=torch.int32, device=device)
        self.rotations = torch.empty(context + -context % _ROTATION_STEP, ROPE // 2, 2, device=device)
        self._rotated = 0  # positions

    def split(self, states: Tensor) -> dict[int, Tensor]:
        """Returns each layer's part of one recurrent state, or of several."""
        return dict(zip(self._sizes, states.split(list(self._sizes.values()), dim=-1), strict=True))

    def cache(self, layer: int, slots: Tensor, positions: Tensor, mtp_positions: Tensor) -> LatentCache:
        """Returns a layer's cache for one pass. The MTP layer has positions of its own, since it is a row behind."""
        own_positions = mtp_positions if layer == self.architecture.layers else positions
        return LatentCache(self.entries[layer], self.rotations, self.page_table, slots, own_positions)

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Makes these the pages of the slot's sequence, from its page `first` on."""
        architecture = self.architecture
        end = first + len(pages)
        upload(self.page_table[slot, first:end], pages)
        while self._rotated < end * PAGE:
            rotations = rotation_table(_ROTATION_STEP, architecture.rope_theta, architecture.yarn, self._rotated)
            self.rotations[self._rotated : self._rotated + _ROTATION_STEP] = rotations
            self._rotated += _ROTATION_STEP

    def empty_page(self) -> Tensor:
        """Returns host memory for a page's rows of every cache."""
        return host_empty(*self._page_form)

    def read_page(self, page: int) -> Tensor:
        copy = self.empty_page()
        for rows, entries in zip(copy, self.entries.values(), strict=True):
            rows.copy_(entries[page * PAGE : (page + 1) * PAGE])
        return copy

    def write_page(self, page: int, copy: Tensor) -> None:
        for rows, entries in zip(copy, self.entries.values(), strict=True):
            entries[page * PAGE : (page + 1) * PAGE] = rows

    def _kda(self, flat: Tensor) -> KdaState:
        window, memory = _kda_shapes(self.architecture)
        split = math.prod(window)
        return KdaState(flat[:, :split].unflatten(1, window), flat[:, split:].unflatten(1, memory))
