"""Streams one safetensors file. The library's own writer wants every tensor in memory, and does not align them."""

import hashlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge.format.experts import PAGE
from ling_edge.format.tensors import Shape

_DTYPE_NAMES = {
    torch.uint8: "U8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
}


class LazyTensor(NamedTuple):
    """A lazy tensor is one whose bytes are produced only as the writer reaches them."""

    name: str
    dtype: torch.dtype
    shape: Shape
    pieces: Iterable[Tensor]  # consecutive runs of its bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_safetensors(path: Path, tensors: list[LazyTensor], metadata: dict[str, str] | None = None) -> str:
    """Writes the file through to the disk, and returns its checksum."""
    # The format allows no gaps, so those whose sizes are the roundest go first and keep their successors aligned.
    tensors = sorted(tensors, key=lambda tensor: -math.gcd(tensor.size, PAGE))
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for tensor in tensors:
        span = [offset, offset + tensor.size]
        entries[tensor.name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.size
    header = json.dumps(entries).encode()
    header += b" " * (-(8 + len(header)) % PAGE)
    with path.open("wb") as file:
        digest = hashlib.sha256()

        def write(data: bytes | memoryview) -> int:
            digest.update(data)
            return file.write(data)

        write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            written = 0
            for piece in tensor.pieces:
                written += write(piece.contiguous().view(torch.uint8).numpy().data)
            assert written == tensor.size, tensor.name
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
