"""MLA over the paged latent cache. A row is one head of one token, and a sequence's rows share the same keys.

Each of a pass's S places in the cache takes `count` consecutive tokens.
"""

import triton
import triton.language as tl

from ling_edge.kernels.cuda.activations import fp16_scale, inverse_rms
from ling_edge.kernels.cuda.constants import ATTENTION_SCALE, CACHE_WIDTH, HEAD, LATENT, PAGE, ROPE
from ling_edge.kernels.cuda.launching.overlap import await_inputs


@triton.jit
def _rotated(x: tl.tensor, rotations: tl.tensor, lane: tl.tensor) -> tl.tensor:
    cos = tl.load(rotations + (lane & -2))
    sin = tl.load(rotations + (lane | 1))
    return tl.load(x + lane) * cos + tl.load(x + (lane ^ 1)) * tl.where(lane % 2 == 0, -sin, sin)


@triton.jit(do_not_specialize=["count", "table_stride"])
def append(
    compressed: tl.tensor,
    stride: int,
    count: int,
    norm: tl.tensor,
    epsilon: float,
    entries: tl.tensor,
    rotations: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes each token's normalised latent and rotated key into the cache."""
    token = tl.program_id(0)
    column = tl.arange(0, LATENT)
    lane = tl.arange(0, ROPE)
    await_inputs(OVERLAP)
    place = tl.load(positions + token // count) + token % count
    page = tl.load(page_table + tl.load(slots + token // count) * table_stride + place // PAGE)
    latent = tl.load(compressed + token * stride + column)
    entry = entries + (page * PAGE + place % PAGE) * CACHE_WIDTH
    tl.store(entry + column, latent * inverse_rms(latent, epsilon, LATENT) * tl.load(norm + column))
    tl.store(entry + LATENT + lane, _rotated(compressed + token * stride + LATENT, rotations + place * ROPE, lane))


@triton.jit(do_not_specialize=["count", "table_stride"])
def attend(
    query: tl.tensor,
    query_stride: int,
    absorbed: tl.tensor,
    count: int,
    entries: tl.tensor,
    rotations: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    partials: tl.tensor,
    log_weights: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes partials [T H, SPLITS, 512] and the logarithm of each one's softmax weight [T H, SPLITS].

    Split s takes every SPLITS-th block of positions, so a token's result depends on nothing but its own position.
    A block lies within one page.
    """
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # the longest rows go first
    split = tl.program_id(1)
    sequence = tl.program_id(2)
    query += sequence * count * query_stride
    absorbed += sequence * count * (HEADS * LATENT)
    partials += sequence * count * (HEADS * SPLITS * LATENT)
    log_weights += sequence * count * (HEADS * SPLITS)
    await_inputs(OVERLAP)
    start = tl.load(positions + sequence)
    length = start + (tl.minimum(first + ROWS, count * HEADS) - 1) // HEADS + 1
    if split * BLOCK < length:
        wanted = first + tl.arange(0, ROWS)[:, None]
        column = tl.arange(0, LATENT)
        lane = tl.arange(0, ROPE)
        row = tl.minimum(wanted, count * HEADS - 1)
        token = row // HEADS
        head = row % HEADS
        plain = tl.load(absorbed + row * LATENT + column[None, :])
        source = query + token * query_stride + head * (HEAD + ROPE) + HEAD
        turned = _rotated(source, rotations + (start + token) * ROPE, lane[None, :])
        scale = fp16_scale(tl.maximum(tl.max(tl.abs(plain), 1), tl.max(tl.abs(turned), 1)))[:, None]
        plain = (plain * (1 / scale)).to(tl.float16)
        turned = (turned * (1 / scale)).to(tl.float16)

        pages = page_table + tl.load(slots + sequence) * table_stride
        peak = tl.full((ROWS,), -1e30, tl.float32)
        weight = tl.zeros((ROWS,), tl.float32)
        mixed = tl.zeros((ROWS, LATENT), tl.float32)
        for begin in range(split * BLOCK, length, SPLITS * BLOCK):
            place = begin + tl.arange(0, BLOCK)
            page = tl.load(pages + begin // PAGE)
            entry = entries + (page * PAGE + tl.minimum(place, length - 1) % PAGE)[:, None] * CACHE_WIDTH
            latents = tl.load(entry + column[None, :])
            keys = tl.load(entry + LATENT + lane[None, :])
            scores = tl.dot(plain, tl.trans(latents), tl.dot(turned, tl.trans(keys))) * (scale * ATTENTION_SCALE)
            scores = tl.where(place[None, :] <= start + token, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            keep = tl.exp(peak - new_peak)
            exponentials = tl.exp(scores - new_peak[:, None])
            mixed = tl.dot(exponentials.to(tl.float16), latents, mixed * keep[:, None])
            peak = new_peak
            weight = weight * keep + tl.sum(exponentials, 1)
        weight = tl.maximum(weight, 1e-30)
        inside = wanted < count * HEADS
        tl.store(partials + (row * SPLITS + split) * LATENT + column[None, :], mixed * (1 / weight)[:, None], inside)
        tl.store(log_weights + row * SPLITS + split, (peak + tl.log(weight))[:, None], inside)


@triton.jit(do_not_specialize=["count"])
def merge(
    partials: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    count: int,
    compressed: tl.tensor,
    stride: int,
    mixed: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Joins the splits and applies the gates, giving each head's mixture of latents [T H, 512]."""
    row = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.arange(0, SPLITS)
    await_inputs(OVERLAP)
    token = row // HEADS
    used = split * BLOCK <= tl.load(positions + token // count) + token % count
    parts = tl.load(partials + (row * SPLITS + split[:, None]) * LATENT + column[None, :], used[:, None], 0)
    logs = tl.load(log_weights + row * SPLITS + split, used, -float("inf"))
    gate = tl.sigmoid(tl.load(compressed + token * stride + CACHE_WIDTH + row % HEADS))
    exponentials = tl.exp(logs - tl.max(logs))
    tl.store(mixed + row * LATENT + column, tl.sum(parts * exponentials[:, None], 0) * (gate / tl.sum(exponentials)))
