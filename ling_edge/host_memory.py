"""The RAM that this process can really use, and pinned memory, which a GPU reads directly."""

import ctypes
import math
import mmap
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for versions 2 and 1: the limits, the use, and the prefix in memory.stat.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def available_ram() -> int:
    return max(0, min([psutil.virtual_memory().available, *_cgroup_rooms()]))


def _cgroup_rooms() -> Iterator[int]:
    """What each limit on this process or its ancestors leaves. Cached files count as free, since they give way."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (limits, use, prefix), path = _CGROUP_FILES[controller], Path(group.lstrip("/"))
        for limit in (_CGROUPS / controller / level / name for level in (path, *path.parents) for name in limits):
            with suppress(OSError, ValueError):  # no such level in this container, or a limit of "max"
                stats = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))
                files = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int(limit.read_text()) - int(limit.with_name(use).read_text()) + files


def pin_limit() -> int | None:
    """Windows lets a GPU share half of the RAM, under WSL too."""
    on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    return psutil.virtual_memory().total // 2 if on_windows else None


def pinned_size(size: int) -> int:
    """torch rounds each pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Host memory that `device` reads at the same address, or None if the system will pin no more."""
    try:
        return torch.empty(math.prod(shape), dtype=dtype, pin_memory=device.type == "cuda").view(shape)
    except RuntimeError:
        return None


def trim_heap() -> None:
    """glibc seldom reuses the holes that torch's aligned buffers leave, yet keeps their pages until this."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def read_ahead(mapped: Tensor) -> None:
    """Asks for a page-aligned part of a mapped file in one request. Page faults would fetch it piece by piece."""
    if hasattr(mmap, "MADV_WILLNEED"):
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes), mmap.MADV_WILLNEED
        )
