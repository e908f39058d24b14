"""Draws a token in two launches, where torch's top-k and the arithmetic after it take about forty."""

import triton
import triton.language as tl

from ling_edge.kernels.cuda.launching.overlap import await_inputs

_LOWEST = tl.constexpr(-(2**63))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as the floats do. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _largest(keys: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the WIDTH largest in falling order. No two keys are equal."""
    best = tl.full((WIDTH,), _LOWEST, tl.int64)
    ranks = tl.arange(0, WIDTH)
    for rank in range(WIDTH):
        top = tl.max(keys)
        best = tl.where(ranks == rank, top, best)
        keys = tl.where(keys == top, _LOWEST, keys)
    return best


@triton.jit
def shortlist(
    logits: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes each block's WIDTH best as keys: the score's bits above the token's. NaN ranks first, to be noticed."""
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    scores = tl.load(logits + tokens, tokens < VOCABULARY, 0)
    scores += tl.load(bias + tokens, tokens < VOCABULARY, -float("inf"))
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    best = _largest(_ordered(bits).to(tl.int64) << 32 | (0x7FFFFFFF - tokens), WIDTH)
    tl.store(keys + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), best)


@triton.jit(do_not_specialize=["index"])
def draw(
    keys: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    index: int,
    token: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Samples among the WIDTH best of all blocks' keys. `settings` holds the temperature, top-p and top-k."""
    every = tl.arange(0, PADDED)
    ranks = tl.arange(0, WIDTH)
    await_inputs(OVERLAP)
    best = _largest(tl.load(keys + every, every < COUNT, _LOWEST), WIDTH)
    scores = _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True).to(tl.float64)
    first = tl.max(scores)
    weights = tl.where(ranks < tl.load(settings + 2), tl.exp((scores - first) / tl.load(settings)), 0)
    weights = tl.where(tl.cumsum(weights, 0) - weights < tl.load(settings + 1) * tl.sum(weights), weights, 0)
    passed = tl.cumsum(weights, 0) <= tl.load(uniforms + index) * tl.sum(weights)
    place = tl.minimum(tl.sum(passed.to(tl.int32)), tl.sum((weights > 0).to(tl.int32)) - 1)
    drawn = tl.sum(tl.where(ranks == place, 0x7FFFFFFF - (best & 0x7FFFFFFF), 0))
    tl.store(token, tl.where(tl.abs(first) < float("inf"), drawn, -1))
