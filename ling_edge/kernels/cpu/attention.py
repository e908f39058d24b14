"""MLA over the latent cache. Heads lie in the lanes of a vector, so the softmax needs no sum across lanes."""

import numpy as np
from numba import prange

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.kernels.cpu.compilation import Floats, kernel
from ling_edge.kernels.cpu.matmul import inverse_rms
from ling_edge.kernels.cpu.vector import exp, fma, inline, load, maximum, splat, store, take_ticket
from ling_edge.kernels.interface import ATTENTION_SCALE, CACHE_WIDTH

HEAD_LANES = 16
_BLOCK = 64  # positions between two rescalings of the running softmax
_PEAK, _WEIGHT = LATENT, LATENT + 1  # rows of a partial result, after its sums of latents
PARTIAL_ROWS = LATENT + 2


@inline
def _rotate(source: Floats, rotations: Floats, target: Floats) -> None:
    for pair in range(ROPE // 2):
        even, odd, cos, sin = source[2 * pair], source[2 * pair + 1], rotations[pair, 0], rotations[pair, 1]
        target[2 * pair], target[2 * pair + 1] = even * cos - odd * sin, odd * cos + even * sin


@inline
def _accumulate(out: Floats, rows: int, keep: Floats, left: Floats, right: Floats, depth: int) -> None:
    """out[:rows] = out[:rows] * keep + left[:rows, :depth] @ right[:depth], with `rows` rounded up to eight."""
    for row in range(0, rows, 8):
        a = b = c = d = e = f = g = h = splat(0, HEAD_LANES)
        for k in range(depth):
            x = load(right, (k, 0), HEAD_LANES)
            a, b = fma(x, left[row, k], a), fma(x, left[row + 1, k], b)
            c, d = fma(x, left[row + 2, k], c), fma(x, left[row + 3, k], d)
            e, f = fma(x, left[row + 4, k], e), fma(x, left[row + 5, k], f)
            g, h = fma(x, left[row + 6, k], g), fma(x, left[row + 7, k], h)
        for offset, sums in enumerate((a, b, c, d, e, f, g, h)):
            store(out, (row + offset, 0), fma(load(out, (row + offset, 0), HEAD_LANES), keep, sums))


@kernel("f4[:, :], f4[::1], f8, f4[:, :, ::1], i8, f4[:, ::1]", parallel=False)
def append(compressed: Floats, weight: Floats, epsilon: float, rotations: Floats, start: int, entries: Floats) -> None:
    for token in range(len(compressed)):
        factor = inverse_rms(compressed, token, LATENT, epsilon)
        for column in range(0, LATENT, 64):
            latent = load(compressed, (token, column), 64) * factor * load(weight, column, 64)
            store(entries, (start + token, column), latent)
        _rotate(compressed[token, LATENT:], rotations[start + token], entries[start + token, LATENT:])


@kernel("f4[:, :], f4[:, ::1], f4[:, :, ::1], i8, f4[:, ::1], f4[:, :, :, :, ::1], i8")
def attend(
    query: Floats, absorbed: Floats, rotations: Floats, start: int, entries: Floats, partials: Floats, threads: int
) -> None:
    """From absorbed queries [T H, 512] to partials [T, blocks of heads, splits, 514, 16].

    Split s takes every s-th block of positions, so a token's result depends on nothing but its own position.
    """
    tokens, head_blocks, splits = partials.shape[:3]
    heads, counter = len(absorbed) // tokens, np.zeros(1, np.int64)
    for _thread in prange(threads):
        queries = np.zeros((CACHE_WIDTH, HEAD_LANES), np.float32)
        scores = np.empty((_BLOCK, HEAD_LANES), np.float32)
        task = take_ticket(counter)
        while task < tokens * head_blocks * splits:
            token, head_block, split = task // (head_blocks * splits), task // splits % head_blocks, task % splits
            for lane in range(min(HEAD_LANES, heads - head_block * HEAD_LANES)):
                head = head_block * HEAD_LANES + lane
                for column in range(LATENT):
                    queries[column, lane] = absorbed[token * heads + head, column]
                _rotate(query[token, head * (HEAD + ROPE) + HEAD :], rotations[start + token], queries[LATENT:, lane])
            partial, length = partials[token, head_block, split], start + token + 1
            peak, weight = splat(-1e30, HEAD_LANES), splat(0, HEAD_LANES)
            for row in range(LATENT):
                store(partial, (row, 0), weight)
            for first in range(split * _BLOCK, length, splits * _BLOCK):
                block, count = entries[first : first + _BLOCK], min(_BLOCK, length - first)
                for row in range(_BLOCK):
                    store(scores, (row, 0), splat(0, HEAD_LANES))
                _accumulate(scores, count, splat(0, HEAD_LANES), block, queries, CACHE_WIDTH)
                old_peak = peak
                for row in range(count):
                    peak = maximum(load(scores, (row, 0), HEAD_LANES), peak)
                keep = exp((old_peak - peak) * ATTENTION_SCALE)
                weight = weight * keep
                for row in range(count):
                    share = exp((load(scores, (row, 0), HEAD_LANES) - peak) * ATTENTION_SCALE)
                    store(scores, (row, 0), share)
                    weight = weight + share
                _accumulate(partial, LATENT, keep, block.T, scores, count)
            store(partial, (_PEAK, 0), peak)
            store(partial, (_WEIGHT, 0), weight)
            task = take_ticket(counter)


@kernel("f4[:, :, :, :, ::1], f4[:, :], f4[:, ::1]")
def merge(partials: Floats, gates: Floats, mixed: Floats) -> None:
    """Joins the splits and applies the gates [T, H], giving each head's mixture of latents [T H, 512]."""
    heads, (tokens, head_blocks, splits) = gates.shape[1], partials.shape[:3]
    for task in prange(tokens * head_blocks):
        token, block = np.int64(task) // head_blocks, np.int64(task) % head_blocks
        parts, peak, weight = partials[token, block], splat(-1e30, HEAD_LANES), splat(0, HEAD_LANES)
        for split in range(splits):
            peak = maximum(load(parts, (split, _PEAK, 0), HEAD_LANES), peak)
        for split in range(splits):  # sums into the first split
            share = exp((load(parts, (split, _PEAK, 0), HEAD_LANES) - peak) * ATTENTION_SCALE)
            weight = fma(load(parts, (split, _WEIGHT, 0), HEAD_LANES), share, weight)
            for row in range(LATENT):
                value = load(parts, (split, row, 0), HEAD_LANES) * share
                store(parts, (0, row, 0), value + load(parts, (0, row, 0), HEAD_LANES) if split else value)
        store(parts, (0, _WEIGHT, 0), weight)
        for head in range(block * HEAD_LANES, min(heads, (block + 1) * HEAD_LANES)):
            lane = head % HEAD_LANES
            factor = np.float32(1 / (parts[0, _WEIGHT, lane] * (1 + np.exp(-gates[token, head]))))
            for row in range(LATENT):
                mixed[token * heads + head, row] = parts[0, row, lane] * factor
