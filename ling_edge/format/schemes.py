"""How a matrix is stored. CPU and GPU kernels both read this layout as it lies.

A matrix is a run of tiles of 16 rows. A tile holds its codes as 32-bit words [columns / per_word, 16], each word
being consecutive columns of one row, and then its scales [columns / group, 16]. So one 64-byte vector holds the same
columns of 16 rows, and a dot product needs no sum across lanes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 16
ROW_STEP = 4 * TILE  # rows are padded with zeros to what the widest CPU kernel covers at once


@dataclass(frozen=True)
class Scheme:
    """weight = value(code) * the scale of its group of columns."""

    code: str
    bits: int
    group: int = 0
    scale_dtype: torch.dtype | None = None
    zero: int = 0  # integer codes are unsigned, and this one stands for 0

    @property
    def name(self) -> str:
        scale = str(self.scale_dtype).removeprefix("torch.")
        return f"{self.code}-g{self.group}-{scale}" if self.group else self.code

    def code_bytes(self, columns: int) -> int:
        """Of one tile."""
        return TILE * columns * self.bits // 8

    def tile_bytes(self, columns: int) -> int:
        scales = TILE * (columns // self.group) * self.scale_dtype.itemsize if self.scale_dtype else 0
        return self.code_bytes(columns) + scales

    def packed_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (rows + -rows % ROW_STEP) // TILE, self.tile_bytes(columns)


INT4 = Scheme("int4", bits=4, group=32, scale_dtype=torch.bfloat16, zero=8)
INT8 = Scheme("int8", bits=8, group=128, scale_dtype=torch.bfloat16, zero=128)
FP8 = Scheme("fp8", bits=8, group=128, scale_dtype=torch.float32)  # e4m3
BF16 = Scheme("bf16", bits=16)
SCHEMES = (INT4, INT8, FP8, BF16)
BY_CODE = {scheme.code: scheme for scheme in SCHEMES}


@dataclass(frozen=True, eq=False)
class Matrix:
    tiles: Tensor  # uint8 [padded rows / 16, tile bytes]
    scheme: Scheme
    rows: int
    columns: int

    @classmethod
    def pack(cls, scheme: Scheme, codes: Tensor, scales: Tensor | None = None) -> "Matrix":
        """From codes [rows, columns], uint8 (bfloat16 for BF16), and scales [rows, columns / group]."""
        rows, columns = codes.shape
        if scheme is INT4:
            # Byte b of a word holds columns b and b + 4, so each nibble plane is a run of four columns.
            runs = codes.view(rows, -1, 2, 4)
            codes = (runs[:, :, 0] | runs[:, :, 1] << 4).flatten(1)
        parts = [codes.contiguous().view(torch.int32)]
        if scales is not None:
            parts.append(scales.to(scheme.scale_dtype))
        return cls(torch.cat([_to_tiles(part) for part in parts], dim=1), scheme, rows, columns)

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        """The codes and scales that `pack` took."""
        scheme, split = self.scheme, self.scheme.code_bytes(self.columns)
        words = _from_tiles(self.tiles[:, :split], torch.int32)[: self.rows]
        if scheme.scale_dtype is None:
            return words.view(torch.bfloat16), None
        codes = words.view(torch.uint8)
        if scheme is INT4:
            runs = codes.view(self.rows, -1, 1, 4)
            codes = torch.cat([runs & 15, runs >> 4], dim=2).flatten(1)
        return codes, _from_tiles(self.tiles[:, split:], scheme.scale_dtype)[: self.rows]

    def dequantize(self) -> Tensor:
        return dequantize(self.scheme, *self.unpack())


def dequantize(scheme: Scheme, codes: Tensor, scales: Tensor | None) -> Tensor:
    """The float32 weights [rows, columns] that unpacked codes and scales stand for."""
    if scales is None:
        return codes.float()
    values = codes.view(torch.float8_e4m3fn).float() if scheme is FP8 else codes.float() - scheme.zero
    return (values.unflatten(1, (-1, scheme.group)) * scales.float()[..., None]).flatten(1)


def _to_tiles(part: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % ROW_STEP))
    return padded.unflatten(0, (-1, TILE)).transpose(1, 2).flatten(1).contiguous().view(torch.uint8)


def _from_tiles(tiles: Tensor, dtype: torch.dtype) -> Tensor:
    return tiles.contiguous().view(dtype).unflatten(1, (-1, TILE)).transpose(1, 2).flatten(0, 1).contiguous()
