"""Chooses the backend for a model."""

import importlib.util
import os
import shutil
from collections.abc import Callable

import torch
from rich.filesize import decimal

from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import Backend
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.progress import COMPILING, Progress, single_step

DEVICES = ("auto", "cpu", "cuda", "reference")
_WORKING_BYTES = 2_000_000_000  # a prefill chunk's activations, the first latent caches and the CUDA graph


def check_device(device: str, folder: ModelFolder | None = None) -> None:
    """Without a folder, as far as that can be told before a download."""
    if device not in DEVICES:
        raise LingEdgeError(f"There is no device {device!r}. Choose one of {', '.join(DEVICES)}.")
    if device == "cuda" and (obstacle := _cuda_obstacle(folder)):
        raise LingEdgeError(f"CUDA cannot be used: {obstacle}. Use the device cpu instead.")


def choose_backend(device: str, folder: ModelFolder, notify: Callable[[str], None], progress: Progress) -> Backend:
    check_device(device, folder)
    if device == "reference":
        return ReferenceBackend()
    if device != "cpu":
        obstacle = _cuda_obstacle(folder)
        if obstacle is None:
            from ling_edge.kernels.cuda.backend import CudaBackend

            return CudaBackend(torch.device("cuda", torch.cuda.current_device()))
        notify(f"Running on the CPU: {obstacle}.")
    with single_step(progress, COMPILING):
        from ling_edge.kernels.cpu.backend import CpuBackend
    folder.page_in(progress)
    return CpuBackend()


def _cuda_obstacle(folder: ModelFolder | None) -> str | None:
    if not torch.version.cuda:
        return f"this build of torch ({torch.__version__}) has no CUDA support"
    if not torch.cuda.is_available():
        return "torch found no NVIDIA GPU with a working driver"
    name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if major < 8:
        return f"{name} is sm_{major}{minor}, and the kernels need sm_80 (RTX 30 series) or newer"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler to launch kernels, and neither gcc nor clang is installed"
    if folder is None:
        return None
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    needed = _WORKING_BYTES + folder.running_bytes()
    if needed > free:
        return f"the model needs {decimal(needed)} of GPU memory, and {name} has {decimal(free)} free"
    return None
