"""The matrix product, and the two ways in which activations become its operand."""

import numpy as np
from numba import prange

from ling_edge.format.schemes import INT4, INT8, ROTATED, TILE, Scheme
from ling_edge.kernels.cpu.compilation import Bytes, Floats, Ints, kernel
from ling_edge.kernels.cpu.tile import (
    INT4_START_WORD,
    INT8_START_WORD,
    RUN,
    RUN_WORDS,
    SCALE_WORD,
    SUMS_WORD,
    TILE_ROWS,
    multiply_tile,
)
from ling_edge.kernels.cpu.vector import (
    address,
    fma,
    hadamard,
    inline,
    largest,
    load,
    magnitude,
    maximum,
    minimum,
    rounded,
    sigmoid,
    splat,
    store,
    store_int8,
    take_ticket,
    total,
)

_INT4_ZERO, _INT8_ZERO = INT4.zero, INT8.zero
FLOATS, INTEGERS, ROTATED_INTEGERS = range(3)  # the forms of an operand
_FIRST_HALF = (np.arange(RUN) < RUN // 2).astype(np.float32)


def operand_form(scheme: Scheme) -> int:
    return ROTATED_INTEGERS if scheme is ROTATED else INTEGERS if scheme.zero else FLOATS


def operand_width(columns: int, form: int) -> int:
    return columns if form == FLOATS else columns // RUN * RUN_WORDS


@inline
def _put_run(operand: Floats, token: int, run: int, values: Floats, form: int) -> None:
    if form == FLOATS:
        store(operand, (token, run * RUN), values)
        return
    if form == ROTATED_INTEGERS:
        values = hadamard(values)
    scale = max(largest(magnitude(values)) / np.float32(127), np.float32(1e-30))
    codes = rounded(values * (np.float32(1) / scale))
    start, code_sum = run * RUN_WORDS, total(codes)
    store_int8(operand, (token, start), codes)
    operand[token, start + SCALE_WORD] = scale + 0 * code_sum  # keeps a NaN, which the codes cannot
    if form == ROTATED_INTEGERS:
        first = total(codes * load(_FIRST_HALF, 0, RUN))
        both = np.int32(first) & 0xFFFF | np.int32(code_sum - first) << 16
        operand[token, start + SUMS_WORD] = np.int32(both).view(np.float32)
    else:
        operand[token, start + INT4_START_WORD] = np.int32(-_INT4_ZERO * code_sum).view(np.float32)
        operand[token, start + INT8_START_WORD] = np.int32(-_INT8_ZERO * code_sum).view(np.float32)


@inline
def inverse_rms(x: Floats, token: int, columns: int, epsilon: float) -> np.float32:
    squares = splat(0, RUN)
    for column in range(0, columns, RUN):
        values = load(x, (token, column), RUN)
        squares = fma(values, values, squares)
    return np.float32(1 / np.sqrt(total(squares) / columns + epsilon))


@kernel("f4[:, :], f4[::1], f8, i8, f4[:, ::1]")
def normalize(x: Floats, weight: Floats, epsilon: float, form: int, operand: Floats) -> None:
    """An empty `weight` means no norm."""
    for token in prange(len(x)):
        factor = inverse_rms(x, token, len(weight), epsilon) if len(weight) else np.float32(1)
        for run in range(x.shape[1] // RUN):
            values = load(x, (token, run * RUN), RUN)
            if len(weight):
                values = values * factor * load(weight, run * RUN, RUN)
            _put_run(operand, token, run, values, form)


@kernel("f4[:, ::1], f8, i8, f4[:, ::1]")
def activate(gate_up: Floats, limit: float, form: int, operand: Floats) -> None:
    width = gate_up.shape[1] // 2
    for token in prange(len(gate_up)):
        for run in range(width // RUN):
            gate, up = load(gate_up, (token, run * RUN), RUN), load(gate_up, (token, width + run * RUN), RUN)
            values = minimum(gate * sigmoid(gate), limit) * minimum(maximum(up, -limit), limit)
            _put_run(operand, token, run, values, form)


@inline
def _tiles(matrices: Bytes, jobs: Ints, task: int, blocks: int) -> int:
    return address(matrices, (jobs[task // blocks, 0], task % blocks * TILE_ROWS // TILE, 0))


@inline
def _work(matrices: Bytes, scheme: int, columns: int, jobs: Ints, addresses: Ints, counter: Ints) -> None:
    blocks = matrices.shape[1] * TILE // TILE_ROWS
    task, tasks = take_ticket(counter), len(jobs) * blocks
    while task < tasks:
        following = take_ticket(counter)  # known early, so that its weights can be fetched during this one
        tiles, ahead = _tiles(matrices, jobs, task, blocks), _tiles(matrices, jobs, min(following, tasks - 1), blocks)
        first, end, row = jobs[task // blocks, 1], jobs[task // blocks, 2], task % blocks * TILE_ROWS
        while first < end:
            inputs, outputs = address(addresses, (0, first)), address(addresses, (1, first))
            first += multiply_tile(scheme, tiles, ahead - tiles, columns, inputs, outputs, end - first, row)
        task = following


@kernel("u1[:, :, :], i8, i8, i4[::1], f4[:, :], f4[:, :], i8")
def multiply(
    matrices: Bytes, scheme: int, columns: int, choice: Ints, operand: Floats, out: Floats, threads: int
) -> None:
    """out[i] = matrices[choice[i]] times operand[i // share], where `share` outputs use each row of the operand.

    `matrices` is [count, tiles, tile bytes]; with only one, `choice` may be empty. Outputs are grouped by matrix,
    so each matrix is read from memory once.
    """
    places = np.zeros(len(matrices), np.int64)
    for output in range(len(out)):
        places[choice[output] if len(choice) else 0] += 1
    jobs, job_count, end = np.empty((len(matrices), 3), np.int64), 0, 0  # a matrix, and its range of `addresses`
    for matrix in range(len(matrices)):
        if places[matrix]:
            first, end = end, end + places[matrix]
            jobs[job_count, 0], jobs[job_count, 1], jobs[job_count, 2], places[matrix] = matrix, first, end, first
            job_count += 1
    addresses, share = np.empty((2, len(out)), np.int64), len(out) // len(operand)
    for output in range(len(out)):
        matrix = choice[output] if len(choice) else 0
        addresses[0, places[matrix]] = address(operand, (output // share, 0))
        addresses[1, places[matrix]] = address(out, (output, 0))
        places[matrix] += 1
    counter = np.zeros(1, np.int64)
    for _thread in prange(threads):
        _work(matrices, scheme, columns, jobs[:job_count], addresses, counter)
