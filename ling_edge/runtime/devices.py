"""Chooses a backend: it probes the GPU, and says why whenever work goes to the CPU instead."""

import gc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from rich.filesize import decimal

from ling_edge.engine.thread import engine_thread
from ling_edge.errors import LingEdgeError, Setback
from ling_edge.format.architecture import WIDTH_STEP
from ling_edge.format.schemes import Scheme
from ling_edge.kernels.interface import Backend
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.progress import COMPILING, Notify, Progress, single_step
from ling_edge.runtime import nvml
from ling_edge.runtime.guard import KernelFault, explain, gpu_is_alive, lacks_gpu_memory, running_kernels

if TYPE_CHECKING:
    from ling_edge.kernels.cuda.backend import CudaBackend

DEVICES = ("auto", "cpu", "cuda", "reference")
_WORKING_BYTES = 2_000_000_000  # a chunk's activations and a state
_DRIVER = Path("/proc/driver/nvidia/version")  # for containers without NVML; WSL and Windows lack it
_TRITON = "triton-windows" if sys.platform == "win32" else "triton"
_TOOLS = _TRITON if sys.platform == "win32" else "a C compiler and Python's headers (gcc and python3-dev on Ubuntu)"


class GpuShortage(Setback):
    """The GPU has too little free memory for some work, as was known before it began."""


class Gpu:
    """The machine's NVIDIA GPU, as start-up sees it. There may be none, which `obstacle` then says."""

    _probe_failure: str | None = None  # remembered, or each probe would repeat the compiler's complaints

    def obstacle(self, weight_bytes: int = 0) -> str | None:
        """Says why it cannot run weights of that size, or returns None if it can."""
        obstacle = self.absence() or self._probe()
        if obstacle or not weight_bytes:
            return obstacle
        return self.shortage(_WORKING_BYTES + weight_bytes)

    def absence(self) -> str | None:
        """Says what is missing, as far as that can be told without a launch."""
        if not torch.version.cuda:
            return f"this build of torch ({torch.__version__}) has no CUDA support"
        if not torch.cuda.is_available():
            return "torch found no NVIDIA GPU with a working driver"
        major, minor = torch.cuda.get_device_capability()
        if major < 8:
            name = torch.cuda.get_device_name()
            return f"{name} is sm_{major}{minor}, and the kernels need sm_80 (RTX 30 series) or newer"
        if importlib.util.find_spec("triton") is None:
            return f"Triton is not installed (its package is {_TRITON})"
        return None

    def shortage(self, needed_bytes: int) -> str | None:
        free = self.free_bytes()
        if needed_bytes > free:
            return f"this needs {decimal(needed_bytes)} of GPU memory, and {decimal(free)} is free"
        return None

    def require(self, weight_bytes: int) -> None:
        """Refuses work that needs that many bytes beside its working memory, unless they are free."""
        if shortage := self.shortage(_WORKING_BYTES + weight_bytes):
            raise GpuShortage(f"The GPU is too full: {shortage}. Close other programs, or use --device cpu.")

    def _probe(self) -> str | None:
        """Launches a kernel. That alone shows whether Triton has its compiler and headers, and the GPU still works."""
        if self._probe_failure:
            return self._probe_failure
        table = torch.arange(2 * WIDTH_STEP).view(2, -1).to(torch.bfloat16)
        try:
            with running_kernels():
                backend = self.open()
                tokens = torch.tensor([1], device=backend.device)
                rows = backend.embed(table.to(backend.device), tokens).cpu()
        except (KernelFault, OSError, torch.OutOfMemoryError) as error:
            cause = error.__cause__ or error
            if lacks_gpu_memory(cause):
                return None  # that may pass, and the work itself says so if it does not
            self._probe_failure = f"a trial kernel did not run ({explain(cause)})"
            if gpu_is_alive():
                self._probe_failure += f". Triton needs a recent driver, and {_TOOLS}"
            return self._probe_failure
        if not torch.equal(rows, table[1:].float()):
            self._probe_failure = "a trial kernel gave a wrong result. Update the driver and Triton"
        return self._probe_failure

    def open(self) -> "CudaBackend":
        from ling_edge.kernels.cuda.backend import CudaBackend  # it imports Triton, which a CPU need not have

        return CudaBackend(torch.device("cuda", torch.cuda.current_device()))

    def free_bytes(self) -> int:
        release_gpu_memory()  # an earlier model's, or a failed attempt's
        return free_gpu_bytes()

    def total_bytes(self) -> int:
        return torch.cuda.get_device_properties().total_memory

    def identity(self) -> object:
        """Returns a value that changes whenever the same kernels might compute differently."""
        import triton

        card = torch.cuda.get_device_properties()
        driver = nvml.driver_version(), _DRIVER.exists() and _DRIVER.read_text()
        return card.name, str(card.uuid), driver, torch.__version__, triton.__version__


GPU = Gpu()


def check_device(device: str, weight_bytes: int = 0, gpu: Gpu = GPU) -> None:
    """Refuses a device that cannot be used. Without `weight_bytes`, it checks what can be told before a download."""
    if device not in DEVICES:
        raise LingEdgeError(f"There is no device {device!r}. Choose one of {', '.join(DEVICES)}.")
    if device != "cuda":
        return
    obstacle = gpu.obstacle(weight_bytes)
    if obstacle:
        raise LingEdgeError(f"CUDA cannot be used: {obstacle}. Use the device cpu instead.")


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def release_gpu_memory() -> None:
    """Gives back what torch keeps of models that are gone, on the GPU and pinned in RAM."""
    if not gpu_is_alive():
        return
    engine_thread().drain()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()
        else:
            torch._C._host_emptyCache()  # torch 2.11 has no public name for it


def takes_gpu(device: str, weight_bytes: int, notify: Notify, gpu: Gpu = GPU) -> bool:
    """Whether `device` means the GPU. `auto` does if the GPU has room for that many bytes beside its working memory."""
    check_device(device, weight_bytes, gpu)
    if device != "auto":
        return device == "cuda"
    obstacle = gpu.obstacle(weight_bytes)
    if obstacle:
        notify(f"Running on the CPU: {obstacle}.")
    return obstacle is None


def try_gpu[Result](
    work: Callable[[], Result],
    device: str,
    notify: Notify,
    gpu: Gpu = GPU,
    refusals: tuple[type[LingEdgeError], ...] = (),
) -> Result | None:
    """Runs `work` if `device` means the GPU and the probe passes. None means that the caller is to use the CPU.

    Under `auto`, a fault, a lack of memory or one of `refusals` gives a notice and None. Under `cuda` it is an error.
    """
    if not takes_gpu(device, 0, notify, gpu):
        return None
    reasons_to_leave: tuple[type[Exception], ...] = (KernelFault, GpuShortage, *refusals)
    try:
        with running_kernels():
            return work()
    except torch.OutOfMemoryError as error:
        cause = "The GPU has too little free memory. Close other programs that use it"
        if device == "cuda":
            raise Setback(f"{cause}, or use --device cpu.") from error
        notify(f"Running on the CPU. {cause}.")
    except reasons_to_leave as error:
        if device == "cuda":
            raise
        notify(f"Running on the CPU. {error}")
    release_gpu_memory()
    return None


def open_backend(
    device: str, weight_bytes: int, notify: Notify, progress: Progress, schemes: Mapping[str, Scheme] | None = None
) -> Backend:
    """A CPU's kernels for a model's `schemes`, by tensor, are compiled here. Others are compiled on first use."""
    if takes_gpu(device, weight_bytes, notify):
        return GPU.open()
    if device == "reference":
        return ReferenceBackend()
    with single_step(progress, COMPILING):
        from ling_edge.kernels.cpu.backend import CpuBackend

        backend = CpuBackend()
        backend.compile(schemes or {})
    return backend


def cuda_obstacle(weight_bytes: int = 0) -> str | None:
    """Says why CUDA cannot run weights of that size, or returns None if it can."""
    return GPU.obstacle(weight_bytes)
