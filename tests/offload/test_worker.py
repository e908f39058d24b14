"""The Triton kernels against the real worker threads: on the GPU, or under the interpreter where there is none."""

import gc
import random
import threading
import time
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.kernels.cuda import cache as cache_kernels
from ling_edge.kernels.cuda import handoff as handoff_kernels
from ling_edge.kernels.cuda import matvec
from ling_edge.model.batch import Rows
from ling_edge.offload.host import worker
from ling_edge.offload.host.mailbox import Stalled
from tests.support.backends import ON_GPU, relative_error
from tests.support.hostile_triton import HostileBackend
from tests.support.offloaded import KEYS, PINNINGS, narrow_model, offloaded_engine, resident_engine
from tests.support.sweep import sweep

CPU_LIMIT = 3e-2  # of a block through int8 activations, as in the parity tests
SHORT_PATIENCE = 200_000 if ON_GPU else 300  # polls


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    """More threads than the tests have cores, so that each is stopped at any point."""
    monkeypatch.setattr(worker, "most_threads", lambda: 3)
    monkeypatch.setattr(worker.scheduler, "free_threads", lambda: 3)
    monkeypatch.setattr(worker, "_IDLE_POLLS", 20_000)


@pytest.fixture
def random_delays(monkeypatch):
    """Holds each thread up as it wakes. They sleep after a fraction of a millisecond, so that is most requests."""
    serve = worker._compiled
    delays = random.Random(0)

    def late(*arguments):
        time.sleep(delays.choice([0, 0, 0.002, 0.02]))
        serve(*arguments)

    monkeypatch.setattr(worker, "_compiled", late)


def added(engine, layer, x):
    x = x.to(engine.model.backend.device)
    return (engine.model.layers[layer][1](x) - x).cpu()


def inputs(tokens):
    return torch.randn(tokens, 128) / 16


def check_cache(engine):
    engine.model.settle()
    (cache,) = engine.model.offload.caches
    assert not cache.misplaced(list(range(cache.group.experts)))
    assert torch.equal(cache.priority.isfinite(), cache.slots >= 0)


def reply(engine, prompt=(5,), **options):
    return list(engine.generate(prompt, Sampling(**{"temperature": 0, "max_tokens": 3} | options), (), Usage()))


def be_impatient(engine):
    handoff = engine.model.offload.handoff
    handoff.patience = SHORT_PATIENCE
    assert handoff.recover()


@sweep(
    "experts, pinning",
    [*product(["int4"], PINNINGS), ("trellis2", "files"), ("trellis3", "partly pinned")],
    quick=[("int4", "partly pinned")],
)
def test_every_share_gives_the_blocks_result_under_random_delays(random_delays, experts, pinning):
    weights = narrow_model(experts)
    resident = resident_engine(weights)
    engine = offloaded_engine(weights, pinning, cached=20)
    offload = engine.model.offload
    (cache,) = offload.caches
    for step, (share, tokens) in enumerate([(0, 2), (1, 2), (0.25, 3), (0.5, 2), (0.75, 1), (0, 1)]):
        x = inputs(tokens)
        offload.handoff.set_share(share)
        before = cache.slots.clone()
        found = added(engine, step % 2, x)
        expected = added(resident, step % 2, x)
        assert torch.equal(found, expected) if share == 0 else relative_error(found, expected) < CPU_LIMIT
        if share == 1:
            assert torch.equal(cache.slots, before)
            assert not torch.equal(found, expected)  # so the CPU did compute
    assert not offload.handoff.stalled
    check_cache(engine)


def test_the_worker_takes_its_share_of_the_misses_and_leaves_those_of_most_merit():
    engine = offloaded_engine(narrow_model(), "pinned")
    offload = engine.model.offload
    (cache,) = offload.caches
    block = engine.model.layers[0][1]
    routes = block.backend.route(inputs(3).to(cache.pool.device), block.norm, *block.routing)
    routes.experts.copy_(torch.tensor([[20, 21], [22, 20], [0, 23]]))  # 0 is cached, and 20 has two tokens
    cache.merits[23] = 0.5
    offload.handoff.set_share(0.5)
    block.routing[1].supply.fetch(routes)
    assert (cache.slots[20:24] >= 0).tolist() == [True, False, False, True]
    assert (routes.weights == 0).tolist() == [[False, True], [True, False], [False, False]]


@sweep("experts, pinning", [("int4", "written back"), ("trellis2", "files"), ("trellis3", "pinned")], quick=[])
def test_a_short_turn_is_shared_too(experts, pinning):
    weights = narrow_model(experts)
    engine = offloaded_engine(weights, pinning, cached=20)
    offload = engine.model.offload
    x = inputs(9)
    expected = added(resident_engine(weights), 1, x)
    offload.allow_sharing(True)
    for offload.cpu_share.fixed in (0.5, 1):
        assert 0 < relative_error(added(engine, 1, x), expected) < CPU_LIMIT
    check_cache(engine)


class Interrupted(HostileBackend):
    """Raises KeyboardInterrupt in the place of the next launch of `kernel`."""

    kernel = None

    def launch(self, kernel, *arguments, **settings):
        if kernel is self.kernel:
            self.kernel = None
            raise KeyboardInterrupt
        super().launch(kernel, *arguments, **settings)


@sweep("experts", ["int4", "trellis2", "trellis3"], quick=[])
def test_a_cancel_at_any_launch_leaves_the_next_step_right(random_delays, experts):
    weights = narrow_model(experts)
    backend = Interrupted(wide_blocks=True)
    engine = offloaded_engine(weights, "partly pinned", backend=backend)
    engine.model.offload.handoff.set_share(0.5)
    x = inputs(1)
    expected = added(resident_engine(weights), 1, x)
    for backend.kernel in (cache_kernels.assign, cache_kernels.fill, matvec.gate_up, handoff_kernels.collect):
        with pytest.raises(KeyboardInterrupt):
            added(engine, 0, inputs(2))
        assert relative_error(added(engine, 1, x), expected) < CPU_LIMIT
    check_cache(engine)


@sweep("experts, pinning", [("int4", "files"), ("trellis2", "pinned"), ("trellis3", "files")], quick=[])
def test_a_killed_worker_gives_an_error_and_then_the_same_reply_without_it(experts, pinning):
    weights = narrow_model(experts)
    engine = offloaded_engine(weights, pinning)
    offload = engine.model.offload
    offload.cpu_share.fixed = 1
    tokens = engine.generate([5], Sampling(0, max_tokens=40), (), Usage())
    next(tokens)
    be_impatient(engine)
    offload.handoff.worker.stop()
    with pytest.raises(Stalled, match="slower"):
        next(tokens)
    assert engine.model.needs_host == (pinning == "files")
    assert reply(engine, max_tokens=2) == reply(resident_engine(weights), max_tokens=2)
    check_cache(engine)


@pytest.mark.slow
def test_a_starved_worker_gives_an_error_and_serves_the_next_reply(monkeypatch):
    weights = narrow_model()
    engine = offloaded_engine(weights)
    handoff = engine.model.offload.handoff
    serve = worker._compiled
    stalled = handoff.mailbox.stalled.numpy()

    def starved(*arguments):
        while worker._compiled is starved and not stalled[0]:
            time.sleep(0.01)
        serve(*arguments)

    be_impatient(engine)
    monkeypatch.setattr(worker, "_compiled", starved)
    time.sleep(0.2)  # until its threads sleep
    with pytest.raises(Stalled, match=r"Ask again\.$"):
        reply(engine)
    monkeypatch.setattr(worker, "_compiled", serve)
    handoff.patience *= 10_000
    assert handoff.recover()
    assert reply(engine, seed=1, max_tokens=2) == reply(resident_engine(weights), max_tokens=2)
    assert engine.model.offload.handoff is handoff
    check_cache(engine)


@pytest.mark.slow
def test_a_seed_keeps_the_exact_path_and_reuses_nothing_from_a_shared_step():
    weights = narrow_model()
    engine = offloaded_engine(weights, "pinned")
    resident = resident_engine(weights)
    engine.model.offload.cpu_share.fixed = 1
    first = reply(engine, max_tokens=2)
    reply(resident, max_tokens=2)
    assert not torch.equal(engine.pool.states[0], resident.pool.states[0])
    resident.forget()
    reply(resident, max_tokens=1)  # the prompt had no share, so both reuse that much
    for each in (engine, resident):
        reply(each, [5, *first], seed=3, max_tokens=2)
    assert torch.equal(engine.pool.states[0], resident.pool.states[0])


@pytest.mark.slow
def test_the_mtp_layers_experts_come_from_the_cache_and_a_prefill_from_lent_slots():
    weights = narrow_model(mtp=True)
    engine = offloaded_engine(weights, "written back", cached=20, lent=12)
    resident = resident_engine(weights)
    (cache,) = engine.model.offload.caches
    guesses = []
    for each in (engine, resident):
        last = reply(each, range(9), seed=0, max_tokens=1)[-1]
        if each is engine:
            assert each.model.offload.streamers[0]._vacated > 0
        guesses.append(each.decoder.passes.guess(last, Rows(0, 9), Sampler(Sampling(0), each.bias, (), 2), 1, 1))
    assert guesses[0] == guesses[1]
    assert torch.equal(engine.pool.states[0], resident.pool.states[0])
    assert cache.usage[:, KEYS:].any()
    check_cache(engine)


def test_an_idle_worker_sleeps_and_ends_with_its_model():
    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "ling-edge worker"}

    others = workers()
    engine = offloaded_engine(narrow_model())
    threads = workers() - others
    engine.model.settle()

    def are_asleep():
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(0.1)
        return sum(map(time.clock_gettime, clocks)) - before < 0.0005

    assert len(threads) == 3
    assert any(are_asleep() for _ in range(50))
    del engine
    gc.collect()
    assert not workers() & threads
