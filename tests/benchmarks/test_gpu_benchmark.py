"""The GPU benchmark's rows run, on a model small enough for the interpreter. No speed is judged."""

import json

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.models import Bench
from benchmarks.gpu.rows import run
from ling_edge.offload.plan import Memory, make_plan
from tests.support.backends import make_backend
from tests.support.sweep import sweep
from tools.configs import build_config, widths


class SmallBench(Bench):
    """Runs the rows on two narrow layers, and runs a timed kernel only once."""

    def config(self, model):
        layers = dict(layer_group_size=2, first_k_dense_replace=0, num_experts=16, num_experts_per_tok=1)
        return build_config(model, 2, shrink=True) | widths(hidden=128, heads=1, dense=128, expert=128) | layers

    def plan(self, weights, gpu, ram):
        plan = make_plan(weights, Memory(2**34, 2**36), 256)
        return plan if gpu == torch.inf else plan.caching(0.5, 1)

    def seconds(self, work):
        work()
        return 1.0


@sweep("row", ["tiny", "int4-32", "2.5-bits-32", "moe", "dense", "kda", "transformers"], quick=["kda"])
def test_a_row_is_measured_and_saved(row, tmp_path):
    backend = make_backend("triton", wide_blocks=True)
    bench = SmallBench(
        backend.device,
        1e9,
        1e9,
        short_prompt=10,
        long_prompt=12,
        prompts=(10,),
        turns=(),
        batches=(2,) if row == "int4-32" else (),
        steps=1,
        tuning=backend.tuning,
    )
    assert run(bench, [row], tmp_path / "rows.json")
    figures = json.loads((tmp_path / "rows.json").read_text())["rows"][row]
    assert figures.keys() > {"target", "seconds"}
    assert "skipped" not in figures
