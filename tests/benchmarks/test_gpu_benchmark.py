"""The GPU benchmark's rows run, on a model small enough for the interpreter. No speed is judged."""

import json

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu, gpu_kernels, gpu_models
from ling_edge.offload.plan import Memory, make_plan
from tests.support.backends import ON_GPU, make_backend
from tools.configs import build_config, widths


class Small(gpu_models.Bench):
    def config(self, model):
        layers = dict(layer_group_size=2, first_k_dense_replace=0, num_experts=16, num_experts_per_tok=1)
        return build_config(model, 2, shrink=True) | widths(hidden=128, heads=1, dense=128, expert=128) | layers

    def plan(self, weights, gpu, ram):
        plan = make_plan(weights, Memory(2**34, 2**36), 256)
        return plan if gpu == torch.inf else plan.caching(0.5, 1)


@pytest.mark.parametrize("row", ["tiny", "flash-32", "moe", "kda", "transformers"])
def test_a_row_is_measured_and_saved(row, tmp_path, monkeypatch):
    tuning = make_backend("triton", wide_blocks=True).tuning
    monkeypatch.setattr("ling_edge.kernels.cuda.backend.Tuning", lambda: tuning)
    monkeypatch.setattr(gpu_kernels, "best_seconds", lambda work, device: work() or 1.0)
    bench = Small(
        torch.device("cuda" if ON_GPU else "cpu"), 1e9, 1e9, short_prompt=10, long_prompt=12, prompts=(10,), steps=1
    )
    assert gpu.run(bench, [row], tmp_path / "rows.json")
    figures = json.loads((tmp_path / "rows.json").read_text())["rows"][row]
    assert figures.keys() > {"target", "seconds"} and "skipped" not in figures
