"""Describes this machine, and measures how fast its memories are."""

import platform
import time
from collections.abc import Callable, Iterator

import psutil
import torch
from rich.filesize import decimal

from ling_edge import host_memory
from ling_edge.kernels.interface import streams
from ling_edge.runtime.devices import cuda_obstacle, free_gpu_bytes

_PROBE_BYTES = 1 << 28  # several times a GPU's cache, yet within what a plan leaves free


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the quickest of several runs. A GPU's work is repeated in each, or launching would dominate."""
    repeats = 10 if device.type == "cuda" else 1
    best = float("inf")
    for _ in range(5):
        streams(device).synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        streams(device).synchronize()
        best = min(best, time.perf_counter() - started)
    return best / repeats


def read_bandwidth(device: torch.device) -> float:
    """Measures bytes a second, in a sum over a large buffer."""
    size = _PROBE_BYTES if device.type == "cuda" else 4 * _PROBE_BYTES  # a server's L3 cache is larger still
    return size / best_seconds(torch.ones(size // 4, device=device).sum, device)


def link_bandwidth(device: torch.device) -> float | None:
    """Measures bytes a second from pinned RAM to the device. Returns None if no RAM can be pinned."""
    source = host_memory.pinned((_PROBE_BYTES,), torch.uint8, device)
    if source is None:
        return None
    target = torch.empty_like(source.zero_(), device=device)
    return source.nbytes / best_seconds(lambda: target.copy_(source, non_blocking=True), device)


def describe(gpu: bool) -> Iterator[tuple[str, str]]:
    from ling_edge.kernels.cpu.codegen.isa import ISA
    from ling_edge.kernels.cpu.execution.scheduler import THREADS

    yield "System", f"{platform.platform(terse=True)}, Python {platform.python_version()}, torch {torch.__version__}"
    threads = f"{THREADS} threads" if THREADS > 1 else "1 thread"
    yield "CPU", f"{platform.machine()}, {threads}, {ISA.name} kernels"
    ram = f"{decimal(host_memory.available_ram())} available of {decimal(psutil.virtual_memory().total)}"
    yield "RAM", f"{ram}, read at {read_bandwidth(torch.device('cpu')) / 1e9:.0f} GB/s"
    if not gpu:
        yield "GPU", f"not used: {cuda_obstacle() or 'the CPU was asked for'}"
        return
    import triton

    card = torch.cuda.get_device_properties()
    device = torch.device("cuda")
    yield "GPU", f"{card.name}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}, Triton {triton.__version__}"
    memory = f"{decimal(free_gpu_bytes())} free of {decimal(card.total_memory)}"
    yield "GPU memory", f"{memory}, read at {read_bandwidth(device) / 1e9:,.0f} GB/s"
    link = link_bandwidth(device)
    yield "Link", f"{link / 1e9:.1f} GB/s from pinned RAM" if link else "no RAM can be pinned"
