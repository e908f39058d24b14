"""KDA as its plain recurrence. With a head's memory in cache this takes fewer operations than the chunked form."""

import numpy as np
from numba import prange

from ling_edge.format.architecture import HEAD, TAPS
from ling_edge.kernels.cpu.compilation import Floats, kernel
from ling_edge.kernels.cpu.isa import ISA
from ling_edge.kernels.cpu.vector import exp, fma, inline, load, sigmoid, splat, store, total
from ling_edge.kernels.interface import UNIT_EPSILON

_BLOCK = 32  # tokens prepared at a time
_STRIP = 4 * ISA.lanes  # value columns updated at a time, so that they stay in the first-level cache
_LANES = 32
_QUERY, _KEY, _VALUE, _DECAY, _DECAYED_KEY = range(5)


@inline
def _convolve(projected: Floats, window: Floats, taps: Floats, token: int, column: int) -> Floats:
    mixed = splat(0, _LANES)
    for tap in range(TAPS):
        source = token + tap - (TAPS - 1)
        past = load(projected, (source, column), _LANES) if source >= 0 else load(window, (token + tap, column), _LANES)
        mixed = fma(past, load(taps, (tap, column), _LANES), mixed)
    return mixed * sigmoid(mixed)


@inline
def _recur(memory: Floats, inputs: Floats, betas: Floats, count: int, out: Floats) -> None:
    """Each sweep of the memory [128, 128] applies one token and already predicts the next one's value."""
    for column in range(0, HEAD, _STRIP):
        predicted = splat(0, _STRIP)
        for key in range(HEAD):
            predicted = fma(load(memory, (key, column), _STRIP), inputs[0, _DECAYED_KEY, key], predicted)
        for t in range(count):
            update = (load(inputs, (t, _VALUE, column), _STRIP) - predicted) * betas[t]
            read, predicted, following = splat(0, _STRIP), splat(0, _STRIP), min(t + 1, count - 1)
            for key in range(HEAD):
                row = load(memory, (key, column), _STRIP) * inputs[t, _DECAY, key]
                row = fma(update, inputs[t, _KEY, key], row)
                store(memory, (key, column), row)
                read = fma(row, inputs[t, _QUERY, key], read)
                predicted = fma(row, inputs[following, _DECAYED_KEY, key], predicted)
            store(out, (t, column), read)


@kernel("f4[:, :], f4[:, ::1], f4[::1], f4[::1], f8, f4[::1], f8, f4[:, ::1], f4[:, :, ::1], f4[:, ::1]")
def kda(
    projected: Floats,
    taps: Floats,
    decay_rate: Floats,
    decay_bias: Floats,
    decay_floor: float,
    norm_weight: Floats,
    epsilon: float,
    window: Floats,
    memory: Floats,
    out: Floats,
) -> None:
    tokens, width = out.shape
    for head in prange(len(memory)):
        start = np.int64(head) * HEAD
        inputs, betas = np.empty((_BLOCK, 5, HEAD), np.float32), np.empty(_BLOCK, np.float32)
        reads = np.empty((_BLOCK, HEAD), np.float32)
        for first in range(0, tokens, _BLOCK):
            count = min(_BLOCK, tokens - first)
            for t in range(count):
                for part in range(3):
                    for lane in range(0, HEAD, _LANES):
                        mixed = _convolve(projected, window, taps, first + t, part * width + start + lane)
                        store(inputs, (t, part, lane), mixed)
                for lane in range(0, HEAD, _LANES):
                    forget = load(projected, (first + t, 3 * width + start + lane), _LANES)
                    forget = (forget + load(decay_bias, start + lane, _LANES)) * decay_rate[head]
                    store(inputs, (t, _DECAY, lane), exp(sigmoid(forget) * decay_floor))
                query, key = load(inputs, (t, _QUERY, 0), HEAD), load(inputs, (t, _KEY, 0), HEAD)
                store(inputs, (t, _QUERY, 0), query * (1 / np.sqrt((total(query * query) + UNIT_EPSILON) * HEAD)))
                key = key * (1 / np.sqrt(total(key * key) + UNIT_EPSILON))
                store(inputs, (t, _KEY, 0), key)
                store(inputs, (t, _DECAYED_KEY, 0), key * load(inputs, (t, _DECAY, 0), HEAD))
                betas[t] = 1 / (1 + np.exp(-projected[first + t, 5 * width + np.int64(head)]))
            _recur(memory[head], inputs, betas, count, reads)
            for t in range(count):
                read = load(reads, (t, 0), HEAD)
                factor = 1 / np.sqrt(total(read * read) / HEAD + epsilon)
                for lane in range(0, HEAD, _LANES):
                    gate = sigmoid(load(projected, (first + t, 4 * width + start + lane), _LANES))
                    normed = load(reads, (t, lane), _LANES) * factor * load(norm_weight, lane, _LANES)
                    store(out, (first + t, start + lane), normed * gate)
        for column in range(start, 3 * width, width):
            for row in range(TAPS - 1):
                source = tokens + row - (TAPS - 1)
                if source >= 0:
                    store(window, (row, column), load(projected, (source, column), HEAD))
                else:
                    store(window, (row, column), load(window, (tokens + row, column), HEAD))
