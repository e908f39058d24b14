"""What the full-size models allocate and launch under a plan. They run on the meta device, which has only shapes."""

import weakref
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from ling_edge.engine.engine import Engine
from ling_edge.engine.passes import Draw
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.format.schemes import INT4, INT5, INT6, INT8, ROTATED, TRELLISES
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.cuda.launching.arena import Arena
from ling_edge.kernels.interface import ExpertBatch
from ling_edge.model.batch import Rows
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload import footprint
from ling_edge.offload.experts import OffloadedExperts
from ling_edge.offload.plan import Memory, make_plan
from ling_edge.offload.streamer import Streamer
from ling_edge.quant.recipe import Recipe
from tests.offload.test_plan import GB, full_size
from tests.support.pinned_memory import PinnedMemory
from tests.support.ram import set_free_ram
from tests.support.sweep import sweep
from tools.configs import build_config
from tools.random_model import RandomModel

RECIPES = {
    "default": Recipe(INT4, INT6),
    "2 bits": Recipe(TRELLISES[2], ROTATED),
    "3 bits": Recipe(TRELLISES[3], INT5),
    "mixed": Recipe(TRELLISES[3.75], INT6, layer_experts=((3, ROTATED), (4, ROTATED), (7, INT5))),
}


def storage_id(tensor):
    return tensor.untyped_storage()._cdata


def new_tensors(inputs, outputs):
    """Returns those of an operation's outputs that are not views of its inputs."""
    known = {storage_id(value) for value in tree_leaves(inputs) if isinstance(value, torch.Tensor)}
    tensors = [value for value in tree_leaves(outputs) if isinstance(value, torch.Tensor)]
    return [tensor for tensor in tensors if storage_id(tensor) not in known]


class Allocations(TorchDispatchMode):
    """Counts the bytes that are alive on the meta device, and their peak."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        for tensor in new_tensors(args, out):
            if tensor.is_meta:
                storage = tensor.untyped_storage()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return out

    def _free(self, size):
        self.live -= size


class Trace(TorchDispatchMode):
    """Lists torch's operations that would be launches on a GPU, and keeps the scratch tensors that any of them make."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self._scratch = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self._scratch |= {storage_id(tensor): tensor for tensor in new_tensors(args, out)}
        if not (func.is_view or "empty" in func.__name__):
            self.launches.append((func.__name__, *args))
        return out

    def arguments(self):
        """Describes each. A graph keeps its scratch in place, so that goes by its number and not by its address."""
        numbers = {storage: number for number, storage in enumerate(self._scratch)}

        def describe(value):
            if not isinstance(value, torch.Tensor):
                return value
            if value.is_cpu:  # the host uploads its tables before a replay
                return value.shape
            storage = storage_id(value)
            return numbers.get(storage, storage), value.storage_offset(), value.shape

        return list(map(describe, tree_leaves(self.launches)))


class MetaBackend(CudaBackend):
    """Adds each launch to `launches`, and does not run it."""

    launches = None

    def launch(self, kernel, grid, *arguments, **settings):
        if self.launches is not None:
            self.launches.append((kernel.__name__, grid, *arguments, *settings.items()))


class TwoBatches:
    """Serves every prefill two batches of experts. The real supply reads the routes, which meta tensors forbid."""

    def __init__(self, bank):
        self.fetch = bank.supply.fetch
        self.add_shared = bank.supply.add_shared
        self._slots = bank.slots

    def batches(self, *_):
        return [ExpertBatch(self._slots, 0, 64), ExpertBatch(self._slots, 64, 128)]


class CountingArena(Arena):
    """Places buffers as the real one does. Meta storage cannot be sliced, so each is a tensor that is not counted."""

    def _view(self, start, size):
        with _disable_current_modes():
            return torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()


@pytest.fixture(autouse=True)
def lending_without_tables(monkeypatch):
    """Choosing the slots to vacate reads the slot tables, which meta tensors forbid."""

    def vacate(streamer, size):
        return streamer.cache.pool.flatten()[: min(size, streamer.lent_bytes)]

    monkeypatch.setattr("ling_edge.offload.experts.Arena", CountingArena)
    monkeypatch.setattr(Streamer, "vacate", vacate)


def meta_engine(weights, plan):
    """Makes the allocations of a start under the plan, and loads no expert."""
    backend = MetaBackend(torch.device("meta"))
    offload = None
    if not plan.resident:
        offload = OffloadedExperts(weights, backend, plan)
        offload.banks = {layer: replace(bank, supply=TwoBatches(bank)) for layer, bank in offload.banks.items()}
    model = Ling(weights, backend, offload=offload, mtp=bool(plan.mtp_bytes))
    with PinnedMemory(lambda *_, **__: weights.tensors["embedding"]):
        model.pin_embedding()
    return Engine(model, plan.context, plan.prefill_chunk, plan.sequences)


def prefill(engine, tokens, marks=()):
    state = State(engine.pool, engine.model.backend, slot=0)
    state.marks = dict(zip(marks, engine.pool.states[1:], strict=False))
    return engine.model.forward(engine.model.embed([0] * tokens).to("meta"), state)


def step(engine, sampler=None):
    """Makes the launches of a decode pass over two sequences, and of its draws."""
    passes = engine.decoder.passes
    scored = passes.score([Rows(0, 10), Rows(1, 20)])
    sampler = sampler or Sampler(Sampling(), engine.bias, (), 1)
    passes.draw([Draw(row[None], sampler, 0) for row in scored.scores])


CAPS = [("tiny", 4), ("tiny", 8), *(("flash", cap) for cap in (8, 12, 16, 24, 32, 80))]
CASES = [(*case, "default") for case in CAPS]
CASES += [("flash", 8, "2 bits"), ("flash", 12, "3 bits"), ("flash", 16, "mixed")]


@sweep("model, cap, recipe", CASES, quick=[("tiny", 4, "default")])
def test_the_allocations_match_the_plan_and_stay_under_the_cap(monkeypatch, model, cap, recipe):
    set_free_ram(monkeypatch, 128 * GB)
    weights = RandomModel(build_config(model), RECIPES[recipe], "meta", mtp=True)
    plan = make_plan(weights, Memory(cap * GB, 128 * GB), 32768)
    assert plan.gpu_bytes <= cap * GB
    assert plan.resident or plan.gpu_bytes > 0.999 * cap * GB
    assert plan.resident == (cap >= {"tiny": 8, "flash": 80}[model])
    with Allocations() as allocations:
        engine = meta_engine(weights, plan)
        allocations.peak = allocations.live
        earlier_chunk = prefill(engine, plan.prefill_chunk)
        prefill(engine, plan.prefill_chunk, marks=range(20, 23))
        del earlier_chunk
        for _ in engine.logits_here([0] * plan.prefill_chunk):
            pass
        step(engine)
    # The weights are on the meta device already, so loading them has allocated nothing.
    running = weights.running_tensors() + (weights.mtp_tensors() if plan.mtp_bytes else [])
    loaded = [name for name in running if plan.resident or "experts" not in name]
    peak = allocations.peak + sum(weights.tensors[name].nbytes for name in loaded)
    planned = plan.gpu_bytes - footprint.RUNTIME_BYTES
    assert planned - 0.8 * GB < peak < planned - 0.1 * GB  # the rest is for the allocator


def test_a_centred_heads_logits_fit_the_working_memory_of_the_shortest_chunk():
    weights = RandomModel(build_config("tiny", layers=4), RECIPES["default"], "meta")
    engine = Engine(Ling(weights, MetaBackend(torch.device("meta"))), 512, 512)
    with Allocations() as allocations:
        for _ in engine.logits_here([0] * 512):
            pass
    assert allocations.peak < footprint.working_bytes(weights.architecture, 512)


@sweep("model, cap", [("tiny", 4), ("tiny", 8), ("flash", 24), ("flash", 80)], quick=[("tiny", 4)])
def test_a_decode_step_reads_nothing_back_and_repeats_its_launches_and_addresses(model, cap):
    weights = full_size(model)
    engine = meta_engine(weights, make_plan(weights, Memory(cap * GB, 128 * GB), 32768))
    with pytest.raises((RuntimeError, NotImplementedError)):  # so any read by the host would fail this test
        int(engine.decoder.passes.tokens[0])

    def step_after(prompt_tokens):
        prefill(engine, prompt_tokens)
        with Trace() as trace:
            engine.model.backend.launches = trace.launches
            step(engine, sampler)
        engine.model.backend.launches = None
        return trace

    sampler = Sampler(Sampling(), engine.bias, (), 1)
    step(engine)  # which makes the pass's tables
    early = step_after(10)
    late = step_after(5000)
    assert early.arguments() == late.arguments()
    assert not engine.model.needs_host
    assert 7 < len(late.launches) / len(engine.model.layers) <= 13


@sweep("recipe, cached", product(RECIPES, [1, 0.5]), quick=[("3 bits", 1)])
def test_rotation_adds_no_launch_to_a_decode_step(recipe, cached):
    def launches(recipe):
        weights = RandomModel(build_config("tiny", layers=8), recipe, "meta")
        engine = meta_engine(weights, make_plan(weights, Memory(80 * GB, 128 * GB), 256).caching(cached, 1))
        with Trace() as trace:
            engine.model.backend.launches = trace.launches
            step(engine)
        return [name for name, *_ in trace.launches]

    unrotated = launches(Recipe(INT4, INT8, from_int4=True))
    assert unrotated.count("gate_up") == 8
    assert launches(RECIPES[recipe]) == unrotated
