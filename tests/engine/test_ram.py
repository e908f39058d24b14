"""On the CPU, a sequence takes no more RAM than is free, and the caches grow when they must."""

import pytest
import torch

from ling_edge.engine.engine import ContextFull, Engine, Usage
from ling_edge.engine.ram import LEAST_TOKENS, peak_token_bytes, token_bytes, working_bytes
from ling_edge.engine.sampling import Sampling
from ling_edge.format.folder import ModelFolder
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from tests.support.backends import make_backend
from tests.support.ram import set_free_ram

LONG = [5] * (LEAST_TOKENS + 1000)


@pytest.fixture
def engine(quantized):
    return Engine(Ling(ModelFolder(quantized("short-flash")), make_backend("cpu"), mtp=True), 65536)


def ram_for(engine, tokens):
    architecture = engine.architecture
    return working_bytes(architecture, engine.prefiller.chunk) + tokens * peak_token_bytes(architecture, mtp=True)


def reply(engine, prompt, count, progress=no_progress):
    usage = Usage()
    list(engine.generate(prompt, Sampling(0, max_tokens=count), (), usage, progress))
    return usage


def test_the_cost_of_a_token_is_what_the_caches_allocate(engine):
    allocated = sum(cache.entries[0].nbytes for cache in engine.state.caches.values())
    assert token_bytes(engine.architecture, mtp=True) == allocated


def test_a_prompt_that_would_not_fit_is_refused_before_the_caches_grow(engine, monkeypatch):
    capacity = engine.state.capacity
    set_free_ram(monkeypatch, ram_for(engine, 10_000))
    assert len(engine.checked([5] * 9000, room=1)) == 9000
    with pytest.raises(ContextFull, match=r"10,001 tokens, and the free RAM holds about 9,\d{3}"):
        engine.checked([5] * 10_001, room=1)
    with pytest.raises(ContextFull):
        reply(engine, [5] * 10_001, 1)
    assert engine.state.capacity == capacity


def test_ram_that_goes_during_a_prompt_stops_it_and_a_short_one_still_runs(engine, monkeypatch):
    with pytest.raises(ContextFull, match="free RAM"):
        reply(engine, LONG, 1, lambda *_: set_free_ram(monkeypatch, 0))
    assert engine.decoder.cached_length == engine.prefiller.chunk
    assert reply(engine, [1, 2, 3], 5).new_tokens == 5


def test_a_reply_that_outgrows_ram_ends_as_at_a_full_context_and_what_was_read_stays_usable(engine, monkeypatch):
    prompt = [5] * (LEAST_TOKENS + 250)

    def take_ram(stage, done, total):
        if done == total:
            set_free_ram(monkeypatch, 0)

    usage = reply(engine, prompt, 100, take_ram)
    assert (usage.finish, usage.new_tokens) == ("length", 6)
    assert reply(engine, prompt, 1).cached_tokens == len(prompt)


def test_snapshots_do_not_take_the_last_of_the_ram(engine, monkeypatch):
    set_free_ram(monkeypatch, 0)
    for first in range(5):
        reply(engine, [first] * 20, 1)
    assert engine.prefiller.prefix_cache.size() < 2.5 * engine.state.recurrent_state.nbytes


def test_logits_that_would_not_fit_are_refused_at_once(miniature, monkeypatch):
    engine = miniature.engine
    set_free_ram(monkeypatch, ram_for(engine, 100))
    with pytest.raises(ContextFull, match=r"The logits of 200 tokens need .* at most \d\d tokens"):
        miniature.logits([5] * 200)
    assert len(miniature.logits([5] * 20)) == 20


def test_a_pass_beyond_the_caches_makes_them_grow(engine):
    model = engine.model
    reserved = State(model.architecture, model.backend, 600, mtp=True)
    small = State(model.architecture, model.backend, mtp=True)
    for tokens in (range(245), range(8), [3], range(300)):
        x = model.embed(tokens)
        assert torch.equal(model.forward(x, small), model.forward(x, reserved))
        assert small.capacity >= int(small.position)


def test_on_a_device_the_length_is_known_without_reading_it(engine):
    """Reading a meta tensor raises."""
    backend = make_backend("reference")
    backend.device = torch.device("meta")
    state = State(engine.architecture, backend)
    state.advance(300)
    assert state.known_length() == 300
    state.restore(20, state.recurrent_state)
    state.advance(1)
    assert state.known_length() == 21
    state.reset()
    assert state.known_length() == 0
