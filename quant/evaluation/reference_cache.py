"""Keeps the reference's results on disk. It only ever saves time: whatever goes wrong here, they are computed."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ling_edge.atomic import replacing
from ling_edge.cache_folder import cache_path

LIMIT_BYTES = 4_000_000_000  # the default text takes about 0.2 GB with tiny and 0.4 GB with flash
_FAILURES = (OSError, RuntimeError, SafetensorError)


def cached(
    key: object, compute: Callable[[], Mapping[str, Tensor]], limit_bytes: int = LIMIT_BYTES
) -> dict[str, Tensor]:
    """Returns the stored tensors, or computes and stores them. The repr of `key` must hold all that they depend on."""
    path = _path(key)
    with suppress(*_FAILURES):
        with safe_open(path, "pt", backend="pread") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
        if metadata == _checksum(path, tensors):
            with suppress(OSError):
                os.utime(path)  # marks it as recently used
            return tensors
    tensors = {name: tensor.contiguous() for name, tensor in compute().items()}
    with suppress(*_FAILURES):
        _store(path, tensors, limit_bytes)
    return tensors


def is_cached(key: object) -> bool:
    return _path(key).exists()


def _path(key: object) -> Path:
    return cache_path("references", key).with_suffix(".safetensors")


def _checksum(path: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
    digest = hashlib.sha256(path.name.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return {"sha256": digest.hexdigest()}


def _store(path: Path, tensors: dict[str, Tensor], limit_bytes: int) -> None:
    room = limit_bytes - sum(tensor.nbytes for tensor in tensors.values())
    if room < 0:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The least recently used go first. That includes whatever a killed run left half written.
    for entry in sorted(path.parent.glob(f"{'[0-9a-f]' * 32}.*"), key=os.path.getmtime, reverse=True):
        room -= entry.stat().st_size
        if room < 0:
            entry.unlink(missing_ok=True)
    with replacing(path) as partial:
        save_file(tensors, partial, _checksum(path, tensors))
