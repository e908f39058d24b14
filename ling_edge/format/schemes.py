"""How a matrix is stored. CPU and GPU kernels both read this layout as it lies.

A matrix is a run of tiles of 16 rows. A tile holds its codes as 32-bit words [columns / per_word, 16], each word
being consecutive columns of one row, and then each field of its scale metadata, such as the scales
[columns / group, 16]. So one 64-byte vector holds the same columns of 16 rows, and a dot product needs no sum across
lanes.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16
ROW_STEP = 4 * TILE  # rows are padded with zeros to what the widest CPU kernel covers at once

# ROTATED gives each 16 weights a byte that holds s and o, low nibble first. After a Hadamard transform, a weight is
# its row's factor * (LEAST_STEP + s) * (code - (FIRST_ZERO + ZERO_STRIDE o) / ZERO_PARTS).
HADAMARD = 16
LEAST_STEP = 8
FIRST_ZERO = 37
ZERO_STRIDE = 3
ZERO_PARTS = 8


class ScaleMetadata(NamedTuple):
    """One field of the numbers that are stored beside the codes, such as the scales or the shifts."""

    dtype: torch.dtype
    group: int | None  # the columns that share one; None is the whole row

    def tile_bytes(self, columns: int) -> int:
        return TILE * columns // (self.group or columns) * self.dtype.itemsize


@dataclass(frozen=True)
class Scheme:
    """A way of storing weights: the width of a code, and the scale metadata that turns codes into values."""

    name: str  # in manifests
    code: str  # for short
    bits: int
    metadata: tuple[ScaleMetadata, ...] = ()  # the scales come first
    zero: int = 0  # integer codes are unsigned, and this one is their middle

    @property
    def group(self) -> int:
        """The columns that one scale covers, or 0 if there are no groups."""
        if not self.metadata:
            return 0
        return self.metadata[0].group or 0

    def code_bytes(self, columns: int) -> int:
        """The size of one tile's codes."""
        return TILE * columns * self.bits // 8

    def metadata_offset(self, field: int, columns: int) -> int:
        return self.code_bytes(columns) + sum(earlier.tile_bytes(columns) for earlier in self.metadata[:field])

    def tile_bytes(self, columns: int) -> int:
        return self.metadata_offset(len(self.metadata), columns)

    def packed_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (rows + -rows % ROW_STEP) // TILE, self.tile_bytes(columns)


INT4 = Scheme("int4-g32-bfloat16", "int4", 4, (ScaleMetadata(torch.bfloat16, 32),), zero=8)
INT8 = Scheme("int8-g128-bfloat16", "int8", 8, (ScaleMetadata(torch.bfloat16, 128),), zero=128)
FP8 = Scheme("fp8-g128-float32", "fp8", 8, (ScaleMetadata(torch.float32, 128),))  # e4m3
BF16 = Scheme("bf16", "bf16", 16)
# Its bytes lie in pairs, as the kernels load them.
ROTATED = Scheme(
    "int4-rotated-g16", "int4-rotated", 4, (ScaleMetadata(torch.int16, 32), ScaleMetadata(torch.float32, None)), zero=8
)
SHIFTED = Scheme("int4-shifted-g128-bfloat16", "int4-shifted", 4, (ScaleMetadata(torch.bfloat16, 128),) * 2, zero=8)
DENSE_SCHEMES = (INT4, INT8, FP8, BF16)
SCHEMES = (*DENSE_SCHEMES, ROTATED, SHIFTED)  # the last two are for routed experts alone
BY_CODE = {scheme.code: scheme for scheme in SCHEMES}


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix, packed into tiles in some scheme."""

    tiles: Tensor  # uint8 [padded rows / 16, tile bytes]
    scheme: Scheme
    rows: int
    columns: int

    @classmethod
    def pack(cls, scheme: Scheme, codes: Tensor, *metadata: Tensor) -> "Matrix":
        """Packs uint8 codes [rows, columns] (bfloat16 for BF16), and each metadata field [rows, columns / group]."""
        rows, columns = codes.shape
        if scheme.bits == 4:
            # Byte b of a word holds columns b and b + 4, so each nibble plane is a run of four columns.
            runs = codes.contiguous().view(torch.int32)
            codes = runs[:, 0::2] | runs[:, 1::2] << 4
        parts = [codes.contiguous().view(torch.int32)]
        parts += [values.to(field.dtype) for values, field in zip(metadata, scheme.metadata, strict=True)]
        return cls(torch.cat([_to_tiles(part) for part in parts], dim=1), scheme, rows, columns)

    def codes(self) -> Tensor:
        words = self._part(0, self.scheme.code_bytes(self.columns), torch.int32)
        if self.scheme.bits == 4:
            words = torch.stack([words, words >> 4], dim=2).flatten(1) & 0x0F0F0F0F
        return words.view(torch.bfloat16 if self.scheme is BF16 else torch.uint8)

    def metadata(self) -> list[Tensor]:
        return [
            self._part(self.scheme.metadata_offset(number, self.columns), field.tile_bytes(self.columns), field.dtype)
            for number, field in enumerate(self.scheme.metadata)
        ]

    def dequantize(self) -> Tensor:
        return dequantize(self.scheme, self.codes(), *self.metadata())

    def _part(self, start: int, size: int, dtype: torch.dtype) -> Tensor:
        tiles = self.tiles[:, start : start + size].contiguous().view(dtype)
        return tiles.unflatten(1, (-1, TILE)).transpose(1, 2).flatten(0, 1).contiguous()[: self.rows]


def dequantize(scheme: Scheme, codes: Tensor, *metadata: Tensor) -> Tensor:
    """The float32 weights [rows, columns] that unpacked codes and scale metadata stand for."""
    if scheme is BF16:
        return codes.float()
    if scheme is ROTATED:
        fields = metadata[0].view(torch.uint8)[..., None]
        groups = codes.unflatten(1, (-1, HADAMARD))
        values = (LEAST_STEP + (fields & 15)) * (groups - rotated_zero(fields >> 4))
        return hadamard(values.flatten(1)) * metadata[1]
    values = codes.view(torch.float8_e4m3fn) if scheme is FP8 else codes
    groups = values.float().unflatten(1, (-1, scheme.group))
    scales = metadata[0][..., None]
    if scheme is SHIFTED:
        shifts = metadata[1][..., None]
        return (groups * scales - shifts).flatten(1)
    return ((groups - scheme.zero) * scales).flatten(1)


def rotated_zero(offsets: Tensor) -> Tensor:
    """The code, not a whole one, that stands for 0."""
    return (FIRST_ZERO + ZERO_STRIDE * offsets) / ZERO_PARTS


def hadamard(x: Tensor) -> Tensor:
    """Transforms each 16 consecutive columns.

    The transform keeps lengths and is its own inverse, so W x = hadamard(W) hadamard(x).
    """
    return (x.unflatten(-1, (-1, HADAMARD)) @ _hadamard_matrix(x.device)).flatten(-2)


@functools.cache
def _hadamard_matrix(device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(HADAMARD)] for row in range(HADAMARD)]
    return torch.tensor(signs, device=device) / HADAMARD**0.5


def _to_tiles(part: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % ROW_STEP))
    return padded.unflatten(0, (-1, TILE)).transpose(1, 2).flatten(1).contiguous().view(torch.uint8)
