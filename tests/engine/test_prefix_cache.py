"""Later prompts reuse what earlier ones have read, and get the logits of a cold run."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ling_edge.engine.engine import Engine, Extras, Usage
from ling_edge.engine.prefix_cache import Spacing
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.spares import Spares
from ling_edge.format.folder import ModelFolder
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from tests.support.backends import make_backend, mean_kl

# Which earlier text a prompt goes on from, where it cuts that, its new tokens, and the chunk at which it is stopped.
TURN = st.tuples(st.integers(0, 20), st.floats(0, 1), st.integers(0, 60), st.sampled_from([None, None, None, 0, 1]))
CHUNK = 32


def user(text):
    return {"role": "user", "content": text}


def reply_and_logits(engine, prompt, progress=no_progress):
    seen = []
    extras = Extras(range(7, len(prompt), 19), on_logits=lambda logits, _: seen.append(logits.clone()))
    tokens = list(engine.generate(prompt, Sampling(0, max_tokens=3), (), Usage(), progress, extras))
    return tokens, torch.cat(seen)


def check_history(model, turns, budget):
    engine = Engine(model, 1024, CHUNK, spacing=Spacing(least_gap=1, interval=40, on_path=3))
    prefix_cache = engine.prefiller.prefix_cache
    prefix_cache.budget = budget
    texts = [[1]]
    for earlier, cut, more, stop_at in turns:
        text = texts[-1 - earlier % len(texts)]
        prompt = text[: max(1, round(2 * cut * len(text)))] + torch.randint(2000, (more,)).tolist()

        def interrupt(stage, done, total, stop_at=stop_at):
            if stop_at is not None and done >= CHUNK * stop_at:
                raise KeyboardInterrupt

        try:
            tokens, logits = reply_and_logits(engine, prompt, interrupt)
        except KeyboardInterrupt:
            texts.append(prompt)
            continue
        cold = Engine(model, 1024)
        _, expected = reply_and_logits(cold, prompt)
        assert mean_kl(logits, expected) < 1e-6
        for layer, cache in engine.state.caches.items():  # the MTP layer's too
            rows = slice(1, len(prompt))
            torch.testing.assert_close(cache.entries[rows], cold.state.caches[layer].entries[rows], atol=2e-3, rtol=0)
        assert prefix_cache.size() <= max(budget, engine.state.recurrent_state.nbytes + 100_000)
        texts.append(prompt + tokens)


@pytest.mark.parametrize("examples", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_any_history_of_prompts_gives_a_cold_runs_logits_and_caches(quantized, examples):
    """Each prompt goes on from an earlier text or from a cut in it, and some are interrupted between chunks."""
    model = Ling(ModelFolder(quantized("flash", experts="fp8", dense="bf16")), make_backend("cpu"), mtp=True)

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.lists(TURN, min_size=4, max_size=9), st.sampled_from([0, 5_000_000, 10**9]))
    def check(turns, budget):
        check_history(model, turns, budget)

    check()


def new_tokens_read(model, messages):
    usage = model.chat(messages, temperature=0, max_tokens=40).usage
    return usage.prompt_tokens - usage.cached_tokens


def test_edits_retries_and_other_conversations_read_only_what_is_new(miniature):
    def length(messages):
        return len(miniature.files.encode_conversation(messages, (), True))

    system = {"role": "system", "content": "You are a helpful assistant. " * 10}
    chats = [[system, user(f"My name is {name}. " * 8)] for name in ("Alice", "Bob", "Carol")]
    for number, messages in enumerate(chats):
        shared = length([system]) - 8 if number else 0
        assert new_tokens_read(miniature, messages) <= length(messages) - shared
    for turn in range(4):
        for messages in chats:
            before = length(messages)
            messages += [{"role": "assistant", "content": "Nice to meet you! " * 5}, user(f"What is {turn} + 1? " * 4)]
            assert new_tokens_read(miniature, messages) == length(messages) - before
    for messages in chats:
        assert new_tokens_read(miniature, messages) == 0
        edited = [*messages[:-1], user("Hello")]
        assert new_tokens_read(miniature, edited) <= length(edited) - length(messages[:-1]) + 8


def test_a_reply_is_kept_while_another_conversation_runs(miniature):
    first = miniature.chat("Count to 10.", temperature=0)
    miniature.chat("Hello")
    usage = miniature.chat([user("Count to 10."), first.message, user("Hello")], temperature=0).usage
    assert usage.cached_tokens >= first.usage.prompt_tokens + first.usage.new_tokens


def test_a_long_conversation_keeps_few_states_and_no_second_copy_of_its_latents(miniature):
    messages = []
    for turn in range(30):
        messages += [user(f"What is {turn % 9} + 1?")]
        messages += [{"role": "assistant", "content": miniature.chat(messages, temperature=0).content}]
    assert miniature.engine.prefiller.prefix_cache.size() < 10.5 * miniature.engine.state.recurrent_state.nbytes


def test_nan_in_a_kept_state_does_not_reach_the_next_turn(miniature):
    turn = [user("My name is Alice."), miniature.chat("My name is Alice.").message, user("What is my name?")]
    miniature.engine.state.recurrent_state.fill_(torch.nan)
    miniature.engine.prefiller.prefix_cache.tip.recurrent_state.fill_(torch.nan)
    assert miniature.chat(turn, temperature=0).content == "Your name is Alice."


def test_quick_turns_fill_no_more_than_two_spare_states(monkeypatch):
    """Each refill comes while the first is still faulting its pages in."""
    spares = Spares(8)
    fills = []
    full = np.full

    def slowly(size, *given):
        if size != 8:  # an earlier test's engine can refill at any time, from its thread or when it is collected
            return full(size, *given)
        fills.append(given)
        if len(fills) == 1:
            for _ in range(5):
                spares.refill()
        return np.zeros(8, np.float32)

    monkeypatch.setattr("_thread.start_new_thread", lambda work, arguments: work(*arguments))
    monkeypatch.setattr(np, "full", slowly)
    spares.refill()
    assert len(fills) == 2 and [len(spares.take()) for _ in range(3)] == [8] * 3
    spares.refill()
    assert len(fills) == 4


def test_only_a_generation_with_the_same_salt_reuses_a_prompt(miniature):
    def reused(salt):
        usage = Usage()
        list(miniature.engine.generate(range(40), Sampling(0, max_tokens=2), (), usage, extras=Extras(cache_salt=salt)))
        return usage.cached_tokens

    assert [reused(salt) for salt in ("a", "b", "", "a", "b")] == [0, 0, 0, 40, 40]
