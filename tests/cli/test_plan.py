"""The `plan` command, and the limits that it names."""

import json

import pytest
import torch

import ling_edge
from ling_edge.format.folder import ModelFolder
from ling_edge.offload.plan import Memory, make_plan
from tests.offload.test_plan import full_size
from tests.support.command import ling, refused
from tools.configs import build_config

GB = 10**9


def test_plan_needs_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(build_config("flash")), encoding="utf-8-sig")
    expected = make_plan(full_size("flash"), Memory(24 * GB, 64 * GB), 32768)
    for model in (tmp_path, tmp_path / "config.json"):
        result = ling(
            "plan", model, "--gpu-memory", "24GB", "--ram", "64GB", "--context", "32K", "--json", tmp_path / "p.json"
        )
        figures = json.loads((tmp_path / "p.json").read_text())
        assert result.code == 0 and f"{expected.cached_experts:,} of 20,480" in result.out
        assert all(figures[key] == getattr(expected, key) for key in ("gpu_bytes", "ram_bytes", "cached_experts"))


def test_a_refusal_names_what_would_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(build_config("flash")))
    error = " ".join(refused("plan", tmp_path, "--gpu-memory", "7GB", "--context", 262144).split())
    assert "there is 7.00 GB. --context 131072 would fit" in error
    assert ling("plan", tmp_path, "--gpu-memory", "7GB", "--context", 131072).code == 0
    assert "--device cpu" in refused("plan", tmp_path, "--gpu-memory", "4GB")
    assert "of RAM" in refused("plan", tmp_path, "--gpu-memory", "24GB", "--ram", "2GB")
    assert "from 2 to 262,144" in refused("plan", tmp_path, "--gpu-memory", "24GB", "--context", 0)


def test_plan_reads_a_models_own_schemes(quantized, tmp_path):
    sizes = []
    for experts in ("int4", "fp8"):
        assert ling("plan", quantized(experts=experts), "--gpu-memory", "8GB", "--json", tmp_path / "p.json").code == 0
        sizes.append(json.loads((tmp_path / "p.json").read_text())["gpu_bytes"])
    assert sizes[1] - sizes[0] == 3 * 32 * 3 * 16384
    assert "quantized already" in refused("plan", quantized(), "--experts", "fp8")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would plan for the GPU")
def test_without_a_gpu_the_plan_is_for_the_cpu(quantized, tmp_path):
    assert "the CPU" in ling("plan", quantized(), "--json", tmp_path / "p.json").out
    figures = json.loads((tmp_path / "p.json").read_text())
    assert figures["gpu_bytes"] == 0
    assert figures["ram_bytes"] > ModelFolder(quantized()).running_bytes()


def test_the_context_that_was_asked_for_is_the_limit(quantized):
    model = ling_edge.load(quantized("miniature"), context=50)
    reply = model.chat("Count to 100.", think=False, temperature=0)
    assert (reply.usage.prompt_tokens + reply.usage.new_tokens, reply.usage.finish) == (50, "length")
    assert "raise --context" in refused("chat", quantized("miniature"), "--context", 8, "--prompt", "Hello there")
