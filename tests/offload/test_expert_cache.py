"""The cache's kernels and books, on records of random bytes."""

from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from ling_edge.format.experts import RecordLayout
from ling_edge.format.schemes import ROTATED
from ling_edge.offload import store, streamer
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.plan import ExpertGroup
from ling_edge.offload.streamer import Streamer
from tests.support.backends import ON_GPU, make_backend
from tests.support.lazy_streams import LazyStreams
from tools.cache_twin import CacheTwin, hit_rate, lru_hit_rate
from tools.routes import draw_routes

LAYERS = 3
EXPERTS = 32
ROUTES = 2
LEAST = 16
KEYS = LAYERS * EXPERTS
LAYOUT = RecordLayout(ROTATED, 128, 128)
RECORDS = torch.randint(256, (KEYS, LAYOUT.record_bytes), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
sizes = st.tuples(st.integers(LEAST, KEYS), st.integers(0, KEYS))


def make_cache(cached, pinned, usage_file=None):
    cache = ExpertCache(
        make_backend("triton"), ExpertGroup((0, 1, 2), LAYOUT, KEYS, ROUTES, cached, pinned), usage_file
    )
    cache.load(list(RECORDS.split(EXPERTS)))
    return cache


def draw(cache, tokens, among=EXPERTS):
    return torch.rand(tokens, among).topk(ROUTES).indices.int().to(cache.pool.device)


def check_books(cache):
    slots = cache.slots.cpu()
    host_slots = cache.host_slots.cpu()
    pool = cache.pool.cpu()
    assert sorted(slots[slots >= 0].tolist()) == list(range(len(pool)))
    assert sorted(host_slots[host_slots >= 0].tolist()) == list(range(len(cache.store.host_slots)))
    assert torch.equal(pool[slots[slots >= 0]], RECORDS[slots >= 0])
    assert all(
        torch.equal(cache.store.host_slots[host_slot], RECORDS[key])
        for key, host_slot in enumerate(host_slots.tolist())
        if host_slot >= 0
    )
    assert torch.equal(cache.priority.cpu().isfinite(), slots >= 0)
    assert cache.reads_files or ((slots >= 0) | (host_slots >= 0)).all()


@settings(max_examples=20)
@given(sizes, st.lists(st.tuples(st.integers(0, LAYERS - 1), st.integers(1, 8)), min_size=2, max_size=8), st.booleans())
def test_every_routed_expert_is_in_its_slot_and_the_books_agree(size, steps, reverse):
    torch.manual_seed(len(steps))
    cache = make_cache(*size)
    cache._backend.reverse = reverse
    check_books(cache)
    for layer, tokens in steps:
        cache.fetch(layer, experts := draw(cache, tokens))
        assert (cache.slots[layer * EXPERTS + experts] >= 0).all()
        check_books(cache)


def test_when_the_gpu_and_ram_together_hold_the_experts_the_files_are_not_read():
    cache = make_cache(60, KEYS - 60 + LEAST)
    homeless = cache.host_slots < 0
    cache.store._files = None
    for step in range(12):
        cache.fetch(step % LAYERS, draw(cache, 8))
    assert not cache.reads_files and not torch.equal(homeless, cache.host_slots < 0)
    check_books(cache)


def test_the_kernel_evicts_as_its_twin_does():
    cache = make_cache(30, KEYS)
    twin = CacheTwin(LAYERS, EXPERTS, 30)
    for token in draw_routes(25, LAYERS, 0, EXPERTS, ROUTES):
        for layer, chosen in enumerate(token):
            cache.fetch(layer, torch.from_numpy(chosen)[None].to(cache.pool.device))
            assert int(cache.jobs[0]) == twin.fetch(layer, chosen)
            assert (cache.slots >= 0).tolist() == twin.cached.tolist()


@pytest.mark.parametrize("fraction", [0.01, 1 / 64, 0.02, 0.04, 0.08, 0.125, 0.25, 0.4, 0.7])
def test_it_hits_at_least_as_often_as_lru(fraction):
    case = draw_routes(700, 6, seed=21), 512, round(fraction * 6 * 512), 200
    assert hit_rate(*case) >= lru_hit_rate(*case)


@pytest.mark.parametrize("first", [2**31, 2**32])
def test_slots_past_two_and_four_gigabytes(first):
    cache = make_cache(40, KEYS - 40 + LEAST)
    skipped = first // LAYOUT.record_bytes + 1
    far = torch.empty(skipped + 40, LAYOUT.record_bytes, dtype=torch.uint8, device=cache.pool.device)
    far[skipped:], cache.pool = cache.pool, far  # the rest is never touched, so it takes no memory
    cache.slots += skipped * (cache.slots >= 0)
    for layer in range(LAYERS):
        cache.fetch(layer, draw(cache, 8))
    cache.slots -= skipped * (cache.slots >= 0)
    cache.pool = far[skipped:]
    check_books(cache)


@pytest.mark.parametrize("launches", [0, 1, 2])
def test_an_interrupted_fetch_is_made_good(launches):
    cache = make_cache(24, 60)
    left = iter(range(launches))
    launch = cache._backend.launch

    def interrupting(*arguments, **options):
        if next(left, None) is None:
            raise KeyboardInterrupt
        launch(*arguments, **options)

    with (
        patch.object(cache._backend, "launch", interrupting),
        patch.object(cache.store, "send", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        cache.fetch(1, draw(cache, 8))
    cache.fetch(0, draw(cache, 1))
    check_books(cache)


def test_the_next_start_caches_what_was_used(tmp_path):
    cache = make_cache(LEAST, KEYS, tmp_path / "usage")
    favourites = [2 * EXPERTS + 30, 2 * EXPERTS + 31]
    assert (cache.slots[favourites] < 0).all()
    cache.fetch(2, torch.tensor([[30, 31]], dtype=torch.int32, device=cache.pool.device))
    cache.save_usage()
    check_books(warm := make_cache(LEAST, KEYS, tmp_path / "usage"))
    assert (warm.slots[favourites] >= 0).all()
    (tmp_path / "usage").write_bytes(b"damaged")
    assert (make_cache(LEAST, KEYS, tmp_path / "usage").slots[favourites] < 0).all()
    make_cache(LEAST, KEYS, tmp_path / "usage" / "under a file").save_usage()


def run_prefill(source, cache, tokens, queue, stop_at=None):
    """Each batch queues a check that its routed experts lie in their slots, as a kernel would find them."""
    for layer in range(LAYERS):
        experts = draw(cache, tokens)
        edge = 0
        for slots, first, end in source.batches(layer, experts):
            if layer == stop_at:
                raise KeyboardInterrupt
            own = experts[(first <= experts) & (experts < end)].long()

            def compute(slots=slots, own=own, layer=layer):
                assert (slots[own] >= 0).all()
                assert np.array_equal(
                    cache.pool[slots[own]].numpy(force=True), RECORDS[[layer * EXPERTS + e for e in own.tolist()]]
                )

            queue(compute)
            assert first == edge
            edge = end
        assert edge == EXPERTS


@pytest.mark.skipif(ON_GPU, reason="a GPU has real streams")
@settings(max_examples=120)
@given(
    sizes,
    st.lists(st.tuples(st.sampled_from([9, 300]), st.sampled_from([None, None, 0, 1])), min_size=1, max_size=3),
    st.integers(0, 99),
)
def test_a_prefill_finds_its_experts_in_any_order_of_streams_and_leaves_the_cache_as_it_was(size, passes, seed):
    torch.manual_seed(seed)
    with (
        LazyStreams(seed) as lazy,
        patch.object(store, "streams", lambda _: lazy),
        patch.object(streamer, "streams", lambda _: lazy),
    ):
        cache = make_cache(*size)
        source = Streamer(cache)
        before = [cache.slots.clone(), cache.usage.clone()]
        for tokens, stop_at in passes:
            with suppress(KeyboardInterrupt):
                run_prefill(source, cache, tokens, lazy.queue, stop_at)
        source.give_back()
        check_books(cache)  # waits for the main stream alone
        lazy.synchronize()
    check_books(cache)
    assert all(map(torch.equal, before, (cache.slots, cache.usage)))


def test_a_short_turn_moves_only_its_routed_experts_and_a_long_one_runs_a_layer_ahead():
    cache = make_cache(80, KEYS)
    moved = []
    source = Streamer(cache)
    send = cache.store.send
    cache.store.send = lambda transfers, pool: moved.extend(t.key for t in transfers) or send(transfers, pool)
    list(source.batches(0, torch.tensor([[31, 30]] * 9, dtype=torch.int32)))
    assert moved == [30, 31]
    list(source.batches(0, draw(cache, 300)))
    assert max(moved) >= EXPERTS
