"""Reuse across turns, YaRN, and the terminal's commands."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor
from transformers.models.bailing_hybrid.modeling_bailing_hybrid import BailingHybridRotaryEmbedding

import ling_edge
from ling_edge.cli.terminal import conversation
from ling_edge.engine import prefill
from ling_edge.engine.engine import Engine, Extras, Usage
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.spares import Spares
from ling_edge.format.architecture import Architecture
from ling_edge.format.folder import ModelFolder
from ling_edge.format.rope import rotation_table
from ling_edge.model.ling import Ling
from ling_edge.quant.evaluation.reference import transformers_config
from ling_edge.quant.sources.checkpoint import Checkpoint
from tests.support.backends import make_backend, mean_kl
from tests.support.files import edit_json
from tools.configs import build_config

TURN = st.tuples(st.integers(0, 20), st.floats(0, 1), st.integers(0, 60), st.sampled_from([None, None, None, 0, 1]))
COOKBOOK_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 131072}


def user(text):
    return {"role": "user", "content": text}


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(TURN, min_size=4, max_size=9), st.sampled_from([0, 5_000_000, 10**9]))
def test_any_history_of_prompts_gives_a_cold_runs_logits_and_caches(quantized, monkeypatch, turns, budget):
    """Each prompt goes on from an earlier text or from a cut in it, and some are interrupted between chunks."""
    monkeypatch.setattr(prefill, "_INTERVAL", 40)
    monkeypatch.setattr(prefill, "_LEAST_GAP", 1)
    monkeypatch.setattr("ling_edge.engine.prefix_cache._ON_PATH", 3)
    model = Ling(ModelFolder(quantized("flash", experts="fp8", dense="bf16")), make_backend("cpu"), mtp=True)
    engine = Engine(model, 1024, 32)
    texts = [[1]]
    engine.prefiller.prefix_cache.budget = budget

    def run(engine, prompt, progress=lambda *_: None):
        seen = []
        extras = Extras(range(7, len(prompt), 19), on_logits=lambda logits, _: seen.append(logits.clone()))
        return list(engine.generate(prompt, Sampling(0, max_tokens=3), (), Usage(), progress, extras)), torch.cat(seen)

    for earlier, cut, more, stop_at in turns:
        text = texts[-1 - earlier % len(texts)]
        prompt = text[: max(1, round(2 * cut * len(text)))] + torch.randint(2000, (more,)).tolist()

        def interrupt(stage, done, total, stop_at=stop_at):
            if stop_at is not None and done >= 32 * stop_at:
                raise KeyboardInterrupt

        try:
            tokens, logits = run(engine, prompt, interrupt)
        except KeyboardInterrupt:
            texts.append(prompt)
            continue
        cold = Engine(model, 1024)
        assert mean_kl(logits, run(cold, prompt)[1]) < 1e-6
        for layer, cache in engine.state.caches.items():  # the MTP layer's too
            rows = slice(1, len(prompt))
            torch.testing.assert_close(cache.entries[rows], cold.state.caches[layer].entries[rows], atol=2e-3, rtol=0)
        prefix_cache = engine.prefiller.prefix_cache
        assert prefix_cache.size() <= max(budget, engine.state.recurrent_state.nbytes + 100_000)
        texts.append(prompt + tokens)


def new_tokens_read(model, messages):
    usage = model.chat(messages, temperature=0, max_tokens=40).usage
    return usage.prompt_tokens - usage.cached_tokens


def test_edits_retries_and_other_conversations_read_only_what_is_new(miniature):
    def length(messages):
        return len(miniature.files.encode_conversation(messages, (), True))

    system = {"role": "system", "content": "You are a helpful assistant. " * 10}
    chats = [[system, user(f"My name is {name}. " * 8)] for name in ("Alice", "Bob", "Carol")]
    for number, messages in enumerate(chats):
        assert new_tokens_read(miniature, messages) <= length(messages) - (length([system]) - 8 if number else 0)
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
    for recurrent_state in (
        miniature.engine.state.recurrent_state,
        miniature.engine.prefiller.prefix_cache.tip.recurrent_state,
    ):
        recurrent_state.fill_(torch.nan)
    assert miniature.chat(turn, temperature=0).content == "Your name is Alice."


def test_repetition_penalty_and_min_p_are_those_of_transformers():
    sampler = Sampler(50, 9, torch.device("cpu"))
    logits = 2 * torch.randn(50)
    sampler.prepare(Sampling(0.7, repetition_penalty=1.5, min_p=0.05), seen := list(range(8)), 1)
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[*seen, 20]]), logits[None].clone())
    sampler.accept(20)
    torch.testing.assert_close(sampler.reshaped(logits) / 0.7, MinPLogitsWarper(0.05)(None, expected / 0.7)[0])


def test_penalties_and_biases_follow_their_definition(miniature):
    prompt = miniature.encode("1, 1, 1,")
    sampling = Sampling(0, 1, 1, None, 12, 0.7, 1.9, {17: 4.0})
    tokens = list(miniature.engine.generate(prompt, sampling, (), Usage()))
    for place, logits in enumerate(miniature.logits(prompt + tokens)[len(prompt) - 1 : -1]):
        counts = torch.bincount(torch.tensor(tokens[:place], dtype=torch.int64), minlength=len(logits))
        logits[17] += 4
        assert (logits - 1.9 * counts - 0.7 * (counts > 0)).argmax() == tokens[place]
    assert tokens != list(miniature.engine.generate(prompt, Sampling(0, max_tokens=12), (), Usage()))


@pytest.mark.parametrize("more", [{}, {"factor": 4, "beta_fast": 16, "attention_factor": 1.2}])
def test_yarn_turns_as_transformers_does(checkpoint, tmp_path, more):
    path = shutil.copytree(checkpoint(), tmp_path / "yarn")
    edit_json(path / "config.json", rope_scaling=COOKBOOK_YARN | more)
    opened = Checkpoint(path)
    positions = torch.tensor([0, 1, 777, 131071, 262143])
    cos, sin = BailingHybridRotaryEmbedding(transformers_config(opened))(torch.zeros(1), positions[None])
    table = rotation_table(262144, 6e6, opened.architecture.yarn)[positions]
    torch.testing.assert_close(table, torch.stack([cos[0, :, :32], sin[0, :, :32]], dim=-1), atol=1e-5, rtol=0)
    assert opened.architecture.context == 131072 * (COOKBOOK_YARN | more)["factor"]


def test_a_context_beyond_the_trained_one_brings_yarn(quantized):
    config = build_config("tiny")
    assert Architecture.from_config(config).stretched_to(262144) == Architecture.from_config(
        config | {"rope_scaling": COOKBOOK_YARN}
    )
    plain, longest, stretched = (ling_edge.load(quantized(), "cpu", context=n) for n in (None, 131072, 262144))
    assert torch.equal(plain.logits(range(30)), longest.logits(range(30)))
    assert 1e-5 < mean_kl(plain.logits(range(30)), stretched.logits(range(30))) < 0.5
    with pytest.raises(ling_edge.LingEdgeError, match="262,144"):
        ling_edge.load(quantized(), context=262145)


@pytest.fixture
def typed(miniature, monkeypatch, capsys):
    def run(*lines):
        monkeypatch.setattr(conversation, "_typed_messages", lambda: lines)
        conversation.Conversation(miniature, None, True, {"temperature": 0}).run()
        return capsys.readouterr()

    return run


def test_saving_loading_and_retrying(typed, tmp_path):
    path = tmp_path / "my chät.json"
    typed("My name is Alice.", f"/save {path}", "/think off", "/retry", f"/save '{path}'")
    assert json.loads(path.read_text())["messages"] == [
        user("My name is Alice."),
        {"role": "assistant", "content": "Nice to meet you, Alice!"},
    ]
    assert typed(f"/load {path}", "What is my name?", "/reset", "What is my name?").out.splitlines() == [
        "Your name is Alice.",
        "Your name is new to me.",
    ]


def test_a_loaded_file_that_holds_more_than_messages_is_never_replaced(typed, tmp_path):
    (path := tmp_path / "request.json").write_text(text := json.dumps({"messages": [user("Hi")], "title": "mine"}))
    assert "exists" in typed(f"/load {path}", "/retry", f"/save {path}").err and path.read_text() == text


def test_slips_in_commands_are_explained_and_lose_nothing(typed, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    slips = [
        f"/save {notes}",
        f"/load {notes}",
        f"/load {tmp_path}",
        f"/save {tmp_path}/no/x",
        "/save",
        "/think so",
        "/x",
    ]
    out, err = typed("/retry", "My name is Alice.", *slips, "/help", "What is my name?")
    for cause in ("no message", "exists", "not JSON", "not a file", "No such", "Name a file", "on, off", "no command"):
        assert cause in err
    assert "/retry" in out and out.endswith("Your name is Alice.\n") and notes.read_text() == "mine"


def test_quick_turns_fill_no_more_than_two_spare_states(monkeypatch):
    """Each refill comes while the first is still faulting its pages in."""
    spares = Spares(8)
    fills = []

    def slowly(*given):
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
