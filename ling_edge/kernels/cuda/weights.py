"""Reads the stored tiles. CODE names a scheme, and a matrix is a pointer to its bytes."""

import triton
import triton.language as tl

from ling_edge.format.schemes import BY_CODE
from ling_edge.kernels.cuda.constants import FIRST_ZERO, LEAST_STEP, TILE, ZERO_STRIDE
from ling_edge.kernels.cuda.launching.overlap import prefetch


@triton.constexpr_function
def per_word(code: str) -> int:
    return 32 // BY_CODE[code].bits


@triton.constexpr_function
def _metadata_count(code: str) -> int:
    """Counts the fields of scale metadata that vary along a row."""
    return sum(bool(field.group) for field in BY_CODE[code].metadata)


@triton.constexpr_function
def _metadata_type(code: str, field: int) -> tl.dtype:
    return getattr(tl, str(BY_CODE[code].metadata[field].dtype).removeprefix("torch."))


@triton.constexpr_function
def _metadata_offset(code: str, field: int, columns: int) -> int:
    return BY_CODE[code].metadata_offset(field, columns)


@triton.constexpr_function
def _group_words(code: str) -> int:
    return BY_CODE[code].group // per_word(code)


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
    """Returns int32 codes [words, rows] and a tuple of their scale metadata. `words` starts at a multiple of four."""
    TILE_BYTES: tl.constexpr = _tile_bytes(CODE, COLUMNS)
    codes = tl.load(matrix.to(tl.pointer_type(tl.int32)) + (_row_starts(rows, TILE_BYTES // 4) + words[:, None] * TILE))
    metadata = ()
    for field in tl.static_range(_metadata_count(CODE)):
        metadata += (_load_metadata(matrix, rows, words // _group_words(CODE), CODE, COLUMNS, field),)
    return codes, metadata


@triton.jit
def _load_metadata(
    matrix: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIELD: tl.constexpr,
) -> tl.tensor:
    TYPE: tl.constexpr = _metadata_type(CODE, FIELD)
    first = (matrix + _metadata_offset(CODE, FIELD, COLUMNS)).to(tl.pointer_type(TYPE))
    TILE_ELEMENTS: tl.constexpr = _tile_bytes(CODE, COLUMNS) * 8 // TYPE.primitive_bitwidth
    return tl.load(first + (_row_starts(rows, TILE_ELEMENTS) + groups[:, None] * TILE))


@triton.jit
def row_factors(matrix: tl.tensor, rows: tl.tensor, CODE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns the rotated scheme's factor for each row [1, rows], and 1 for the other schemes."""
    return _load_metadata(matrix, rows, tl.zeros((1,), tl.int32), CODE, COLUMNS, 1) if CODE == "int4-rotated" else 1.0


@triton.jit
def byte_start(WORDS: tl.constexpr) -> tl.tensor:
    """Returns the bit where each word's byte starts, in the pair that the rotated scheme gives every four words."""
    return (tl.arange(0, WORDS)[:, None] & 2) * 4


@triton.jit
def grid(metadata: tl.tuple, CODE: tl.constexpr) -> tl.tuple:
    """Returns the scale and zero of each word, such that a weight is (code - zero) * scale * its row's factor."""
    if CODE == "bf16":
        scales = 1.0
        zeros = 0.0
    elif CODE == "int4-rotated":
        fields = metadata[0].to(tl.int32) >> byte_start(metadata[0].shape[0])
        # In the mantissa of 2^23, a field is a float with no conversion. All of this is exact.
        steps = (fields & 15) | 0x4B000000
        offsets = (fields & 0xF0) | 0x4B000000
        zeros = offsets.to(tl.float32, bitcast=True) * (ZERO_STRIDE / 16) + (FIRST_ZERO - ZERO_STRIDE * 2**19)
        scales = steps.to(tl.float32, bitcast=True) - (2.0**23 - LEAST_STEP)
    elif CODE == "int4-shifted":
        scales = metadata[0].to(tl.float32)
        zeros = metadata[1].to(tl.float32) / scales
    else:
        scales = metadata[0].to(tl.float32)
        zeros = 1.0 * zero_code(CODE)
    return scales, zeros


@triton.jit
def integer_field(codes: tl.tensor, place: tl.tensor, CODE: tl.constexpr) -> tl.tuple:
    """Returns each word's `place`-th code, masked out within the low 16 bits, and the bit where it starts."""
    bit = place % 4 * 8 + place // 4 * 4
    return (codes >> (bit & 16)) & ((2 * zero_code(CODE) - 1) << bit % 16), bit % 16


@triton.jit
def decode(codes: tl.tensor, place: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Returns each word's `place`-th column as an unscaled float32. Conversion instructions are too slow for this."""
    if CODE == "bf16":
        values = ((codes << (16 - 16 * place)) & -0x10000).to(tl.float32, bitcast=True)
    elif CODE == "fp8":
        # e4m3's fields drop into float32's, and the factor makes up the difference in exponent bias.
        values = ((codes << (24 - 8 * place) >> 4) & (0x87F00000 - 2**32)).to(tl.float32, bitcast=True) * 2.0**120
    else:
        # The code stays where it lies in the mantissa, under the exponent that gives its lowest bit the value 1.
        field, bit = integer_field(codes, place, CODE)
        exponent = (127 + 23 - bit) << 23
        raised = (field | exponent).to(tl.float32, bitcast=True)
        values = raised - (exponent.to(tl.float32, bitcast=True) + zero_code(CODE))
    return values
