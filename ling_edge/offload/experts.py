"""The routed experts of a model that does not fit its GPU, as its layers see them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ling_edge.cache_folder import cache_path
from ling_edge.format.weights import Weights
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import ExpertBank, ExpertBatch
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.plan import Plan
from ling_edge.offload.streamer import Streamer
from ling_edge.progress import Progress


@dataclass(frozen=True)
class _LayerSupply:
    cache: ExpertCache
    streamer: Streamer
    layer: int  # among the cache's

    def fetch(self, experts: Tensor) -> None:
        self.streamer.give_back()
        self.cache.fetch(self.layer, experts)

    def batches(self, experts: Tensor) -> Iterator[ExpertBatch]:
        return self.streamer.batches(self.layer, experts)


class OffloadedExperts:
    def __init__(self, weights: Weights, backend: CudaBackend, plan: Plan, name: str | None = None) -> None:
        """It takes its memory on the GPU now, and is of use after `load`. Usage is remembered under `name`."""
        self._weights = weights
        self.caches = [
            ExpertCache(backend, group, cache_path("usage", (name, group.layers)) if name else None)
            for group in plan.groups
        ]
        self._streamers = [Streamer(cache) for cache in self.caches]
        self.banks: dict[int, ExpertBank] = {}
        for cache, streamer in zip(self.caches, self._streamers, strict=True):
            tables = cache.slots.split(cache.experts)
            for number, (layer, slots) in enumerate(zip(cache.group.layers, tables, strict=True)):
                limit = weights.architecture.expert_limit(layer)
                supply = _LayerSupply(cache, streamer, number)
                self.banks[layer] = ExpertBank(cache.pool, slots, cache.group.layout, limit, supply)

    @property
    def reads_files(self) -> bool:
        return any(cache.reads_files for cache in self.caches)

    def load(self, progress: Progress) -> None:
        for cache in self.caches:
            cache.load([self._weights.tensors[f"layers.{layer}.experts"] for layer in cache.group.layers], progress)

    def settle(self) -> None:
        """What `fetch` sees to by itself, for a recorded graph, which cannot."""
        for cache, streamer in zip(self.caches, self._streamers, strict=True):
            streamer.give_back()
            cache.repair()

    def save_usage(self) -> None:
        for cache in self.caches:
            cache.save_usage()
