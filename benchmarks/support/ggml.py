"""llama.cpp's own quantizers, through its ggml library."""

import ctypes
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor


class Ggml:
    """This calls the quantizers in a built ggml library."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.ggml_type_name.restype = ctypes.c_char_p
        self._library.ggml_quantize_chunk.restype = ctypes.c_size_t

    def blocks(self, weights: Tensor, kind: str, importance: Tensor | None = None) -> Tensor:
        """Returns the bytes of float32 `weights` in a type such as q4_K. `importance` is by column."""
        number = next(n for n in range(32) if self._library.ggml_type_name(n) == kind.encode())
        weights = weights.contiguous()
        blocks = torch.empty(2 * weights.numel(), dtype=torch.uint8)
        start, rows, columns = map(c_int64, (0, *weights.shape))
        size = self._library.ggml_quantize_chunk(
            number, _at(weights), _at(blocks), start, rows, columns, _at(importance)
        )
        return blocks[:size]

    def round(self, weights: Tensor, kind: str, importance: Tensor | None) -> tuple[Tensor, int]:
        """Returns what the weights become in that type, and how many bytes they take."""
        blocks = self.blocks(weights, kind, importance)
        out = torch.empty(weights.shape)
        getattr(self._library, f"dequantize_row_{kind}")(_at(blocks), _at(out), c_int64(out.numel()))
        return out, len(blocks)


def _at(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())
