"""A whole model with its experts offloaded, on the GPU or under the interpreter where there is none."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import FP8, INT5, TRELLISES
from ling_edge.model.state import State
from ling_edge.offload import footprint
from ling_edge.offload.plan import Memory, Plan, make_plan
from ling_edge.runtime.startup import build_engine
from tests.support.backends import make_backend
from tests.support.passes import hidden_states
from tests.support.pinned_memory import PinnedMemory
from tests.support.sweep import sweep

PLENTY = Memory(2**34, 2**36)
PASSES = (range(40, 52), [7], range(100, 170), [9, 3])  # a short turn, a step, a long turn and a step with a draft


class OffloadingPlan(Plan):
    """Goes through the expert cache even if that has room for every expert."""

    resident = False


@pytest.fixture(scope="module")
def folder(quantized):
    """Layer 2's experts are fp8, so it has a cache of its own."""
    return ModelFolder(quantized("miniature", layer_experts=((2, FP8),)))


@pytest.fixture(scope="module")
def resident_logits(folder):
    return logits(build_engine(folder, backend(), make_plan(folder, PLENTY, 256)))


def backend():
    return make_backend("triton", wide_blocks=True)


def logits(engine, passes=PASSES):
    """Returns those of the last two tokens of each pass."""
    model = engine.model
    state = State.alone(model.architecture, model.backend, 256)
    rows = []
    for tokens in passes:
        rows.append(model.logits(hidden_states(model, tokens, state)[-2:]))
    return torch.cat(rows)


def caching(folder, cached, pinned):
    """Returns a plan that caches and pins so many of the 32 experts of the two int4 layers."""
    plan = make_plan(folder, PLENTY, 256)
    int4, fp8 = plan.groups
    groups = (replace(int4, cached=cached, pinned=pinned), replace(fp8, pinned=16))
    return OffloadingPlan(**vars(plan) | {"groups": groups})


@sweep(
    "experts, dense",
    [("int4", "int8"), ("trellis2", "int4-rotated"), ("trellis3", "int5")],
    quick=[("int4", "int8")],
)
def test_an_offloaded_prefill_and_step_give_the_same_bits(quantized, experts, dense):
    folder = ModelFolder(quantized("short-flash", experts=experts, dense=dense))
    plan = make_plan(folder, PLENTY, 256)
    passes = (range(40, 49), [7])
    offloaded = build_engine(folder, backend(), plan.caching(0.5, 1))
    slots_before = offloaded.model.offload.caches[0].slots.clone()
    assert torch.equal(logits(offloaded, passes), logits(build_engine(folder, backend(), plan), passes))
    assert not torch.equal(offloaded.model.offload.caches[0].slots, slots_before)  # the step had misses


@pytest.mark.slow
def test_layers_of_three_schemes_give_the_same_bits_from_caches_of_their_own(quantized):
    own = ((1, TRELLISES[2.25]), (3, INT5))
    folder = ModelFolder(quantized("miniature", dense="int6", layer_experts=own))
    plan = replace(make_plan(folder, PLENTY, 256), mtp_bytes=0)
    groups = tuple(replace(group, cached=8, pinned=16) for group in plan.groups)
    passes = (range(40, 49), [7], [9])
    offloaded = build_engine(folder, backend(), replace(plan, groups=groups))
    caches = offloaded.model.offload.caches
    assert len({cache.group.layout.used_bytes for cache in caches}) == 3
    assert torch.equal(logits(offloaded, passes), logits(build_engine(folder, backend(), plan), passes))
    assert not any(cache.misplaced(list(range(cache.group.experts))) for cache in caches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cached", "pinned", "reads_files", "starts"),
    [(16, 32, False, ["cold"]), (24, 24, False, ["cold", "warm"]), (16, 0, True, ["cold"]), (32, 32, False, ["cold"])],
)
def test_logits_are_the_same_bits_with_any_cache(folder, resident_logits, cached, pinned, reads_files, starts):
    for start in starts:
        engine = build_engine(folder, backend(), caching(folder, cached, pinned), "miniature")
        offload = engine.model.offload
        assert offload.reads_files == reads_files
        assert not engine.model.needs_host
        assert bool(offload.caches[0].usage.any()) == (start == "warm")
        assert torch.equal(logits(engine), resident_logits)
        offload.save_usage()


@pytest.mark.slow
def test_when_pinning_fails_part_way_the_logits_are_the_same(folder, resident_logits):
    """The int4 group's host slots come in chunks of a few. Pins fail for the embedding, and from the third chunk."""
    plan = caching(folder, 16, 32)
    chunk_bytes = 5 * plan.groups[1].layout.record_bytes
    plan = replace(plan, groups=tuple(replace(group, chunk_bytes=chunk_bytes) for group in plan.groups))
    granted = iter([True, False, True, True, True, True])  # the mailbox, embedding, outboxes, staging, and two chunks

    def allocate(*arguments, **options):
        if not next(granted, False):
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(*arguments, **options)

    with PinnedMemory(allocate):
        engine = build_engine(folder, backend(), plan)
    assert 0 < len(engine.model.offload.caches[0].store.host_slots) < 32
    assert torch.equal(logits(engine), resident_logits)


def test_a_reply_that_is_cut_off_saves_the_usage_outside_the_model(folder, tmp_path):
    engine = build_engine(folder, backend(), caching(folder, 16, 32), "miniature")
    files_before = set(folder.path.iterdir())
    reply = engine.generate([5], Sampling(), (), Usage(), extras=Extras(lead=1))
    next(reply)
    next(reply)
    reply.close()
    engine.call(tuple)
    assert len(list((tmp_path / "cache" / "usage").iterdir())) == 2
    assert set(folder.path.iterdir()) == files_before


def test_the_mtp_layer_never_pushes_resident_experts_out(folder):
    whole = make_plan(folder, PLENTY, 256)
    further_states = (whole.sequences - footprint.LEAST_SLOTS) * footprint.recurrent_bytes(folder.architecture)
    snug, tight = (
        make_plan(folder, PLENTY._replace(gpu=whole.gpu_bytes - further_states - less), 256) for less in (0, 1)
    )
    assert tight.resident
    assert (snug.sequences, snug.mtp_bytes) == (footprint.LEAST_SLOTS, whole.mtp_bytes)
    assert whole.mtp_bytes > sum(map(folder.size, folder.mtp_tensors()))
    assert build_engine(folder, backend(), whole).model.mtp
    assert not build_engine(folder, backend(), tight).model.mtp
