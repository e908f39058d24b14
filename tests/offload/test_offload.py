"""A whole model with its experts offloaded, and its start on a GPU, under the interpreter where there is none."""

from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import Mock, patch

import pytest
import torch

pytest.importorskip("triton")

import ling_edge
from ling_edge import host_memory
from ling_edge.engine import decoder
from ling_edge.engine.engine import Engine, Usage
from ling_edge.engine.sampling import Sampling
from ling_edge.format.folder import ModelFolder
from ling_edge.model.state import State
from ling_edge.offload import plan as planning
from ling_edge.offload.plan import Memory, make_plan
from ling_edge.progress import no_progress
from ling_edge.runtime import startup
from ling_edge.runtime.self_check import KernelFault
from ling_edge.runtime.startup import build_engine, checked, fit_engine
from tests.support.backends import ON_GPU, make_backend
from tests.support.command import ling

# A batch of experts activates the other experts' rows too, which the test backend has filled with NaN.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
PLENTY = Memory(2**34, 2**36)
PASSES = (range(40, 52), [7], range(100, 170), [9, 3])  # a short turn, a step, a long turn and a step with a draft


@pytest.fixture(scope="module")
def folder(quantized):
    """Layer 2's experts are fp8, so it has a cache of its own."""
    return ModelFolder(quantized("miniature", fp8_layers=frozenset({2})))


def backend():
    return make_backend("triton", wide_blocks=True)


def logits(engine):
    model = engine.model
    state = State(model.architecture, model.backend)
    return torch.cat([model.logits(model.forward(model.embed(t).to(model.backend.device), state)[-2:]) for t in PASSES])


@pytest.fixture(scope="module")
def resident(folder):
    return logits(build_engine(folder, backend(), make_plan(folder, PLENTY, 256)))


def caching(folder, cached, pinned):
    """Of the 32 experts of the two int4 layers."""
    plan = make_plan(folder, PLENTY, 256)
    return replace(
        plan, groups=(replace(plan.groups[0], cached=cached, pinned=pinned), replace(plan.groups[1], pinned=16))
    )


@pytest.mark.parametrize(
    ("cached", "pinned", "files"), [(16, 32, False), (24, 24, False), (16, 0, True), (32, 32, False)]
)
def test_logits_are_the_same_bits_with_any_cache_cold_and_warm(folder, resident, cached, pinned, files):
    for start in ("cold", "warm") if cached == 24 else ("cold",):
        with patch.object(planning.Plan, "resident", False):
            engine = build_engine(folder, backend(), caching(folder, cached, pinned), "miniature")
        cache = engine.model.offload.caches[0]
        assert (engine.model.needs_host, bool(cache.usage.any())) == (files, start == "warm")
        assert torch.equal(logits(engine), resident)
        engine.model.offload.save_usage()


def test_when_pinning_fails_part_way_that_is_said_once_and_the_logits_are_the_same(folder, resident, monkeypatch):
    plan = caching(folder, 16, 32)
    notices = []
    calls = count()
    pinned = host_memory.pinned
    monkeypatch.setattr(planning, "PIN_CHUNK", 5 * plan.groups[1].layout.record_bytes)
    monkeypatch.setattr(startup, "make_plan", lambda *_: plan)
    monkeypatch.setattr(host_memory, "pinned", lambda *request: pinned(*request) if 0 < next(calls) < 4 else None)
    engine = fit_engine(folder, partial(build_engine, folder, backend()), lambda: PLENTY, 256, notices.append)
    assert 0 < len(engine.model.offload.caches[0].store.host_slots) < 32
    assert sum("would pin no more" in notice for notice in notices) == 1
    assert torch.equal(logits(engine), resident)


def test_gpu_memory_that_shrinks_after_planning_gives_a_smaller_plan(folder):
    whole = make_plan(folder, PLENTY, 256)
    shrunk = backend()
    notices = []
    free = iter([PLENTY, PLENTY._replace(gpu=whole.gpu_bytes - whole.mtp_bytes - 100_000)])
    empty = shrunk.empty

    def taken(*shape, **options):
        shrunk.empty = empty
        raise torch.OutOfMemoryError

    shrunk.empty = taken
    with patch.object(startup, "_RETREAT", 1):
        engine = fit_engine(folder, partial(build_engine, folder, shrunk), lambda: next(free), 256, notices.append)
    assert 16 <= len(engine.model.offload.caches[0].pool) < 32 and "plan shrinks" in notices[0]


@pytest.mark.skipif(ON_GPU, reason="the GPU records real graphs")
def test_running_a_step_ahead_changes_no_reply_and_loses_no_reuse(quantized, monkeypatch):
    def conversation(model):
        first = model.chat("My name is Alice.", seed=1)
        later = [
            {"role": "user", "content": "My name is Alice."},
            first.message,
            {"role": "user", "content": "Count to 9."},
        ]
        cut = model.chat(later, seed=2, max_tokens=5)
        return [first, cut, model.chat(later, seed=3, top_k=0)]

    # Whether a step is a draft follows from the clock, and a draft queues nothing ahead.
    stepped = conversation(ling_edge.load(quantized("miniature"), drafts=False))
    monkeypatch.setattr(decoder.Decoder, "runs_ahead", True)
    ahead, drafted = (conversation(ling_edge.load(quantized("miniature"), drafts=on)) for on in (False, True))
    for replies in (ahead, drafted):
        assert [reply.message for reply in replies] == [reply.message for reply in stepped]
    assert ahead[1].usage.cached_tokens == stepped[1].usage.cached_tokens + 1  # the stop token


def test_a_reply_that_is_cut_off_saves_the_usage_outside_the_model(folder, tmp_path):
    engine = build_engine(folder, backend(), caching(folder, 16, 32), "miniature")
    before = set(folder.path.iterdir())
    reply = engine.generate([5], Sampling(), (), Usage())
    next(reply), next(reply), reply.close()
    assert len(list((tmp_path / "cache" / "usage").iterdir())) == 2 and set(folder.path.iterdir()) == before


@pytest.fixture
def card(monkeypatch):
    """`load` finds a GPU with 8 GB free, whose identity can be changed. The second list is for notices."""
    identity = ["a card"]
    notices = []
    real = startup.open_backend
    monkeypatch.setattr(startup, "open_backend", lambda name, *rest: real(name, *rest) if name == "cpu" else backend())
    monkeypatch.setattr(startup, "free_gpu_bytes", lambda: 8 * 10**9)
    monkeypatch.setattr(startup, "_gpu_identity", lambda: identity)
    return identity, notices


def test_the_first_start_checks_the_kernels_and_later_ones_do_not(folder, card, monkeypatch):
    identity, notices = card
    cap = replace(make_plan(folder, PLENTY, 256), mtp_bytes=0).gpu_bytes - 300_000
    load = partial(ling_edge.load, folder.path, context=256, gpu_memory=cap, notify=notices.append)
    assert load().engine.model.offload and notices == ["The GPU caches 38 of 48 experts, with a context of 256 tokens."]
    monkeypatch.setattr(Engine, "warm_up", lambda _: None)
    monkeypatch.setattr(startup, "check_kernels", lambda *_: 1 / 0)
    assert load().engine.model.offload
    identity.append("with a new driver")
    assert type(load().engine.model.backend).__name__ == "CpuBackend"
    assert notices[-1].startswith("Running on the CPU. The kernels did not run (division by zero)")
    monkeypatch.setattr(Engine, "warm_up", Mock(side_effect=[torch.OutOfMemoryError, None]))
    monkeypatch.setattr(startup, "check_kernels", lambda *_: [])
    monkeypatch.setattr(startup, "_RETREAT", 0.9999)
    assert load().engine.model.offload and "plan shrinks" in notices[-2]


def test_a_gpu_that_is_too_small_means_the_cpu_unless_a_limit_was_given(folder, card, monkeypatch):
    monkeypatch.setattr(startup, "free_gpu_bytes", lambda: 10**8)
    assert (
        "Alice" in ling_edge.load(folder.path, notify=card[1].append).chat("My name is Alice.", temperature=0).content
    )
    assert "needs at least" in card[1][0]
    with pytest.raises(ling_edge.LingEdgeError, match="needs at least"):
        ling_edge.load(folder.path, gpu_memory=10**8)


def test_the_check_notices_an_expert_that_was_not_written_back(folder):
    (cache, _) = build_engine(folder, backend(), caching(folder, 24, 24)).model.offload.caches
    assert cache.trial_errors() == 0
    cache._addresses.copy_(cache._addresses.roll(1))
    assert cache.trial_errors() == 2


@pytest.mark.parametrize("operation", ["linear", "kda", "attend", "feed_forward"])
def test_a_wrong_kernel_is_caught_at_the_start_and_by_doctor(quantized, monkeypatch, operation):
    model = ling_edge.load(quantized("miniature"), "cpu")
    kind = type(model.engine.model.backend)
    right = getattr(kind, operation)
    monkeypatch.setattr(kind, operation, lambda *arguments, **options: right(*arguments, **options) * 1.5)
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(KernelFault, match="wrong result"):
            checked(model.engine, model.folder, "a card", no_progress)
    result = ling("doctor", model.folder.path, "--device", "cpu")
    assert result.code == 1 and "FAILED" in result.out and "checks failed" in result.err


def test_doctor_checks_every_scheme():
    result = ling("doctor")
    assert result.code == 0 and "GB/s" in result.out and "FAILED" not in result.out
    assert all(f"{code} experts, decode" in result.out for code in ("int4-rotated", "int4-shifted", "int4", "fp8"))


def test_the_mtp_layer_runs_only_where_it_fits_beside_every_expert(folder):
    whole = make_plan(folder, PLENTY, 256)
    tight = make_plan(folder, PLENTY._replace(gpu=whole.gpu_bytes - 1), 256)
    assert tight.resident and whole.gpu_bytes - tight.gpu_bytes > sum(map(folder.size, folder.mtp_tensors()))
    assert [bool(build_engine(folder, backend(), plan).model.mtp) for plan in (whole, tight)] == [True, False]
