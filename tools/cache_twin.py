"""The expert cache's policy in plain numpy, the twin of the `assign` kernel, and LRU to compare it with."""

from collections import OrderedDict

import numpy as np

from ling_edge.offload.usage import policy


class CacheTwin:
    def __init__(self, layers: int, experts: int, capacity: int) -> None:
        """It starts cold, as the real one does: with each layer's first experts."""
        self._decays, self._weights = policy().numpy()
        self._experts = experts
        self._usage = np.zeros((layers, len(self._decays), experts), np.float32)
        self.cached = np.zeros(layers * experts, bool)
        self.cached[np.arange(layers * experts).reshape(layers, experts).T.ravel()[:capacity]] = True
        self._priority = np.where(self.cached, np.float32(0), np.float32("inf"))

    def fetch(self, layer: int, routes: np.ndarray) -> int:
        """Returns the number of experts that were missing."""
        own = slice(layer * self._experts, (layer + 1) * self._experts)
        uses = np.bincount(routes, minlength=self._experts)
        self._usage[layer] = self._usage[layer] * self._decays[:, None] + uses
        scores = self._weights @ self._usage[layer]
        cached = self.cached[own]
        used = uses > 0
        self._priority[own] = np.where(cached & ~used, scores, np.inf)
        misses = np.count_nonzero(used & ~cached)
        for _ in range(misses):
            evicted = self._priority.argmin()
            self.cached[evicted] = False
            self._priority[evicted] = np.inf
        cached[used] = True
        self._priority[own][used] = scores[used]
        return misses


def hit_rate(routes: np.ndarray, experts: int, capacity: int, skip: int) -> float:
    """Over routes [tokens, layers, R], not counting the first `skip` tokens."""
    twin = CacheTwin(routes.shape[1], experts, capacity)
    misses = [sum(twin.fetch(layer, chosen) for layer, chosen in enumerate(token)) for token in routes]
    return 1 - sum(misses[skip:]) / routes[skip:].size


def lru_hit_rate(routes: np.ndarray, experts: int, capacity: int, skip: int) -> float:
    """From the same start, and like the real cache it sees all of a layer's routes before it evicts."""
    cache = OrderedDict.fromkeys(np.flatnonzero(CacheTwin(routes.shape[1], experts, capacity).cached).tolist(), True)
    keys = (routes + experts * np.arange(routes.shape[1])[:, None]).reshape(-1, routes.shape[2])
    hits = []
    for chosen in keys.tolist():
        hits.append(sum(cache.pop(key, False) for key in chosen))
        cache.update(dict.fromkeys(chosen, True))
        while len(cache) > capacity:
            cache.popitem(last=False)
    return sum(hits[skip * routes.shape[1] :]) / routes[skip:].size
