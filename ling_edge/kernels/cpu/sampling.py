"""Draws a token in one pass over the logits, where torch's top-k and its threads take ten times as long."""

import numpy as np

from ling_edge.kernels.cpu.compilation import Floats, Ints, kernel, scratch
from ling_edge.kernels.cpu.vector import if_less, load, total
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH

_LANES = 64


@kernel("f4[:], f4[:], f8[:], f8[:], i4[:], i8[:]")
def draw(
    task: int, logits: Floats, bias: Floats, settings: Floats, uniforms: Floats, position: Ints, out: Ints
) -> None:
    """For a top-k of up to LEAST_DRAW_WIDTH."""
    temperature, top_p, count = settings[0], settings[1], np.int64(settings[2])
    best, tokens = scratch(np.float64, 1, LEAST_DRAW_WIDTH)[0], scratch(np.int64, 1, LEAST_DRAW_WIDTH)[0]
    best[:], out[0] = -np.inf, -1
    for first in range(0, len(logits), _LANES):
        if first + _LANES <= len(logits):
            scores = load(logits, first, _LANES) + load(bias, first, _LANES)
            if total(if_less(scores, best[count - 1], 0, 1)) == 0:
                continue
        for token in range(first, min(first + _LANES, len(logits))):
            score, place = logits[token] + bias[token], count - 1
            if not score < np.inf:
                return
            if score > best[place]:
                while place and score > best[place - 1]:
                    best[place], tokens[place], place = best[place - 1], tokens[place - 1], place - 1
                best[place], tokens[place] = score, token
    top, running = best[0], 0.0
    if top == -np.inf:
        return
    for place in range(count):  # from scores to the running sum of their weights
        best[place] = running = running + np.exp((best[place] - top) / temperature)
    kept = drawn = 0
    while kept < count - 1 and best[kept] < top_p * running:
        kept += 1
    while drawn < kept and best[drawn] <= uniforms[position[0]] * best[kept]:
        drawn += 1
    out[0] = tokens[drawn]
