"""On the CPU, sequences take no more RAM than is free."""

import pytest

from ling_edge.engine.cache.ram import LEAST_TOKENS, token_bytes, working_bytes
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import ContextFull, Extras, Usage
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import PAGE
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from tests.support.backends import make_backend
from tests.support.ram import set_free_ram


@pytest.fixture
def engine(quantized):
    return Engine(Ling(ModelFolder(quantized("short-flash")), make_backend("cpu"), mtp=True), 65536)


def ram_for(engine, tokens):
    architecture = engine.architecture
    return working_bytes(architecture, engine.prefiller.chunk) + tokens * token_bytes(architecture, mtp=True)


def reply(engine, prompt, count, **extras):
    usage = Usage()
    list(engine.generate(prompt, Sampling(0, max_tokens=count), (), usage, extras=Extras(**extras)))
    return usage


def test_the_cost_of_a_token_is_what_the_pool_allocates(engine):
    allocated = engine.pool.page_bytes // PAGE + engine.pool.rotations[0].nbytes
    assert token_bytes(engine.architecture, mtp=True) == allocated


def test_a_prompt_that_would_not_fit_is_refused_before_it_waits(engine, monkeypatch):
    set_free_ram(monkeypatch, ram_for(engine, 10_000))
    assert len(engine.checked([5] * 9000, room=1)) == 9000
    with pytest.raises(ContextFull, match=r"10,001 tokens, and the free RAM holds about 9,\d{3}"):
        engine.generate([5] * 10_001, Sampling(), (), Usage())


def test_ram_that_goes_during_a_prompt_stops_it_and_a_short_one_still_runs(engine, monkeypatch):
    rows = []

    def take_ram(logits, tokens):
        rows.extend(tokens)
        set_free_ram(monkeypatch, 0)

    with pytest.raises(ContextFull, match="free RAM"):
        reply(engine, [5] * (LEAST_TOKENS + 1000), 1, on_logits=take_ram, prompt_logits=True)
    assert len(rows) == engine.prefiller.chunk
    assert reply(engine, [1, 2, 3], 5).new_tokens == 5


def test_a_reply_that_outgrows_ram_ends_as_at_a_full_context_and_what_was_read_stays_usable(engine, monkeypatch):
    engine.decoder.drafter = None
    prompt = [5] * (LEAST_TOKENS + 4 * PAGE - 14)
    text = list(prompt)
    usage = reply(engine, prompt, 100, on_logits=lambda _, new: text.extend(new) or set_free_ram(monkeypatch, 0))
    assert (usage.finish, usage.new_tokens) == ("length", 7)
    set_free_ram(monkeypatch, ram_for(engine, 4 * PAGE))
    assert reply(engine, text, 1).cached_tokens == len(text) - 1


def test_snapshots_do_not_take_the_last_of_the_ram(engine, monkeypatch):
    set_free_ram(monkeypatch, 0)
    for first in range(5):
        reply(engine, [first] * 20, 1)
    assert engine.scheduler.memory.prefix_cache.size() < 2.5 * engine.pool.state_bytes


def test_logits_that_would_not_fit_are_refused_at_once(miniature, monkeypatch):
    engine = miniature.engine
    set_free_ram(monkeypatch, ram_for(engine, 100))
    with pytest.raises(ContextFull, match=r"The logits of 200 tokens need .* at most \d\d tokens"):
        miniature.logits([5] * 200)
    assert len(miniature.logits([5] * 20)) == 20


def test_a_pass_beyond_a_states_room_is_refused(engine):
    model = engine.model
    with pytest.raises(ValueError, match="room"):
        model.forward(model.embed(range(11)), State.alone(model.architecture, model.backend, 10))
