"""Runs only as many threads as other programs leave cores free.

A thread that shares its core is stopped for milliseconds at a time, in the middle of a task that the others wait for.
Two threads beside one busy program are then slower than one thread.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

_WINDOW_SECONDS = 0.15  # the system counts idle time in hundredths of a second
# A thread still helps if its core is taken from it for up to this share of the time.
_TOLERATED_LOSS = 0.3


class CpuTimes(NamedTuple):
    """Running totals in seconds, of which all but `wall` are summed over the processors that this process may use."""

    wall: float
    own: float  # used by this process
    idle: float
    niced: float  # used by programs of low priority


def read_cpu_times() -> CpuTimes:
    process = psutil.Process()
    processors = psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None  # macOS has none
    # The list leaves out processors that are offline or hidden by a container, so their numbers may not be its places.
    if allowed and len(allowed) < len(processors):
        processors = [times for number, times in enumerate(processors) if number in allowed]

    def total(*fields: str) -> float:
        return sum(getattr(times, field, 0.0) for times in processors for field in fields)

    if not total("user", "system", "idle"):  # some sandboxes count nothing, so every core is taken to be free
        now = time.monotonic()
        return CpuTimes(now, 0.0, now * psutil.cpu_count(), 0.0)
    # What a hypervisor takes away cannot be won back with fewer threads, so it counts as idle.
    return CpuTimes(time.monotonic(), time.process_time(), total("idle", "iowait", "steal"), total("nice"))


class ThreadBudget:
    """Follows how many threads, from one up to `most`, would each have a core of their own."""

    def __init__(self, most: int, read: Callable[[], CpuTimes] = read_cpu_times) -> None:
        self._most = most
        self._read = read
        self.current = most
        self._before = read()
        self._running_seconds = 0.0

    def threads(self, now: float) -> int:
        """Returns the count for a run that starts at `now`, by `time.monotonic`."""
        if now - self._before.wall >= _WINDOW_SECONDS:
            self._end_window()
        return self.current

    def record_run(self, seconds: float) -> None:
        self._running_seconds += seconds

    def _end_window(self) -> None:
        before, after = self._before, self._read()
        seconds = after.wall - before.wall
        free_seconds = (after.own - before.own) + (after.idle - before.idle)
        # Programs of low priority should give way. Whether they really do shows only while the kernels are running.
        if self._running_seconds < seconds / 2:
            free_seconds += after.niced - before.niced
        free_cores = int(free_seconds / seconds + _TOLERATED_LOSS)
        self.current = min(max(free_cores, 1), self._most)
        self._before = after
        self._running_seconds = 0.0
