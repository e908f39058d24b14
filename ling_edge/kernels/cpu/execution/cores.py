"""Counts the most threads worth running: one for each physical performance core that this process may use."""

import math
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ling_edge.cgroups import control_folders

_SLOW_CORE = 0.6  # of the fastest one's capacity: Arm's middle cores are above it, and its little ones below


def requested_threads() -> int:
    """Returns the count that the user has fixed, or 0."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else 0


def thread_count() -> int:
    if requested_threads():
        return requested_threads()
    if sys.platform == "linux":
        return min([fast_physical_cores(os.sched_getaffinity(0)), *cpu_quotas(control_folders("cpu"))])
    if sys.platform == "darwin":
        with suppress(subprocess.CalledProcessError, ValueError):  # Intel Macs have no levels
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]))
    return psutil.cpu_count(logical=False) or 1


def fast_physical_cores(allowed: set[int], devices: Path = Path("/sys/devices")) -> int:
    """Counts the performance cores among these logical processors, from Linux's description of them."""

    def read(cpu: int, name: str, default: str) -> str:
        path = devices / "system" / "cpu" / f"cpu{cpu}" / name
        return path.read_text() if path.exists() else default

    capacities = {cpu: int(read(cpu, "cpu_capacity", "1")) for cpu in allowed}
    fast = {cpu for cpu in allowed if capacities[cpu] >= _SLOW_CORE * max(capacities.values())}
    hybrid = devices / "cpu_core" / "cpus"
    if hybrid.exists():  # Intel lists its performance cores, as in "0-11,16"
        spans = [[int(end) for end in span.split("-")] for span in hybrid.read_text().strip().split(",") if span]
        fast = {cpu for cpu in allowed if any(span[0] <= cpu <= span[-1] for span in spans)} or fast
    return len({read(cpu, "topology/thread_siblings_list", str(cpu)) for cpu in fast})


def cpu_quotas(groups: Iterable[tuple[Path, int]]) -> list[int]:
    """Returns each control group's share of processor time, in cores. More threads than that are stopped in turn."""
    quotas = []
    for folder, version in groups:
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such level in this container, or a quota of "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas
