"""How many threads to run: one for each physical performance core that this process may use."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ling_edge.cgroups import control_folders

_DEVICES = Path("/sys/devices")
_SLOW_CORE = 0.6  # of the fastest one's capacity: Arm's middle cores are above it, and its little ones below


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    if sys.platform == "linux":
        return min([_linux_cores(os.sched_getaffinity(0)), *_quotas()])
    if sys.platform == "darwin":
        with suppress(subprocess.CalledProcessError, ValueError):  # Intel Macs have no levels
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]))
    return psutil.cpu_count(logical=False) or 1


def _linux_cores(allowed: set[int]) -> int:
    def read(cpu: int, name: str, default: str) -> str:
        path = _DEVICES / "system" / "cpu" / f"cpu{cpu}" / name
        return path.read_text() if path.exists() else default

    capacities = {cpu: int(read(cpu, "cpu_capacity", "1")) for cpu in allowed}
    fast = {cpu for cpu in allowed if capacities[cpu] >= _SLOW_CORE * max(capacities.values())}
    if (hybrid := _DEVICES / "cpu_core" / "cpus").exists():  # Intel lists its performance cores, as in "0-11,16"
        spans = [[int(end) for end in span.split("-")] for span in hybrid.read_text().strip().split(",") if span]
        fast = {cpu for cpu in allowed if any(span[0] <= cpu <= span[-1] for span in spans)} or fast
    return len({read(cpu, "topology/thread_siblings_list", str(cpu)) for cpu in fast})


def _quotas() -> list[int]:
    """A container's share of processor time, in cores. More threads than that are stopped in turn."""
    quotas = []
    for folder, version in control_folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such level in this container, or a quota of "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            quotas += [math.ceil(quota / period)] * (quota > 0)
    return quotas
