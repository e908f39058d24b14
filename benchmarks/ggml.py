"""llama.cpp's own quantizers, through the ggml library that the llama-cpp-python package builds."""

import ctypes
import importlib.util
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor


def find_library() -> Path | None:
    package = importlib.util.find_spec("llama_cpp")
    return next(Path(package.origin).parent.glob("lib/*ggml-base.*"), None) if package and package.origin else None


class Ggml:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.ggml_type_name.restype = ctypes.c_char_p
        self._library.ggml_quantize_chunk.restype = ctypes.c_size_t

    def round(self, weights: Tensor, kind: str, importance: Tensor | None) -> tuple[Tensor, int]:
        """What float32 `weights` become in a type such as q4_K, and its bytes. `importance` is by column."""
        number = next(n for n in range(32) if self._library.ggml_type_name(n) == kind.encode())
        weights, blocks = weights.contiguous(), torch.empty(weights.numel(), dtype=torch.uint8)
        out, (rows, columns) = torch.empty_like(weights), weights.shape
        span = c_int64(0), c_int64(rows), c_int64(columns)
        size = self._library.ggml_quantize_chunk(number, _at(weights), _at(blocks), *span, _at(importance))
        getattr(self._library, f"dequantize_row_{kind}")(_at(blocks), _at(out), c_int64(out.numel()))
        return out, size


def _at(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())
