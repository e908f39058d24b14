"""Reads the stored tiles. CODE names a scheme, and a matrix is a pointer to its bytes."""

import triton
import triton.language as tl

from ling_edge.format.schemes import BY_CODE
from ling_edge.kernels.cuda.constants import TILE
from ling_edge.kernels.cuda.overlap import prefetch


@triton.constexpr_function
def per_word(code: str) -> int:
    return 32 // BY_CODE[code].bits


@triton.constexpr_function
def _group(code: str) -> int:
    return BY_CODE[code].group


@triton.constexpr_function
def zero_code(code: str) -> int:
    return BY_CODE[code].zero


@triton.constexpr_function
def _tile_bytes(code: str, columns: int) -> int:
    return BY_CODE[code].tile_bytes(columns)


@triton.jit
def prefetch_rows(
    matrix: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A block with half a tile's rows fetches half its bytes, and its neighbour the rest."""
    HALF_TILE: tl.constexpr = _tile_bytes(CODE, COLUMNS) // 2
    prefetch(matrix + first // (TILE // 2) * HALF_TILE, ROWS // (TILE // 2) * HALF_TILE, OVERLAP)


@triton.jit
def _row_starts(rows: tl.tensor, TILE_ELEMENTS: tl.constexpr) -> tl.tensor:
    """Rows come in aligned runs of eight or more, and saying so lets the compiler load 16 bytes at a time."""
    RUN: tl.constexpr = TILE // 2
    return tl.max_contiguous(tl.multiple_of(rows // TILE * TILE_ELEMENTS + rows % TILE, RUN), RUN)[None, :]


@triton.jit
def load_words(
    matrix: tl.tensor, rows: tl.tensor, words: tl.tensor, CODE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The codes [words, rows] as int32, and the scale of each word."""
    TILE_BYTES: tl.constexpr = _tile_bytes(CODE, COLUMNS)
    codes = tl.load(matrix.to(tl.pointer_type(tl.int32)) + (_row_starts(rows, TILE_BYTES // 4) + words[:, None] * TILE))
    if CODE == "bf16":
        scales = tl.full(codes.shape, 1, tl.float32)
    else:
        SCALE: tl.constexpr = tl.float32 if CODE == "fp8" else tl.bfloat16
        first = (matrix + COLUMNS // per_word(CODE) * TILE * 4).to(tl.pointer_type(SCALE))
        groups = words[:, None] // (_group(CODE) // per_word(CODE))
        scales = tl.load(first + (_row_starts(rows, TILE_BYTES * 8 // SCALE.primitive_bitwidth) + groups * TILE))
    return codes, scales


@triton.jit
def integer_field(codes: tl.tensor, place: tl.tensor, CODE: tl.constexpr) -> tl.tuple:
    """Each word's `place`-th code, masked out within the low 16 bits, and the bit where it starts."""
    bit = place % 4 * 8 + place // 4 * 4
    return (codes >> (bit & 16)) & ((2 * zero_code(CODE) - 1) << bit % 16), bit % 16


@triton.jit
def decode(codes: tl.tensor, place: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The unscaled float32 value of each word's `place`-th column. Conversion instructions are too slow for this."""
    if CODE == "bf16":
        values = ((codes << (16 - 16 * place)) & -0x10000).to(tl.float32, bitcast=True)
    elif CODE == "fp8":
        # e4m3's fields drop into float32's, and the factor makes up the difference in exponent bias.
        values = ((codes << (24 - 8 * place) >> 4) & (0x87F00000 - 2**32)).to(tl.float32, bitcast=True) * 2.0**120
    else:
        # The code stays where it lies in the mantissa, under the exponent that gives its lowest bit the value 1.
        field, bit = integer_field(codes, place, CODE)
        exponent = (127 + 23 - bit) << 23
        values = (field | exponent).to(tl.float32, bitcast=True) - (
            exponent.to(tl.float32, bitcast=True) + zero_code(CODE)
        )
    return values
