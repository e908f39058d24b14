"""Plans for the full-size models. Their tensors are on the meta device, which has shapes and no data."""

import functools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ling_edge
from ling_edge.format.folder import ModelFolder
from ling_edge.offload import estimate
from ling_edge.offload.plan import DoesNotFit, Memory, make_plan
from ling_edge.quant.recipe import Recipe
from tests.support.command import ling, refused
from tools.configs import build_config
from tools.random_model import RandomModel

GB = 10**9


@functools.cache
def full_size(model, fp8_layers=()):
    return RandomModel(build_config(model), Recipe(fp8_layers=frozenset(fp8_layers)), "meta")


@given(
    gpu=st.integers(6, 150),
    ram=st.integers(3, 200),
    pinnable=st.none() | st.integers(0, 80),
    context=st.sampled_from([None, 2048, 262144]),
    fp8_layers=st.sampled_from([(), (3, 7, 40)]),
)
def test_a_plan_keeps_to_its_memory_or_is_refused(gpu, ram, pinnable, context, fp8_layers):
    memory = Memory(gpu * GB, ram * GB, None if pinnable is None else pinnable * GB)
    try:
        plan = make_plan(full_size("flash", fp8_layers), memory, context)
    except DoesNotFit:
        assert gpu < 9
        return
    assert plan.gpu_bytes <= memory.gpu
    assert plan.ram_bytes <= memory.ram
    assert context in (None, plan.context)
    for group in plan.groups:
        assert group.least_cached <= group.cached <= group.experts
        assert group.pinned <= group.experts
    if pinnable is not None:
        assert plan.pinned_bytes <= max(memory.pinnable, plan.embedding_bytes)
    elif not plan.resident:
        assert plan.reads_files == (memory.ram < plan.ram_to_spare_disk)


def test_a_24_gb_card_and_64_gb_of_ram_keep_off_the_disk():
    short, enough, ample = (make_plan(full_size("flash"), Memory(24 * GB, ram * GB)) for ram in (32, 60, 128))
    assert [plan.reads_files for plan in (short, enough, ample)] == [True, False, False]
    assert short.pinned_experts == 0 < enough.pinned_experts < ample.pinned_experts == 20480

    def speed(plan, link=25e9):
        return estimate.decode_speed(plan, experts_per_token=8, ram=32 * GB, bandwidth=1e12, link=link)

    assert speed(short) < speed(enough) == speed(ample) < speed(ample, link=50e9)


@pytest.mark.parametrize(("gpu", "ram"), [(23, 58), (22.5, 58), (16, 64)])
def test_a_shorter_context_or_chunk_is_chosen_before_the_disk(gpu, ram):
    plan = make_plan(full_size("flash"), Memory(int(gpu * GB), ram * GB))
    assert not plan.reads_files
    assert plan.context >= 32768
    assert plan.prefill_chunk >= 2048


def test_the_whole_context_is_kept_where_it_costs_little():
    contexts = [make_plan(full_size("flash"), Memory(gpu * GB, 128 * GB)).context for gpu in (8, 24, 48, 80)]
    assert contexts == [32768, 131072, 262144, 262144]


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
