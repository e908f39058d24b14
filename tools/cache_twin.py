"""The expert cache's policy in plain numpy, the twin of the `assign` kernel, and LRU to compare it with."""

from collections import OrderedDict

import numpy as np

from ling_edge.offload.usage import policy


class CacheTwin:
    """Tracks which experts the real cache would hold, with no records and no GPU."""

    def __init__(self, layers: int, experts: int, capacity: int) -> None:
        """It starts cold, as the real one does: with each layer's first experts."""
        self._decays, self._weights = policy().numpy()
        self._experts = experts
        self._usage = np.zeros((layers, len(self._decays), experts), np.float32)
        self.cached = np.zeros(layers * experts, bool)
        interleaved = np.arange(layers * experts).reshape(layers, experts).T.ravel()
        self.cached[interleaved[:capacity]] = True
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

    def step(self, routes: np.ndarray) -> int:
        """Fetches one token's routes [layers, R], and returns the misses of all layers."""
        return sum(self.fetch(layer, chosen) for layer, chosen in enumerate(routes))


def hit_rate(routes: np.ndarray, experts: int, capacity: int, skip: int) -> float:
    """Returns the fraction of routes [tokens, layers, R] that hit, not counting the first `skip` tokens."""
    twin = CacheTwin(routes.shape[1], experts, capacity)
    misses = [twin.step(token) for token in routes]
    return 1 - sum(misses[skip:]) / routes[skip:].size


def lru_hit_rate(routes: np.ndarray, experts: int, capacity: int, skip: int) -> float:
    """Returns LRU's hit rate. It starts as the real cache does, and also sees a layer's routes before it evicts."""
    _, layers, routes_per_token = routes.shape
    at_start = np.flatnonzero(CacheTwin(layers, experts, capacity).cached)
    cache = OrderedDict.fromkeys(at_start.tolist(), True)
    keys = (routes + experts * np.arange(layers)[:, None]).reshape(-1, routes_per_token)
    hits = []
    for chosen in keys.tolist():
        hits.append(sum(cache.pop(key, False) for key in chosen))
        cache.update(dict.fromkeys(chosen, True))
        while len(cache) > capacity:
            cache.popitem(last=False)
    return sum(hits[skip * layers :]) / routes[skip:].size
