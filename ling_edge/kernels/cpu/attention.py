"""MLA over the latent cache, with a running softmax over its pages.

Split s takes every s-th page, so a token's result depends on nothing but its own position, in any pass.
"""

import numpy as np

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.kernels.cpu.codegen.compilation import Floats, Ints, kernel, scratch
from ling_edge.kernels.cpu.codegen.isa import ISA
from ling_edge.kernels.cpu.codegen.vector import (
    exp,
    fma,
    inline,
    load,
    load_rows,
    maximum,
    prefetch,
    splat,
    store,
    totals,
)
from ling_edge.kernels.cpu.operand import inverse_rms
from ling_edge.kernels.interface import ATTENTION_SCALE, CACHE_WIDTH, PAGE

HEAD_LANES = 16  # heads whose softmax weights a vector
TASK_TOKENS = 4  # of a prefill, which read a page while it is in cache
_LANES = ISA.lanes
_VECTORS = ISA.registers // 8  # four accumulators of that many vectors take half of the registers
_STRIP = _LANES * _VECTORS
_LINE = 16
_PEAK, _WEIGHT = range(2)


@inline
def _rotate(source: Floats, rotations: Floats, target: Floats) -> None:
    for pair in range(ROPE // 2):
        even = source[2 * pair]
        odd = source[2 * pair + 1]
        cos = rotations[pair, 0]
        sin = rotations[pair, 1]
        target[2 * pair] = even * cos - odd * sin
        target[2 * pair + 1] = odd * cos + even * sin


@inline
def _position(token: int, positions: Ints) -> int:
    return positions[token] if len(positions) > 1 else positions[0] + token


@inline
def _slot(token: int, slots: Ints) -> int:
    return slots[token] if len(slots) > 1 else slots[0]


@kernel("f4[:, :], f4[:], f8, f4[:, :], f4[:, :, :], i4[:, :], i4[:], i4[:]")
def append(
    token: int,
    compressed: Floats,
    weight: Floats,
    epsilon: float,
    entries: Floats,
    rotations: Floats,
    page_table: Ints,
    slots: Ints,
    positions: Ints,
) -> None:
    position = _position(token, positions)
    place = page_table[_slot(token, slots), position // PAGE] * PAGE + position % PAGE
    factor = inverse_rms(compressed[token, :LATENT], epsilon)
    for column in range(0, LATENT, 64):
        store(entries, (place, column), load(compressed, (token, column), 64) * factor * load(weight, column, 64))
    _rotate(compressed[token, LATENT:], rotations[position], entries[place, LATENT:])


@kernel("f4[:, :], f4[:, :, :], i4[:], f4[:, :], f4[:, :]")
def split_queries(
    token: int, query: Floats, rotations: Floats, positions: Ints, plain: Floats, absorbed: Floats
) -> None:
    """Copies the queries' plain parts to `plain` [T H, 128], and rotates the rest into `absorbed` [T H, 576]."""
    heads = query.shape[1] // (HEAD + ROPE)
    for head in range(heads):
        row = token * heads + head
        start = head * (HEAD + ROPE)
        store(plain, (row, 0), load(query, (token, start), HEAD))
        _rotate(query[token, start + HEAD :], rotations[_position(token, positions)], absorbed[row, LATENT:])


@inline
def _score(queries: Floats, heads: int, block: Floats, count: int, scores: Floats) -> None:
    """Scores a block. Positions and heads are rounded up to a tile, and those extra rows reach no result."""
    for head in range(0, heads, _VECTORS):
        for row in range(0, count, 4):
            a = b = c = d = splat(0, _STRIP)
            for column in range(0, CACHE_WIDTH, _LANES):
                q = load_rows(queries, (head, column), _VECTORS, _LANES)
                a = fma(q, load(block, (row, column), _LANES), a)
                b = fma(q, load(block, (row + 1, column), _LANES), b)
                c = fma(q, load(block, (row + 2, column), _LANES), c)
                d = fma(q, load(block, (row + 3, column), _LANES), d)
            for offset, sums in enumerate((a, b, c, d)):
                store(scores, (row + offset, head), totals(sums, _VECTORS))


@inline
def _mix(weights: Floats, heads: int, block: Floats, count: int, coming: Floats, out: Floats) -> None:
    """out = out * weights[PAGE] + weights[:count].T @ block[:count], while the block to come is fetched."""
    fetched = 0
    pace = _LINE * _STRIP // 48 if len(coming) else 0  # floats: a block, over the tiles of 16 heads
    for column in range(0, LATENT, _STRIP):
        for head in range(0, heads, 4):
            a = b = c = d = splat(0, _STRIP)
            for row in range(count):
                latent = load(block, (row, column), _STRIP)
                prefetch(coming, (0, fetched))
                prefetch(coming, (0, fetched + pace // 2))
                a = fma(latent, load(weights, (row, head), 1), a)
                b = fma(latent, load(weights, (row, head + 1), 1), b)
                c = fma(latent, load(weights, (row, head + 2), 1), c)
                d = fma(latent, load(weights, (row, head + 3), 1), d)
                fetched += pace
            for offset, sums in enumerate((a, b, c, d)):
                place = head + offset, column
                store(out, place, fma(load(out, place, _STRIP), load(weights, (PAGE, head + offset), 1), sums))


@inline
def _weigh(scores: Floats, count: int, softmax: Floats) -> None:
    """Turns scores into softmax weights. The row after the block's gets the factor that rescales earlier blocks."""
    old_peak = load(softmax, (_PEAK, 0), HEAD_LANES)
    peak = old_peak
    for row in range(count):
        peak = maximum(load(scores, (row, 0), HEAD_LANES), peak)
    keep = exp((old_peak - peak) * ATTENTION_SCALE)
    weight = load(softmax, (_WEIGHT, 0), HEAD_LANES) * keep
    for row in range(count):
        share = exp((load(scores, (row, 0), HEAD_LANES) - peak) * ATTENTION_SCALE)
        store(scores, (row, 0), share)
        weight = weight + share
    store(scores, (PAGE, 0), keep)
    store(softmax, (_PEAK, 0), peak)
    store(softmax, (_WEIGHT, 0), weight)


_SCORE_ROWS = PAGE + 1


@kernel("f4[:, :], i8, i8, f4[:, :], i4[:, :], i4[:], i4[:], i8, f4[:, :, :, :], f4[:, :, :, :]")
def attend(
    task: int,
    absorbed: Floats,
    heads: int,
    task_tokens: int,
    entries: Floats,
    page_table: Ints,
    slots: Ints,
    positions: Ints,
    skipped: int,
    partials: Floats,
    softmax: Floats,
) -> None:
    """Fills in partials [T, splits, H padded, 512] and softmax [T, splits, 2, H padded].

    Its tokens come after `skipped` others of the pass. A task takes `task_tokens` of them, which are one sequence's.
    """
    splits = partials.shape[1]
    scores = scratch(np.float32, _SCORE_ROWS, HEAD_LANES)
    split = task % splits
    first_token = task // splits * task_tokens
    end_token = min(first_token + task_tokens, len(partials))
    pages = page_table[_slot(skipped + first_token, slots)]
    start = _position(skipped + first_token, positions) - first_token  # a token's position, less its row
    scores[:] = 0
    for first in range(split * PAGE, start + end_token, splits * PAGE):
        block = entries[pages[first // PAGE] * PAGE :]
        coming = entries[:0]
        if first + splits * PAGE < start + end_token:
            coming = entries[pages[first // PAGE + splits] * PAGE :]
        for token in range(max(first_token, first - start), end_token):
            count = min(PAGE, start + token + 1 - first)
            out = partials[token, split]
            if first == split * PAGE:
                softmax[token, split, _PEAK] = -1e30
                softmax[token, split, _WEIGHT] = 0
                for head in range(len(out)):
                    store(out, (head, 0), splat(0, LATENT))
            for head in range(0, heads, HEAD_LANES):
                some = min(HEAD_LANES, heads - head)
                _score(absorbed[token * heads + head :], some, block, count, scores)
                _weigh(scores, count, softmax[token, split, :, head:])
                _mix(scores, some, block, count, coming, out[head:])
                coming = coming[:0]


@kernel("f4[:, :, :, :], f4[:, :, :, :], i4[:], i8, f4[:, :], f4[:, :]")
def merge(
    row: int, partials: Floats, softmax: Floats, positions: Ints, skipped: int, gates: Floats, mixed: Floats
) -> None:
    """Joins the splits and applies the gates [T, H], giving each head's mixture of latents [T H, 512]."""
    token, head = divmod(row, gates.shape[1])
    splits = min(partials.shape[1], _position(skipped + token, positions) // PAGE + 1)
    peak = np.float32(-1e30)
    weight = splat(0, 1)
    for split in range(splits):
        peak = max(peak, softmax[token, split, _PEAK, head])
    for split in range(splits):
        share = exp((load(softmax, (token, split, _PEAK, head), 1) - peak) * ATTENTION_SCALE)
        weight = fma(share, softmax[token, split, _WEIGHT, head], weight)
        for column in range(0, LATENT, _STRIP):
            value = load(partials, (token, split, head, column), _STRIP) * share
            store(mixed, (row, column), value + load(mixed, (row, column), _STRIP) if split else value)
    factor = 1 / (weight * (1 + exp(0 - load(gates, (token, head), 1))))
    for column in range(0, LATENT, _STRIP):
        store(mixed, (row, column), load(mixed, (row, column), _STRIP) * factor)
