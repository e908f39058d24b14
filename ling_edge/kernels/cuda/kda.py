"""KDA: one fused recurrent kernel for decode, and the chunked form in three kernels for prefill.

The helpers take a token and columns that broadcast together, so both forms share them.
"""

import triton
import triton.language as tl

from ling_edge.kernels.cuda.activations import inverse_rms
from ling_edge.kernels.cuda.constants import DECODE_TOKENS, HEAD, TAPS, UNIT_EPSILON
from ling_edge.kernels.cuda.launching.overlap import await_inputs, prefetch

CHUNK = tl.constexpr(16)  # its decay reaches e^-80, and a longer one's would leave float32
STEP_INPUTS = tl.constexpr(5)  # vectors of HEAD that `step` keeps for each token
FACTORS = tl.constexpr(4)  # [CHUNK, HEAD] matrices that `factor_chunks` hands to `scan_chunks`


@triton.jit
def _past(
    projected: tl.tensor, stride: tl.tensor, window: tl.tensor, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the convolution's input at `token`, which is negative for those before this pass."""
    recent = tl.load(projected + token * stride + column, token >= 0, 0)
    return recent + tl.load(window + (token + TAPS - 1) * (3 * WIDTH) + column, token < 0, 0)


@triton.jit
def _convolved(
    projected: tl.tensor,
    stride: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    mixed = tl.load(projected + token * stride + column) * tl.load(taps + (TAPS - 1) * 3 * WIDTH + column)
    for tap in tl.static_range(TAPS - 1):
        past = _past(projected, stride, window, token + tap - (TAPS - 1), column, WIDTH)
        mixed += past * tl.load(taps + tap * 3 * WIDTH + column)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _inputs(
    projected: tl.tensor,
    stride: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    decay_floor: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Returns the query, key, value, log decay and beta."""
    query = _convolved(projected, stride, window, taps, token, column, WIDTH)
    key = _convolved(projected, stride, window, taps, token, WIDTH + column, WIDTH)
    value = _convolved(projected, stride, window, taps, token, 2 * WIDTH + column, WIDTH)
    forget = tl.load(projected + token * stride + 3 * WIDTH + column) + tl.load(decay_bias + column)
    log_decay = decay_floor * tl.sigmoid(decay_rate * forget)
    beta = tl.sigmoid(tl.load(projected + token * stride + 5 * WIDTH + head))
    query *= tl.rsqrt((tl.sum(query * query, -1, keep_dims=True) + UNIT_EPSILON) * HEAD)
    key *= tl.rsqrt(tl.sum(key * key, -1, keep_dims=True) + UNIT_EPSILON)
    return query, key, value, log_decay, beta


@triton.jit
def _gated(read: tl.tensor, gate: tl.tensor, norm_weight: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return read * inverse_rms(read, epsilon, HEAD) * norm_weight * tl.sigmoid(gate)


@triton.jit
def _slide_window(
    projected: tl.tensor, stride: tl.tensor, window: tl.tensor, count: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Keeps one head's last inputs of q, k and v as the convolution's window for the next pass."""
    part = tl.arange(0, 4)[:, None, None]
    row = tl.arange(0, TAPS)[None, :, None]
    column = tl.minimum(part, 2) * WIDTH + head * HEAD + tl.arange(0, HEAD)[None, None, :]
    past = _past(projected, stride, window, count - (TAPS - 1) + tl.minimum(row, TAPS - 2), column, WIDTH)
    tl.debug_barrier()  # other threads of this block still read the old window
    tl.store(window + row * (3 * WIDTH) + column, past, (part < 3) & (row < TAPS - 1))


@triton.jit
def step(
    projected: tl.tensor,
    stride: int,
    runs: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    decay_floor: float,
    norm: tl.tensor,
    epsilon: float,
    scratch: tl.tensor,
    memory: tl.tensor,
    window_stride: int,
    memory_stride: int,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Runs the recurrence over a decode step's tokens, with one block for each head and `Run`."""
    head = tl.program_id(0)
    run = runs + 4 * tl.program_id(1)  # the host has written it, so it may be read before the inputs
    first = tl.load(run + 1)
    count = tl.load(run + 2)
    advance = tl.load(run + 3)
    if count == 0:
        await_inputs(OVERLAP)
        return
    window += tl.load(run) * window_stride
    memory += tl.load(run) * memory_stride
    projected += first * stride
    out += first * WIDTH
    lane = tl.arange(0, HEAD)
    row = tl.arange(0, DECODE_TOKENS)[:, None]
    column = head * HEAD + lane
    cells = memory + (head * HEAD + lane[:, None]) * HEAD + lane[None, :]
    prefetch(memory + head * HEAD * HEAD, 4 * HEAD * HEAD, OVERLAP)
    prefetch(taps + head * (TAPS * 3 * HEAD), 4 * TAPS * 3 * HEAD, OVERLAP)  # each head fetches a part for all
    prefetch(window + head * ((TAPS - 1) * 3 * HEAD), 4 * (TAPS - 1) * 3 * HEAD, OVERLAP)
    prefetch(decay_bias + head * HEAD, 4 * HEAD, OVERLAP)
    norm_weight = tl.load(norm + lane)
    rate = tl.load(decay_rate + head)
    tokens = tl.minimum(row, count - 1)
    await_inputs(OVERLAP)
    state = tl.load(cells)
    queries, keys, values, log_decays, betas = _inputs(
        projected, stride, window, taps, rate, decay_bias, decay_floor, tokens, head, column[None, :], WIDTH
    )
    # Through this block's own scratch: left in registers, they would be recomputed by every thread that needs them.
    scratch += (head * DECODE_TOKENS + first) * (STEP_INPUTS * HEAD) + lane
    slots = scratch[None, :] + row * (STEP_INPUTS * HEAD)
    tl.store(slots, queries, row < count)
    tl.store(slots + HEAD, keys, row < count)
    tl.store(slots + 2 * HEAD, keys * betas, row < count)
    tl.store(slots + 3 * HEAD, values, row < count)
    tl.store(slots + 4 * HEAD, tl.exp(log_decays), row < count)
    tl.debug_barrier()
    for token in range(count):
        slot = scratch + token * (STEP_INPUTS * HEAD)
        gate = tl.load(projected + token * stride + 4 * WIDTH + column)
        query = tl.load(slot)[:, None]
        key = tl.load(slot + HEAD)[:, None]
        written = tl.load(slot + 2 * HEAD)[:, None]
        value = tl.load(slot + 3 * HEAD)
        state *= tl.load(slot + 4 * HEAD)[:, None]
        state += written * (value - tl.sum(state * key, 0))[None, :]
        tl.store(out + token * WIDTH + column, _gated(tl.sum(state * query, 0), gate, norm_weight, epsilon))
    if advance != 0:
        tl.store(cells, state)
        _slide_window(projected, stride, window, count, head, WIDTH)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Inverts I + lower by doubling the diagonal blocks. A power series cancels badly when tokens repeat."""
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where(row ^ column == 1, lower, 0)
    for level in tl.static_range(1, 4):
        corner = tl.where((row ^ column) >> level == 1, lower, 0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores cut float32 short. Rounding first keeps that error from always having one sign."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def factor_chunks(
    projected: tl.tensor,
    stride: int,
    count: int,
    window: tl.tensor,
    taps: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    decay_floor: float,
    factors: tl.tensor,
    mixing: tl.tensor,
    decays: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Does all of a chunk's work that does not depend on the memory before it."""
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    row = tl.arange(0, CHUNK)[:, None]
    lane = tl.arange(0, HEAD)[None, :]
    other = tl.arange(0, CHUNK)[None, :]
    token = tl.minimum(chunk * CHUNK + row, count - 1)
    real = chunk * CHUNK + row < count
    rate = tl.load(decay_rate + head)
    query, key, value, log_decay, beta = _inputs(
        projected, stride, window, taps, rate, decay_bias, decay_floor, token, head, head * HEAD + lane, WIDTH
    )
    # Padding leaves the memory alone.
    log_decay = tl.where(real, log_decay, 0)
    beta = tl.where(real, beta, 0)
    so_far = tl.cumsum(log_decay, 0)
    whole = tl.sum(log_decay, 0, keep_dims=True)
    rising = tl.trans(_tf32(key * tl.exp(whole / 2 - so_far)))
    falling = tl.exp(so_far - whole / 2)
    solve = _tf32(_inverse(tl.where(row > other, tl.dot(_tf32(key * falling), rising) * beta, 0)))

    place = head * tl.num_programs(0) + chunk
    factors += place * (FACTORS * CHUNK * HEAD) + row * HEAD + lane
    tl.store(factors, _tf32(tl.dot(solve, _tf32(beta * key * tl.exp(so_far)))))
    tl.store(factors + CHUNK * HEAD, _tf32(query * tl.exp(so_far)))
    tl.store(factors + 2 * CHUNK * HEAD, _tf32(key * tl.exp(whole - so_far)))
    tl.store(factors + 3 * CHUNK * HEAD, tl.dot(solve, _tf32(beta * value)))
    within = tl.where(row > other, tl.dot(_tf32(query * falling), rising), 0)
    # Under fast decay a read is little but this term, and the norm that follows would magnify tf32's error in it.
    within = tl.where(row == other, tl.sum(query * key, 1, keep_dims=True), within)
    tl.store(mixing + (place * CHUNK + row) * CHUNK + other, _tf32(within))
    tl.store(decays + place * HEAD + lane, tl.exp(whole))


@triton.jit(do_not_specialize=["count"])
def scan_chunks(
    factors: tl.tensor,
    mixing: tl.tensor,
    decays: tl.tensor,
    count: int,
    memory: tl.tensor,
    reads: tl.tensor,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """Carries a strip of one head's memory through the chunks in turn. Its layout is [values, keys]."""
    head = tl.program_id(0)
    strip = (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[:, None]
    token = tl.arange(0, CHUNK)
    lane = tl.arange(0, HEAD)
    chunks = tl.cdiv(count, CHUNK)
    cells = memory + (head * HEAD + lane[None, :]) * HEAD + strip
    state = tl.load(cells)
    for chunk in range(chunks):
        place = head * chunks + chunk
        block = factors + place * (FACTORS * CHUNK * HEAD)
        rounded = _tf32(state)
        across = token[None, :] * HEAD + lane[:, None]
        update = tl.load(block + 3 * CHUNK * HEAD + token[None, :] * HEAD + strip)
        update = _tf32(update - tl.dot(rounded, tl.load(block + across)))
        read = tl.dot(rounded, tl.load(block + CHUNK * HEAD + across))
        read = tl.dot(update, tl.load(mixing + (place * CHUNK + token[None, :]) * CHUNK + token[:, None]), read)
        position = chunk * CHUNK + token[None, :]
        tl.store(reads + position * WIDTH + head * HEAD + strip, read, position < count)
        keys = tl.load(block + 2 * CHUNK * HEAD + token[:, None] * HEAD + lane[None, :])
        state = tl.dot(update, keys, state * tl.load(decays + place * HEAD + lane)[None, :])
    tl.store(cells, state)


@triton.jit(do_not_specialize=["count"])
def finish_chunks(
    projected: tl.tensor,
    stride: int,
    count: int,
    window: tl.tensor,
    norm: tl.tensor,
    epsilon: float,
    reads: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Gates the reads in place. No block of this launch reads the window, so the first one may move it on."""
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    lane = tl.arange(0, HEAD)[None, :]
    token = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
    column = head * HEAD + lane
    read = tl.load(reads + token * WIDTH + column, token < count, 0)
    gate = tl.load(projected + token * stride + 4 * WIDTH + column, token < count, 0)
    tl.store(reads + token * WIDTH + column, _gated(read, gate, tl.load(norm + lane), epsilon), token < count)
    if chunk == 0:
        _slide_window(projected, stride, window, count, head, WIDTH)
