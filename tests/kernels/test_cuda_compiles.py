"""Every CUDA launch, at tiny's and flash's shapes, compiles for each supported card and fits its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may use
KERNELS = {"linear", "gate_up", "down", "grouped", "select", "step", "factor_chunks", "scan_chunks", "attend", "merge"}
KERNELS |= {"assign", "fill", "embed", "shortlist", "draw"}


@pytest.mark.parametrize("capability", list(SHARED_KIB))
def test_launches_fit_the_card(capability):
    pytest.importorskip("triton")
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tools.compile_kernels", str(capability)]
    launches = json.loads(subprocess.check_output(command, env=compiling, cwd=Path(__file__).parents[2]))
    assert {launch["kernel"] for launch in launches} >= KERNELS
    assert [launch for launch in launches if launch["shared"] > 1024 * SHARED_KIB[capability]] == []
    assert [launch for launch in launches if launch["decode"] and launch["stack"]] == []  # no spilled registers
    assert [launch for launch in launches if not launch["in_warm_up"]] == []  # no prompt length compiles more
