"""The matrix product's other instruction sets, as far as this processor can run them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

AVX2 = "+avx,+avx2,+fma,+sse4.1,+sse4.2"
CHECK = """
import torch
from ling_edge.format.schemes import DENSE_SCHEMES, INT8, SHIFTED
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.kernels.cpu.isa import ISA
from tests import test_kernels as cases

torch.manual_seed(0)
for scheme in DENSE_SCHEMES:
    cases.test_linear_with_norm_and_extra_rows(CpuBackend(), scheme, 139)
for scheme in DENSE_SCHEMES[:3]:
    cases.test_every_code_decodes_in_every_place_of_a_word(CpuBackend(), scheme, 9)
for extreme in (False, True):
    cases.test_rotated_experts_with_every_grid_and_the_largest_sums(CpuBackend(), 9, extreme)
cases.test_feed_forward(CpuBackend(), 7, SHIFTED, INT8)
cases.test_kda(CpuBackend(), 33)
cases.test_attend(CpuBackend(), 3, 62, 2)
print(ISA.name)
"""


@pytest.mark.parametrize(
    ("name", "features"), [("AVX-VNNI", f"{AVX2},+avxvnni"), ("AVX2", AVX2), ("portable", "+sse4.1")]
)
def test_kernels_match_their_twins(name, features):
    if not all(get_host_cpu_features().get(feature[1:]) for feature in features.split(",")):
        pytest.skip(f"this processor lacks {name}")
    narrowed = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output(
        [sys.executable, "-c", CHECK], env=narrowed, cwd=Path(__file__).parents[1], text=True
    )
    assert output.strip() == name
