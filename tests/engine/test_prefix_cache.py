"""Later prompts reuse what earlier ones have read, and get the logits of a cold run."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ling_edge.engine.cache.prefix_cache import Spacing
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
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


def last_entries(engine):
    """Returns the rows of every cache in the newest snapshot. The MTP layer's lacks the last one."""
    snapshot = engine.scheduler.memory.prefix_cache.snapshots[-1]
    return torch.cat([engine.pool.read_page(page.index) for page in snapshot.pages], 1)[:, : len(snapshot.tokens) - 1]


def check_history(model, turns, budget):
    engine = Engine(model, 1024, CHUNK, spacing=Spacing(least_gap=1, interval=40, on_path=3))
    prefix_cache = engine.scheduler.memory.prefix_cache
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
        torch.testing.assert_close(last_entries(engine), last_entries(cold), atol=2e-3, rtol=0)
        assert prefix_cache.size() <= max(budget, engine.pool.state_bytes + 100_000)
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
    pool = miniature.engine.pool  # a snapshot has its last page to itself
    assert miniature.engine.scheduler.memory.prefix_cache.size() < 10.5 * (pool.state_bytes + pool.page_bytes)
    assert len(miniature.engine.scheduler.memory.prefix_cache.snapshots) == 10


def test_a_reply_that_its_conversation_has_replaced_is_not_kept(miniature):
    prompt = list(range(40))
    for turn in (prompt, [*prompt, 7, 7]):
        list(miniature.engine.generate(turn, Sampling(0, max_tokens=5), (), Usage()))
    assert sorted(len(each.tokens) for each in miniature.engine.scheduler.memory.prefix_cache.snapshots) == [40, 42, 46]


def test_nan_in_a_kept_state_does_not_reach_the_next_turn(miniature):
    turn = [user("My name is Alice."), miniature.chat("My name is Alice.").message, user("What is my name?")]
    for snapshot in miniature.engine.scheduler.memory.prefix_cache.snapshots:
        snapshot.recurrent_state.fill_(torch.nan)
    assert miniature.chat(turn, temperature=0).content == "Your name is Alice."


def test_only_a_generation_with_the_same_salt_reuses_a_prompt(miniature):
    def reused(salt):
        usage = Usage()
        list(miniature.engine.generate(range(40), Sampling(0, max_tokens=2), (), usage, extras=Extras(cache_salt=salt)))
        return usage.cached_tokens

    assert [reused(salt) for salt in ("a", "b", "", "a", "b")] == [0, 0, 0, 40, 40]
