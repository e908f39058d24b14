"""The number of threads follows the cores that other programs leave free."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.chat.model import Hooks
from ling_edge.kernels.cpu.execution.contention import CpuTimes, ThreadBudget, read_cpu_times
from tests.support.waiting import wait_for


class Desktop:
    """Shares its cores evenly among our threads and some busy programs. A niced program takes only what is left."""

    def __init__(self, cores):
        self.cores = cores
        self.times = CpuTimes(0.0, 0.0, 0.0, 0.0)
        self.budget = ThreadBudget(cores, lambda: self.times)

    def spend(self, seconds, busy=0, niced=False, running=True):
        """Returns the number of threads in each 20 ms."""
        counts = []
        for _ in range(round(seconds / 0.02)):
            counts.append(self.budget.threads(self.times.wall) if running else 0)
            self.budget.record_run(0.02 if running else 0)
            own = counts[-1] * min(1, self.cores / max(counts[-1] + busy, 1))
            left = max(self.cores - counts[-1] - busy, 0)
            rates = 1, own, 0 if niced else left, left if niced else 0
            self.times = CpuTimes(*(total + 0.02 * rate for total, rate in zip(self.times, rates, strict=True)))
        return counts


@given(st.integers(2, 32), st.integers(1, 64))
def test_threads_give_way_to_busy_programs_and_come_back(cores, busy):
    desktop = Desktop(cores)
    assert set(desktop.spend(1)) == {cores}
    settled = desktop.spend(4, busy)[-1]
    assert settled >= max(cores - busy, 1)
    assert settled == 1 or settled * (1 - cores / (settled + busy)) <= 0.301  # the share of a core that they lose
    assert desktop.spend(0.5)[-1] == cores


def test_a_program_that_was_busy_before_a_reply_costs_it_no_slow_start():
    desktop = Desktop(2)
    desktop.spend(5, busy=1, running=False)
    assert set(desktop.spend(1, busy=1)) == {1}


def test_a_program_of_low_priority_takes_no_thread_away():
    desktop = Desktop(4)
    desktop.spend(5, niced=True, running=False)
    assert set(desktop.spend(1, niced=True)) == {4}


def test_the_systems_times_count_our_own_work_and_no_more_than_the_cores_have():
    before = read_cpu_times()
    while time.process_time() < before.own + 0.2:
        pass
    wall, own, idle, niced = (after - start for after, start in zip(read_cpu_times(), before, strict=True))
    assert own >= 0.2
    assert 0 <= idle + niced <= (wall + 0.05) * os.cpu_count()


_UNDER_LOAD = """
import subprocess, sys, time, torch
from ling_edge.format.schemes import INT8
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.quant.rounding.matrices import round_matrix

backend, x, matrix = CpuBackend(), torch.randn(64, 1024), round_matrix(torch.randn(4096, 1024), INT8)
results = [backend.linear(x, matrix).clone()]
replay = backend.record(lambda: results.append(backend.linear(x, matrix)))
busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
try:
    for _ in range(2):  # the first second is for noticing
        started, others = time.monotonic(), time.process_time() - time.thread_time()
        while time.monotonic() < started + 1:
            replay()
finally:
    for program in busy:
        program.kill()
print(torch.equal(*results), time.process_time() - time.thread_time() - others < 0.05, torch.get_num_threads())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="pins its programs to two processors")
def test_under_real_load_the_other_threads_rest_and_no_bit_changes():
    two = sorted(os.sched_getaffinity(0))[:2]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", f"import os; os.sched_setaffinity(0, {two}){_UNDER_LOAD}"]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    assert output.split() == ["True", "True", "1"]


def test_a_reply_gives_torch_its_threads_back(miniature):
    call = miniature.engine.call
    before = call(torch.get_num_threads)
    hooks = Hooks(on_logits=lambda *_: torch.set_num_threads(before + 1))  # as the backend does when the load changes
    miniature.chat("Hello", max_tokens=3, hooks=hooks)
    wait_for(lambda: call(torch.get_num_threads) == before)
