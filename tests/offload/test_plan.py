"""Plans for the full-size models. Their tensors are on the meta device, which has shapes and no data."""

import functools
import json
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ling_edge
from ling_edge import cgroups, host_memory
from ling_edge.engine.prefill import MOST_MARKS
from ling_edge.kernels.interface import ExpertBatch
from ling_edge.offload import estimate, footprint
from ling_edge.offload.plan import PROCESS_BYTES, DoesNotFit, Memory, make_plan
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.startup import build_engine
from tests.support.command import ling, refused
from tools.configs import build_config
from tools.random_model import RandomModel

GB = 10**9


@functools.cache
def weights(model, fp8_layers=()):
    return RandomModel(build_config(model), Recipe(fp8_layers=frozenset(fp8_layers)), "meta")


class Allocations(TorchDispatchMode):
    """Counts the bytes that are alive on the meta device, and their peak."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self._seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        inputs = {tensor.untyped_storage()._cdata for tensor in tree_leaves(args) if isinstance(tensor, torch.Tensor)}
        for storage in (t.untyped_storage() for t in tree_leaves(out) if isinstance(t, torch.Tensor) and t.is_meta):
            if storage._cdata not in inputs:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return out

    def _free(self, size):
        self.live -= size


@pytest.fixture
def meta_engine(monkeypatch):
    """The CUDA backend, with its launches recorded and not run."""
    pytest.importorskip("triton")
    from ling_edge.kernels.cuda.backend import CudaBackend
    from ling_edge.offload.experts import OffloadedExperts
    from ling_edge.offload.streamer import Streamer

    class Recording(CudaBackend):
        launches = None

        def launch(self, kernel, grid, *arguments, **settings):
            if self.launches is not None:
                self.launches.append((kernel.__name__, grid, *arguments, *settings.items()))

    halves = lambda self, layer, _: [ExpertBatch(self._tables[0], first, first + 64) for first in (0, 64)]  # noqa: E731
    monkeypatch.setattr(Streamer, "batches", halves)
    monkeypatch.setattr(OffloadedExperts, "load", lambda *_: None)
    monkeypatch.setattr(host_memory, "pinned", lambda *_: table)
    table = None

    def make(model, plan):
        nonlocal table
        table = weights(model).tensors["embedding"]
        with Allocations() as allocations:
            engine = build_engine(weights(model), Recording(torch.device("meta")), plan)
        return engine, allocations

    return make


def prefill(engine, tokens, marks=()):
    engine.state.marks = {mark: torch.empty_like(engine.state.recurrent_state) for mark in marks}
    engine.model.forward(engine.model.embed([0] * tokens).to("meta"), engine.state)
    engine.state.marks = {}


@pytest.mark.parametrize(("model", "cap"), [("tiny", 4), ("tiny", 8), *(("flash", n) for n in (8, 12, 16, 24, 32, 80))])
def test_the_allocations_match_the_plan_and_stay_under_the_cap(meta_engine, model, cap):
    plan = make_plan(weights(model), Memory(cap * GB, 128 * GB), 32768)
    tensors = weights(model).tensors
    assert plan.gpu_bytes <= cap * GB and (plan.resident or plan.gpu_bytes > 0.999 * cap * GB)
    assert plan.resident == (cap >= {"tiny": 8, "flash": 80}[model])
    engine, allocations = meta_engine(model, plan)
    loaded = sum(tensors[n].nbytes for n in weights(model).running_tensors() if plan.resident or "experts" not in n)
    with allocations:
        allocations.peak = allocations.live
        prefill(engine, plan.prefill_chunk, marks=range(20, 20 + MOST_MARKS))
        for _ in engine.logits([0] * plan.prefill_chunk):
            pass
        engine.decoder.passes.step()
    planned = plan.gpu_bytes - footprint.RUNTIME_BYTES
    assert planned - 0.8 * GB < loaded + allocations.peak < planned - 0.1 * GB  # the rest is for the allocator


@pytest.mark.parametrize(("model", "cap"), [("tiny", 4), ("tiny", 8), ("flash", 24), ("flash", 80)])
def test_a_decode_step_reads_nothing_back_and_repeats_its_launches_and_addresses(meta_engine, model, cap):
    """Reading a meta tensor raises. A graph keeps its own buffers in place, so only lasting tensors need the same."""
    engine, _ = meta_engine(model, make_plan(weights(model), Memory(cap * GB, 128 * GB), 32768))
    with pytest.raises((RuntimeError, NotImplementedError)):
        int(engine.decoder.passes.tokens[0])

    class Steps(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            inputs = [t.untyped_storage()._cdata for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            made = [
                t for t in tree_leaves(out) if isinstance(t, torch.Tensor) and t.untyped_storage()._cdata not in inputs
            ]
            scratch.update({t.untyped_storage()._cdata: t for t in made})
            if not (func.is_view or "empty" in func.__name__):
                launches.append((func.__name__, *args))
            return out

    def described(value):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()._cdata
        return list(scratch).index(storage) if storage in scratch else storage, value.storage_offset(), value.shape

    steps = []
    for prompt in (10, 5000):
        engine.model.backend.launches = None
        prefill(engine, prompt)
        scratch = {}
        launches = []
        engine.model.backend.launches = launches
        with Steps():
            engine.decoder.passes.step()
        steps.append([described(value) for value in tree_leaves(launches)])
    assert steps[0] == steps[1] and not engine.model.needs_host
    assert 7 * len(engine.model.layers) < len(launches) <= 12 * len(engine.model.layers)


@given(
    st.integers(6, 150),
    st.integers(3, 200),
    st.sampled_from([None, 2048, 262144]),
    st.booleans(),
    st.none() | st.integers(0, 80),
)
def test_a_plan_keeps_to_its_memory_or_is_refused(gpu, ram, context, mixed, pinnable):
    model = weights("flash", (3, 7, 40) if mixed else ())
    memory = Memory(gpu * GB, ram * GB, pinnable and pinnable * GB)
    try:
        plan = make_plan(model, memory, context)
    except DoesNotFit:
        assert gpu < 9
        return
    assert plan.gpu_bytes <= memory.gpu and plan.ram_bytes <= memory.ram and plan.context == (context or plan.context)
    assert pinnable is None or plan.pinned_bytes <= max(memory.pinnable, plan.embedding_bytes)
    assert all(group.least_cached <= group.cached <= group.experts >= group.pinned for group in plan.groups)
    assert plan.resident or pinnable is not None or plan.reads_files == (memory.ram < plan.ram_to_spare_disk)


def test_a_24_gb_card_and_64_gb_of_ram_keep_off_the_disk():
    plans = [make_plan(weights("flash"), Memory(24 * GB, ram * GB)) for ram in (32, 60, 128)]
    assert [plan.reads_files for plan in plans] == [True, False, False]
    assert plans[0].pinned_experts == 0 < plans[1].pinned_experts < plans[2].pinned_experts == 20480
    speeds = [estimate.decode_speed(plan, 8, 32 * GB, 1e12, 25e9) for plan in plans]
    assert speeds[0] < speeds[1] == speeds[2] < estimate.decode_speed(plans[2], 8, 32 * GB, 1e12, 50e9)


@pytest.mark.parametrize(("gpu", "ram"), [(23, 58), (22.5, 58), (16, 64)])
def test_a_shorter_context_or_chunk_is_chosen_before_the_disk(gpu, ram):
    plan = make_plan(weights("flash"), Memory(int(gpu * GB), ram * GB))
    assert not plan.reads_files and plan.context >= 32768 and plan.prefill_chunk >= 2048


def test_the_whole_context_is_kept_where_it_costs_little():
    contexts = [make_plan(weights("flash"), Memory(gpu * GB, 128 * GB)).context for gpu in (8, 24, 48, 80)]
    assert contexts == [32768, 131072, 262144, 262144]


def test_plan_needs_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(build_config("flash")), encoding="utf-8-sig")
    expected = make_plan(weights("flash"), Memory(24 * GB, 64 * GB), 32768)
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
    assert figures["gpu_bytes"] == 0 and figures["ram_bytes"] > PROCESS_BYTES


def test_the_context_that_was_asked_for_is_the_limit(quantized):
    model = ling_edge.load(quantized("miniature"), context=50)
    reply = model.chat("Count to 100.", think=False, temperature=0)
    assert (reply.usage.prompt_tokens + reply.usage.new_tokens, reply.usage.finish) == (50, "length")
    assert "raise --context" in refused("chat", quantized("miniature"), "--context", 8, "--prompt", "Hello there")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "900",
                "a/memory.current": "500",
                "a/memory.stat": "inactive_file 70\nactive_file 30",
            },
        ),
        ("0::/", {"memory.max": "max", "memory.high": "600", "memory.current": "100", "memory.stat": "anon 100"}),
        (
            "3:cpu:/\n2:memory:/gone",
            {
                "memory/memory.limit_in_bytes": "700",
                "memory/memory.usage_in_bytes": "250",
                "memory/memory.stat": "total_active_file 50",
            },
        ),
    ],
)
def test_available_ram_respects_cgroups(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert host_memory.available_ram() == 500
