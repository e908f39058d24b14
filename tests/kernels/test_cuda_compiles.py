"""Every CUDA launch, at tiny's and flash's shapes, compiles for each supported card and fits its shared memory."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may use
KERNELS = {"linear", "gate_up", "down", "grouped", "select", "step", "factor_chunks", "scan_chunks", "attend", "merge"}
KERNELS |= {"assign", "fill", "embed", "shortlist", "draw"}

# Every card gets the default recipe. The others go to the least shared memory, and to the first overlapped launches.
# A card's cases are neighbours, so that one worker tends to take them and finds their common kernels compiled.
CASES = sorted([*product(SHARED_KIB, ["default"]), *product([86, 90], ["fp8", "int4", "quanto"])])


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "recipe"), CASES)
def test_launches_fit_the_card(capability, recipe):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tools.compile_kernels", str(capability), "--recipes", recipe]
    launches = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert {launch["kernel"] for launch in launches} >= KERNELS
    assert [launch for launch in launches if launch["shared"] > 1024 * SHARED_KIB[capability]] == []
    assert [launch for launch in launches if launch["decode"] and launch["stack"]] == []  # no spilled registers
    assert [launch for launch in launches if not launch["in_warm_up"]] == []  # no prompt length compiles more
