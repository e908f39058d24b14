"""Chooses a backend."""

import gc
import importlib.util
import os
import shutil
from typing import TYPE_CHECKING, cast

import torch
from rich.filesize import decimal

from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import Backend
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.progress import COMPILING, Notify, Progress, single_step

if TYPE_CHECKING:
    from ling_edge.kernels.cuda.backend import CudaBackend

DEVICES = ("auto", "cpu", "cuda", "reference")
_WORKING_BYTES = 2_000_000_000  # a chunk's activations and a state


def check_device(device: str, weight_bytes: int = 0) -> None:
    """Without `weight_bytes`, as far as that can be told before a download."""
    if device not in DEVICES:
        raise LingEdgeError(f"There is no device {device!r}. Choose one of {', '.join(DEVICES)}.")
    if device == "cuda" and (obstacle := cuda_obstacle(weight_bytes)):
        raise LingEdgeError(f"CUDA cannot be used: {obstacle}. Use the device cpu instead.")


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def release_gpu_memory() -> None:
    """Gives back what torch keeps of models that are gone, on the GPU and pinned in RAM."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()


def open_backend(device: str, weight_bytes: int, notify: Notify, progress: Progress) -> Backend:
    """`auto` takes the GPU if it has room for that many bytes beside its working memory."""
    check_device(device, weight_bytes)
    if device == "reference":
        return ReferenceBackend()
    if device == "auto" and (obstacle := cuda_obstacle(weight_bytes)):
        notify(f"Running on the CPU: {obstacle}.")
    elif device != "cpu":
        from ling_edge.kernels.cuda.backend import CudaBackend

        return CudaBackend(torch.device("cuda", torch.cuda.current_device()))
    with single_step(progress, COMPILING):
        from ling_edge.kernels.cpu.backend import CpuBackend
    return CpuBackend()


def as_cuda(backend: Backend) -> "CudaBackend | None":
    """Told without importing Triton, which a CPU need not have."""
    return cast("CudaBackend", backend) if hasattr(backend, "launch") else None


def cuda_obstacle(weight_bytes: int = 0) -> str | None:
    if not torch.version.cuda:
        return f"this build of torch ({torch.__version__}) has no CUDA support"
    if not torch.cuda.is_available():
        return "torch found no NVIDIA GPU with a working driver"
    name = torch.cuda.get_device_name()
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        return f"{name} is sm_{major}{minor}, and the kernels need sm_80 (RTX 30 series) or newer"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler to launch kernels, and neither gcc nor clang is installed"
    if not weight_bytes:
        return None
    free = free_gpu_bytes()
    needed = _WORKING_BYTES + weight_bytes
    if needed > free:
        return f"this needs {decimal(needed)} of GPU memory, and {name} has {decimal(free)} free"
    return None
