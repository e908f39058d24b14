"""Synthetic routes with the skew and locality that have been published for flash. Random weights route at random.

An expert's score is a sum of normal parts: a lasting taste, a topic that drifts, and a passing whim. The best win.
"""

import numpy as np

_WEIGHTS = (0.457, 0.279, 0.847)  # of the three parts
_CORRELATIONS = (1.0, 0.995, 0.706)  # of each part, from token to token


def draw_routes(tokens: int, layers: int, seed: int, experts: int = 512, routes: int = 8) -> np.ndarray:
    """Returns the chosen experts [tokens, layers, routes]."""
    random = np.random.default_rng(seed)
    kept = np.float32(_CORRELATIONS)[:, None, None]
    parts = random.standard_normal((len(_WEIGHTS), layers, experts), np.float32)
    chosen = np.empty((tokens, layers, routes), np.int32)
    for token in range(tokens):
        parts = kept * parts + np.sqrt(1 - kept**2) * random.standard_normal(parts.shape, np.float32)
        scores = np.tensordot(np.float32(_WEIGHTS), parts, 1)
        chosen[token] = np.argpartition(-scores, routes)[:, :routes]
    return chosen
