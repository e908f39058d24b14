"""KDA as its plain recurrence. With a head's memory in cache this takes fewer operations than the chunked form."""

import numpy as np

from ling_edge.format.architecture import HEAD, TAPS
from ling_edge.kernels.cpu.codegen.compilation import Floats, Ints, kernel, scratch
from ling_edge.kernels.cpu.codegen.isa import ISA
from ling_edge.kernels.cpu.codegen.vector import exp, fma, inline, load, prefetch, sigmoid, splat, store, total
from ling_edge.kernels.cpu.operand import inverse_rms
from ling_edge.kernels.interface import UNIT_EPSILON

STRIP = 4 * ISA.lanes  # value columns updated at a time, so that they stay in the first-level cache
_BLOCK = 32  # tokens prepared at a time
_LANES = 32
_LINE = 16
_QUERY, _KEY, _VALUE, _DECAY, _DECAYED_KEY, _BETA = range(0, 6 * HEAD, HEAD)  # where they lie in a token's inputs
_INPUTS = _BETA + _LINE
_SLOT, _FIRST, _LENGTH, _ADVANCE = range(4)  # the fields of a `Run`


@inline
def _convolve(projected: Floats, window: Floats, taps: Floats, token: int, column: int) -> Floats:
    mixed = splat(0, _LANES)
    for tap in range(TAPS):
        source = token + tap - (TAPS - 1)
        past = load(projected, (source, column), _LANES) if source >= 0 else load(window, (token + tap, column), _LANES)
        mixed = fma(past, load(taps, (tap, column), _LANES), mixed)
    return mixed * sigmoid(mixed)


@inline
def _fetch_half_strip(coming: Floats, half: int, key: int) -> None:
    """Prefetches a key's part of a head's memory, in the order of the addresses. Each strip has two turns."""
    for lane in range(0, STRIP // 2, _LINE):
        prefetch(coming, (0, (half * HEAD + key) * (STRIP // 2) + lane))


@inline
def _recur(
    source: Floats, target: Floats, coming: Floats, strip: Floats, column: int, inputs: Floats, count: int, out: Floats
) -> None:
    """Brings a strip of the memory [128, 128] into `strip`, and applies the tokens to it there.

    Each sweep applies one token and already predicts the next one's value. The last sweep writes to `target`.
    """
    predicted = splat(0, STRIP)
    for key in range(HEAD):
        _fetch_half_strip(coming, 2 * column // STRIP, key)
        row = load(source, (key, column), STRIP)
        store(strip, (key, 0), row)
        predicted = fma(row, load(inputs, (0, _DECAYED_KEY + key), 1), predicted)
    for t in range(count):
        update = (load(inputs, (t, _VALUE + column), STRIP) - predicted) * inputs[t, _BETA]
        read = splat(0, STRIP)
        if t < count - 1:
            predicted = splat(0, STRIP)
            for key in range(HEAD):
                row = _updated(strip, inputs, update, t, key)
                store(strip, (key, 0), row)
                read = fma(row, load(inputs, (t, _QUERY + key), 1), read)
                predicted = fma(row, load(inputs, (t + 1, _DECAYED_KEY + key), 1), predicted)
        else:
            for key in range(HEAD):
                _fetch_half_strip(coming, 2 * column // STRIP + 1, key)
                row = _updated(strip, inputs, update, t, key)
                store(target, (key, column), row)
                read = fma(row, load(inputs, (t, _QUERY + key), 1), read)
        store(out, (t, column), read)


@inline
def _updated(strip: Floats, inputs: Floats, update: Floats, t: int, key: int) -> Floats:
    decayed = load(strip, (key, 0), STRIP) * load(inputs, (t, _DECAY + key), 1)
    return fma(update, load(inputs, (t, _KEY + key), 1), decayed)


@inline
def _fetch_inputs(projected: Floats, taps: Floats, decay_bias: Floats, window: Floats, start: int) -> None:
    """Prefetches what a head's first token reads. Its rows lie too far apart for the processor to foresee."""
    width = len(decay_bias)
    for lane in range(start, start + HEAD, _LINE):
        prefetch(decay_bias, lane)
        prefetch(projected, (0, 3 * width + lane))
        for column in range(lane, 3 * width, width):
            prefetch(projected, (0, column))
            for tap in range(TAPS):
                prefetch(taps, (tap, column))
            for row in range(TAPS - 1):
                prefetch(window, (row, column))


@kernel("f4[:, :], f4[:, :], f4[:], f4[:], f8, f4[:, :, :], f4[:, :, :, :], i4[:, :], i8, f4[:, :]")
def recur(
    task: int,
    following: int,
    all_projected: Floats,
    taps: Floats,
    decay_rate: Floats,
    decay_bias: Floats,
    decay_floor: float,
    windows: Floats,
    memories: Floats,
    runs: Ints,
    parts: int,
    all_out: Floats,
) -> None:
    """A task takes a run through one of a head's `parts` ranges of value columns. The output is not yet gated."""
    part_number, run = divmod(task, len(runs))
    tokens = runs[run, _LENGTH]
    if tokens == 0:
        return
    projected = all_projected[runs[run, _FIRST] :]
    out = all_out[runs[run, _FIRST] :]
    window = windows[runs[run, _SLOT]]
    width = out.shape[1]
    head, own_part = divmod(part_number, parts)
    columns = HEAD // parts
    start = head * HEAD
    inputs = scratch(np.float32, _BLOCK, _INPUTS)
    strip = scratch(np.float32, HEAD, STRIP)
    spare = scratch(np.float32, HEAD, HEAD)
    source = memories[runs[run, _SLOT], head]
    target = source if runs[run, _ADVANCE] else spare
    next_part, next_run = divmod(following if following >= 0 else task, len(runs))
    if runs[next_run, _LENGTH] == 0:  # the unused runs are skipped
        next_part += following > task
        next_run = 0
    next_head = min(next_part // parts, width // HEAD - 1)
    next_slot = runs[next_run, _SLOT]
    coming = memories[next_slot, next_head]
    _fetch_inputs(all_projected[runs[next_run, _FIRST] :], taps, decay_bias, windows[next_slot], next_head * HEAD)
    for first in range(0, tokens, _BLOCK):
        count = min(_BLOCK, tokens - first)
        for t in range(count):
            for lane in range(0, HEAD, _LINE):  # a head's rows lie too far apart for the processor to foresee
                for part in range(4):
                    prefetch(projected, (first + t + TAPS, part * width + start + lane))
            for lane in range(0, HEAD, _LANES):
                for part in range(3):
                    mixed = _convolve(projected, window, taps, first + t, part * width + start + lane)
                    store(inputs, (t, part * HEAD + lane), mixed)
                forget = load(projected, (first + t, 3 * width + start + lane), _LANES)
                forget = (forget + load(decay_bias, start + lane, _LANES)) * decay_rate[head]
                store(inputs, (t, _DECAY + lane), exp(sigmoid(forget) * decay_floor))
            query, key = load(inputs, (t, _QUERY), HEAD), load(inputs, (t, _KEY), HEAD)
            store(inputs, (t, _QUERY), query * (1 / np.sqrt((total(query * query) + UNIT_EPSILON) * HEAD)))
            unit = key * (1 / np.sqrt(total(key * key) + UNIT_EPSILON))
            store(inputs, (t, _KEY), unit)
            store(inputs, (t, _DECAYED_KEY), unit * load(inputs, (t, _DECAY), HEAD))
            store(inputs, (t, _BETA), sigmoid(load(projected, (first + t, 5 * width + head), 1)))
        for column in range(own_part * columns, (own_part + 1) * columns, STRIP):
            _recur(source, target, coming, strip, column, inputs, count, out[first:, start:])
        source = target


@kernel("f4[:, :], f4[:], f8, f4[:, :]")
def gate(token: int, projected: Floats, weight: Floats, epsilon: float, out: Floats) -> None:
    for start in range(0, out.shape[1], HEAD):
        factor = inverse_rms(out[token, start : start + HEAD], epsilon)
        for lane in range(0, HEAD, _LANES):
            opening = sigmoid(load(projected, (token, 4 * out.shape[1] + start + lane), _LANES))
            normed = load(out, (token, start + lane), _LANES) * factor * load(weight, lane, _LANES)
            store(out, (token, start + lane), normed * opening)


@kernel("f4[:, :], f4[:, :, :], i4[:, :]")
def slide(task: int, all_projected: Floats, windows: Floats, runs: Ints) -> None:
    """Moves the convolution's window past the tokens. It goes by head, so that a thread finds its own in its cache."""
    head, run = divmod(task, len(runs))
    if not runs[run, _ADVANCE]:
        return
    projected = all_projected[runs[run, _FIRST] : runs[run, _FIRST] + runs[run, _LENGTH]]
    window = windows[runs[run, _SLOT]]
    for row in range(TAPS - 1):
        source = len(projected) + row - (TAPS - 1)
        newer = projected[source] if source >= 0 else window[len(projected) + row]
        for column in range(head * HEAD, window.shape[1], window.shape[1] // 3):
            store(window, (row, column), load(newer, column, HEAD))
