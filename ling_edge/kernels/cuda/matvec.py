"""Products for decode, in float32. They are bound by memory, so each token has its own blocks, side by side in the
grid, where they share the weights through the L2 cache."""

import triton
import triton.language as tl

from ling_edge.format.schemes import BY_CODE
from ling_edge.kernels.cuda.activations import hadamard, swiglu
from ling_edge.kernels.cuda.constants import FIRST_ZERO, LEAST_STEP, ZERO_STRIDE
from ling_edge.kernels.cuda.launching.overlap import await_inputs
from ling_edge.kernels.cuda.weights import (
    byte_start,
    decode,
    grid,
    integer_field,
    load_words,
    per_word,
    prefetch_rows,
    row_factors,
    zero_code,
)

# Read as a float, a bare bit field is the subnormal code 2^(bit - 149), which GPUs multiply at full speed. Its partner
# is lifted by these powers of two, as far as is safe, and the rest is made up once for each row.
_LIFT = tl.constexpr(80)
_STEP_LIFT = tl.constexpr(127)
_LOWERED = tl.constexpr(2.0 ** (_LIFT.value - 149))


@triton.constexpr_function
def _step(words: int, most: int) -> int:
    """Returns the largest power of two, up to `most`, that divides a row's words."""
    return min(words & -words, most)


@triton.jit
def _columns(x: tl.tensor, words: tl.tensor, CODE: tl.constexpr) -> tl.tuple:
    """Returns x at each place of the words. Two floats load as one integer, since these loads crowd the L1 cache."""
    PAIRS: tl.constexpr = per_word(CODE) // 2
    columns = ()
    for place in tl.static_range(PAIRS):
        pair = tl.load(x.to(tl.pointer_type(tl.int64)) + words * PAIRS + place)
        columns += (
            pair.to(tl.int32).to(tl.float32, bitcast=True),
            (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
        )
    return columns


@triton.jit
def _fetch(
    matrix: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    words: tl.tensor,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Starts every load of one step: codes, and a tuple each of scale metadata, inputs and norm weights."""
    codes, metadata = load_words(matrix, rows, words, CODE, COLUMNS)
    inputs = _columns(x, words, CODE)
    weights = ()
    if norm is not None:
        weights = _columns(norm, words, CODE)
    return codes, metadata, inputs, weights


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _shortfall(code: str) -> float:
    """Returns the factor that the sums of `_accumulate` still lack."""
    exponent = 0
    if BY_CODE[code].zero:  # integer codes
        exponent += 149 - _LIFT.value
    if code == "int4-rotated":
        exponent += 149 - _STEP_LIFT.value
    return 2.0**exponent


@triton.jit
def _accumulate(fetched: tl.tuple, one: tl.tensor, sums: tl.tensor, squares: tl.tensor, CODE: tl.constexpr) -> tl.tuple:
    """Adds one step's products to `sums`, and under a norm the squares of its inputs to `squares`."""
    codes, metadata, inputs, weights = fetched
    values = ()
    total = tl.zeros_like(squares)
    for place in tl.static_range(per_word(CODE)):
        if len(weights) > 0:
            squares += inputs[place] * inputs[place]
            values += (inputs[place] * weights[place],)
        else:
            values += (inputs[place],)
        total += values[place]
    total = (total * one)[:, None]
    if CODE == "int4-rotated":
        # The group's offset is one more code, whose activation is the total.
        fields = metadata[0].to(tl.uint16, bitcast=True).to(tl.int32)
        byte = byte_start(codes.shape[0])
        offsets = fields & (0xF0 << byte)
        steps = fields & (15 << byte)
        lifted = total * (-ZERO_STRIDE * _power_of_two(-byte - 4 + _LIFT))
        start = total * (-FIRST_ZERO * _LOWERED)
        products = tl.fma(offsets.to(tl.float32, bitcast=True), lifted, start)
        least = LEAST_STEP * 2.0 ** (_STEP_LIFT - 149)
        scales = tl.fma(steps.to(tl.float32, bitcast=True), _power_of_two(-byte + _STEP_LIFT), least)
    else:
        scales, zeros = grid(metadata, CODE)
        products = tl.broadcast_to(total * (zeros * -_LOWERED), sums.shape) if zero_code(CODE) else tl.zeros_like(sums)
    for place in tl.static_range(per_word(CODE)):
        if zero_code(CODE):
            field, bit = integer_field(codes, tl.full((), place, tl.int32), CODE)
            lifted = (values[place] * (one * _power_of_two(-bit + _LIFT)))[:, None]
            products = tl.fma(field.to(tl.float32, bitcast=True), lifted, products)
        else:
            weight = decode(codes, tl.full((), place, tl.int32), CODE)
            products = tl.fma(weight, (values[place] * one)[:, None], products)
    return tl.fma(products, scales, sums), squares


@triton.jit
def _partial_sums(
    matrices: tl.tuple,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tl.tuple:
    """Returns products [step, rows] and squares of x [step], both still to be summed over their first axis.

    The matrices stand side by side, each taking the next COLUMNS of x.
    """
    STEP: tl.constexpr = _step(COLUMNS // per_word(CODE), WORDS)
    STEPS: tl.constexpr = COLUMNS // per_word(CODE) // STEP
    sums = tl.zeros((STEP, rows.shape[0]), tl.float32)
    squares = tl.zeros((STEP,), tl.float32)
    factors = ()
    unscaled = tl.zeros_like(sums)
    for number in tl.static_range(len(matrices)):
        factors += (row_factors(matrices[number], rows, CODE, COLUMNS) * _shortfall(CODE),)
    for first in tl.static_range(0, STEPS * len(matrices), BATCH):
        batch = ()
        for step in tl.static_range(first, min(first + BATCH, STEPS * len(matrices))):
            words = step % STEPS * STEP + tl.arange(0, STEP)
            batch += (_fetch(matrices[step // STEPS], rows, x + step // STEPS * COLUMNS, norm, words, CODE, COLUMNS),)
        one = 1.0
        if BATCH > 1:
            # The assembler would move each load down to its use, where they wait for memory in turn. No load crosses
            # a barrier, and every product depends on one after it, so the whole batch is in flight at once.
            tl.debug_barrier()
            one = tl.load(x) * 0 + 1
        for step in tl.static_range(len(batch)):
            unscaled, squares = _accumulate(batch[step], one, unscaled, squares, CODE)
            # Only the rotated scheme's factors differ from one matrix to the next.
            if (first + step + 1) % (STEPS if CODE == "int4-rotated" else STEPS * len(matrices)) == 0:
                sums = tl.fma(unscaled, factors[(first + step) // STEPS], sums)
                unscaled = tl.zeros_like(sums)
    return sums, squares


@triton.jit
def _product(
    matrix: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tl.tensor:
    sums, squares = _partial_sums((matrix,), rows, x, norm, CODE, COLUMNS, WORDS, BATCH)
    out = tl.sum(sums, 0)
    if norm is not None:
        out *= tl.rsqrt(tl.sum(squares) / COLUMNS + epsilon)
    return out


@triton.jit
def linear(
    x: tl.tensor,
    x_stride: int,
    norm: tl.tensor,
    epsilon: float,
    matrix: tl.tensor,
    extra: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    CODE: tl.constexpr,
    EXTRA_CODE: tl.constexpr,
    MATRIX_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Every HEAD_ROWS rows, the input moves on by HEAD_STRIDE: that gives each head its own matrix."""
    token = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the extra rows are the slowest, so they start first
    rows = first + tl.arange(0, ROWS)
    x += token * x_stride + first // HEAD_ROWS * HEAD_STRIDE
    if extra is None or first < MATRIX_ROWS:
        prefetch_rows(matrix, first, ROWS, CODE, COLUMNS, OVERLAP)
        await_inputs(OVERLAP)
        result = _product(matrix, rows, x, norm, epsilon, CODE, COLUMNS, WORDS, BATCH)
    else:
        prefetch_rows(extra, first - MATRIX_ROWS, ROWS, EXTRA_CODE, COLUMNS, OVERLAP)
        await_inputs(OVERLAP)
        result = _product(extra, rows - MATRIX_ROWS, x, norm, epsilon, EXTRA_CODE, COLUMNS, WORDS, BATCH)
    if residual is not None:
        result += tl.load(residual + token * out_stride + rows)
    tl.store(out + token * out_stride + rows, result)


@triton.jit
def _activated(
    matrix: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    limit: tl.tensor,
    CODE: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tl.tensor:
    """Returns the SwiGLU of ROWS gate rows and the up rows that lie WIDTH below them."""
    both = tl.arange(0, 2 * ROWS)
    rows = first + both % ROWS + both // ROWS * WIDTH
    projected = _product(matrix, rows, x, norm, epsilon, CODE, HIDDEN, WORDS, BATCH)
    gate, up = tl.split(tl.trans(tl.reshape(projected, (2, ROWS))))
    return swiglu(gate, up, limit)


@triton.jit
def _record(pool: tl.tensor, slots: tl.tensor, expert: tl.tensor, RECORD_BYTES: tl.constexpr) -> tl.tensor:
    return pool + tl.load(slots + tl.load(expert)).to(tl.int64) * RECORD_BYTES


@triton.jit
def gate_up(
    x: tl.tensor,
    norm: tl.tensor,
    epsilon: float,
    mlp: tl.tensor,
    mlp_limit: float,
    activations: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    limit: float,
    HIDDEN: tl.constexpr,
    MLP_CODE: tl.constexpr,
    MLP_WIDTH: tl.constexpr,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUTES: tl.constexpr,
    RECORD_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes activations [T, MLP_WIDTH + ROUTES WIDTH]: the MLP's, then each routed expert's times its weight."""
    token = tl.program_id(0)
    first = tl.program_id(1) * ROWS
    x += token * HIDDEN
    if pool is None or first < MLP_WIDTH:
        for half in tl.static_range(2):
            prefetch_rows(mlp, first + half * MLP_WIDTH, ROWS, MLP_CODE, HIDDEN, OVERLAP)
        await_inputs(OVERLAP)
        result = _activated(mlp, first, x, norm, epsilon, mlp_limit, MLP_CODE, HIDDEN, MLP_WIDTH, ROWS, WORDS, BATCH)
    else:
        route = token * ROUTES + (first - MLP_WIDTH) // WIDTH
        row = (first - MLP_WIDTH) // ROWS % (WIDTH // ROWS) * ROWS
        await_inputs(OVERLAP)
        record = _record(pool, slots, experts + route, RECORD_BYTES)
        for half in tl.static_range(2):
            prefetch_rows(record, row + half * WIDTH, ROWS, CODE, HIDDEN, OVERLAP)
        routed = inputs + token * HIDDEN
        result = _activated(record, row, routed, None, epsilon, limit, CODE, HIDDEN, WIDTH, ROWS, WORDS, BATCH)
        if CODE == "int4-rotated":
            result = hadamard(result)
        result *= tl.load(weights + route)
    tl.store(activations + token * (MLP_WIDTH + ROUTES * WIDTH) + first + tl.arange(0, ROWS), result)


@triton.jit
def down(
    x: tl.tensor,
    activations: tl.tensor,
    mlp: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    HIDDEN: tl.constexpr,
    MLP_CODE: tl.constexpr,
    MLP_WIDTH: tl.constexpr,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUTES: tl.constexpr,
    RECORD_BYTES: tl.constexpr,
    DOWN_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    BATCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One block takes its rows of every expert, so they are summed in route order without atomics."""
    token = tl.program_id(0)
    first = tl.program_id(1) * ROWS
    rows = first + tl.arange(0, ROWS)
    activations += token * (MLP_WIDTH + ROUTES * WIDTH)
    prefetch_rows(mlp, first, ROWS, MLP_CODE, MLP_WIDTH, OVERLAP)
    records = ()
    for route in tl.static_range(ROUTES):
        records += (_record(pool, slots, experts + token * ROUTES + route, RECORD_BYTES) + DOWN_OFFSET,)
    for route in tl.static_range(ROUTES):
        prefetch_rows(records[route], first, ROWS, CODE, WIDTH, OVERLAP)
    await_inputs(OVERLAP)  # the routes are older than the previous kernel
    result = tl.load(x + token * HIDDEN + rows)
    shared, _ = _partial_sums((mlp,), rows, activations, None, MLP_CODE, MLP_WIDTH, WORDS, BATCH)
    if pool is not None:
        routed, _ = _partial_sums(records, rows, activations + MLP_WIDTH, None, CODE, WIDTH, WORDS, BATCH)
        result += tl.sum(routed, 0)
    tl.store(out + token * HIDDEN + rows, result + tl.sum(shared, 0))
