"""Choosing experts, and summing what they return."""

import triton
import triton.language as tl

from ling_edge.kernels.cuda.overlap import await_inputs


@triton.jit
def select(
    logits: tl.tensor,
    stride: int,
    bias: tl.tensor,
    scale: float,
    experts: tl.tensor,
    weights: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    OPEN_GROUPS: tl.constexpr,
    ROUTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, group, place = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, ROUTES)
    logits += token * stride
    expert = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    biased = tl.load(bias + expert)
    await_inputs(OVERLAP)
    biased += tl.sigmoid(tl.load(logits + expert))

    best = tl.max(biased, 1)
    leader = tl.min(tl.where(biased == best[:, None], expert, GROUPS * SIZE), 1)
    merit = best + tl.max(tl.where(expert == leader[:, None], -float("inf"), biased), 1)
    tied_earlier = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
    rank = tl.sum(((merit[None, :] > merit[:, None]) | tied_earlier).to(tl.int32), 1)
    # Integers in the floats' order: a warp finds the largest integer in one instruction.
    bits, LOWEST = biased.to(tl.int32, bitcast=True), -(2**31)
    keys = tl.where((rank < OPEN_GROUPS)[:, None], bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST)
    keys, flat, chosen = tl.ravel(keys), tl.arange(0, GROUPS * SIZE), tl.zeros((ROUTES,), tl.int32)
    for route in tl.static_range(ROUTES):
        winner = tl.min(tl.where(keys == tl.max(keys), flat, GROUPS * SIZE))
        chosen, keys = tl.where(place == route, winner, chosen), tl.where(flat == winner, LOWEST, keys)
    scores = tl.sigmoid(tl.load(logits + chosen))
    tl.store(experts + token * ROUTES + place, chosen)
    tl.store(weights + token * ROUTES + place, scores * scale / (tl.sum(scores) + 1e-20))


@triton.jit
def add_routed(
    routed: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    ROUTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out [T, D] += routed [T R, D], weighted, in route order."""
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(out + token * HIDDEN + column)
    for route in tl.static_range(ROUTES):
        value += tl.load(routed + (token * ROUTES + route) * HIDDEN + column) * tl.load(
            weights + token * ROUTES + route
        )
    tl.store(out + token * HIDDEN + column, value)
