"""The routed experts of a model that does not fit its GPU, as its layers see them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ling_edge.cache_folder import cache_path
from ling_edge.format.tensors import expert_tensors
from ling_edge.format.weights import Weights
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import ExpertBank, ExpertBatch
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.plan import Plan
from ling_edge.offload.streamer import Streamer
from ling_edge.progress import Progress


@dataclass(frozen=True)
class _LayerSupply:
    """Supplies one layer: a decode step from the cache, and a prefill from the streamer."""

    cache: ExpertCache
    streamer: Streamer
    layer: int  # counted among the cache's own layers

    def fetch(self, experts: Tensor) -> None:
        self.streamer.give_back()
        self.cache.fetch(self.layer, experts)

    def batches(self, experts: Tensor) -> Iterator[ExpertBatch]:
        return self.streamer.batches(self.layer, experts)


class OffloadedExperts:
    """Holds a cache and a streamer for each expert group of a plan, and gives each MoE layer its bank."""

    def __init__(self, weights: Weights, backend: CudaBackend, plan: Plan, name: str | None = None) -> None:
        """Allocates the GPU memory, which `load` then fills. The experts' usage is remembered under `name`."""
        self._weights = weights
        self.caches: list[ExpertCache] = []
        for group in plan.groups:
            usage_file = cache_path("usage", (name, group.layers)) if name else None
            self.caches.append(ExpertCache(backend, group, usage_file))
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
        names = expert_tensors(self._weights.architecture)
        for cache in self.caches:
            files = [self._weights.tensors[names[layer]] for layer in cache.group.layers]
            cache.load(files, progress)

    def settle(self) -> None:
        """Restores borrowed slots and repairs an interrupted fetch. A replayed graph cannot do either by itself."""
        for cache, streamer in zip(self.caches, self._streamers, strict=True):
            streamer.give_back()
            cache.repair()

    def save_usage(self) -> None:
        for cache in self.caches:
            cache.save_usage()
