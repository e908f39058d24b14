"""Draws a token in one pass over the logits, where torch's top-k and its threads take ten times as long."""

import numpy as np

from ling_edge.kernels.cpu.codegen.compilation import Floats, Ints, kernel, scratch
from ling_edge.kernels.cpu.codegen.vector import if_less, inline, load, total
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH

_LANES = 64


@inline
def best_scores(logits: Floats, bias: Floats, best: Floats, tokens: Ints) -> bool:
    """Fills `best` in falling order, and says whether the scores can be drawn from."""
    best[:] = -np.inf
    last = len(best) - 1
    for first in range(0, len(bias), _LANES):
        if first + _LANES <= len(bias):
            scores = load(logits, first, _LANES) + load(bias, first, _LANES)
            if total(if_less(scores, max(best[last], -3e38), 0, 1)) == 0:
                continue
        for token in range(first, min(first + _LANES, len(bias))):
            score = logits[token] + bias[token]
            place = last
            if not score < np.inf:
                return False
            if score > best[last]:
                while place and score > best[place - 1]:
                    best[place] = best[place - 1]
                    tokens[place] = tokens[place - 1]
                    place -= 1
                best[place] = score
                tokens[place] = token
    return best[0] > -np.inf


@kernel("f4[:], f4[:], f8[:], f8[:], i8, i8[:]")
def draw(_: int, logits: Floats, bias: Floats, settings: Floats, uniforms: Floats, index: int, out: Ints) -> None:
    """Draws with a top-k of up to LEAST_DRAW_WIDTH. The token is -1 if the scores are not finite."""
    temperature = settings[0]
    top_p = settings[1]
    count = np.int64(settings[2])
    best = scratch(np.float64, 1, LEAST_DRAW_WIDTH)[0]
    tokens = scratch(np.int64, 1, LEAST_DRAW_WIDTH)[0]
    if not best_scores(logits, bias, best[:count], tokens):
        out[0] = -1
        return
    top = best[0]
    running = 0.0
    for place in range(count):  # from scores to the running sum of their weights
        running += np.exp((best[place] - top) / temperature)
        best[place] = running
    kept = drawn = 0
    while kept < count - 1 and best[kept] < top_p * running:
        kept += 1
    while drawn < kept and best[drawn] <= uniforms[index] * best[kept]:
        drawn += 1
    out[0] = tokens[drawn]
