"""Speculative decoding changes no token, and the MTP layer computes what its description says."""

from array import array

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu

import ling_edge
from ling_edge.chat.model import Model
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.engine.speculation import Draft, Drafter, look_up
from ling_edge.format.folder import ModelFolder
from ling_edge.model.batch import Batch, Rows
from ling_edge.model.ling import Ling
from tests.support.backends import ON_GPU, make_backend, mean_kl
from tests.support.oracle import dequantized, published, transformers_model
from tests.support.passes import batch_after
from tests.support.scripted_drafts import Scripted

PROMPT = torch.randint(2000, (12,), generator=torch.Generator().manual_seed(2)).tolist()


class AlwaysRight(Scripted):
    """A drafter whose drafts are as long as they can be, and right."""

    def propose(self, match, most, sequences):
        size = min(most, 7)
        return Draft(size, tuple(match.following[:size]))


def flash_engine(quantized, runs_ahead=False):
    model = Ling(ModelFolder(quantized("flash")), make_backend("cpu"), mtp=True)
    return Engine(model, 256, runs_ahead=runs_ahead)


def reply(engine, sampling, prompt=PROMPT):
    usage = Usage()
    return list(engine.generate(prompt, sampling, (), usage)), usage


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    "settings", [dict(temperature=0), dict(temperature=1, seed=3), dict(top_k=0, seed=4, frequency_penalty=1.5)]
)
def test_forced_acceptances_and_rejections_change_no_token(quantized, settings, ahead):
    """Equal tokens for equal seeds, so the distribution is the same too."""
    engine = flash_engine(quantized)
    sampling = Sampling(**settings, max_tokens=90)
    engine.decoder.drafter = None
    expected, _ = reply(engine, sampling)
    engine = flash_engine(quantized, runs_ahead=ahead)
    engine.decoder.drafter = Scripted(PROMPT + expected)
    tokens, usage = reply(engine, sampling)
    assert tokens == expected and 10 < usage.accepted_tokens < usage.drafted_tokens


@pytest.mark.slow
def test_drafts_on_the_cuda_kernels_change_no_token(quantized):
    model = Ling(ModelFolder(quantized("short-flash")), make_backend("triton", wide_blocks=True), mtp=True)
    engine = Engine(model, 256)
    engine.model.pin_embedding()  # or a GPU would record no graphs
    sampling = Sampling(1.0, seed=1, max_tokens=90 if ON_GPU else 4)
    engine.decoder.drafter = None
    expected, _ = reply(engine, sampling, [5])
    engine.decoder.drafter = Scripted([5, *expected])
    tokens, usage = reply(engine, sampling, [5])
    assert tokens == expected and usage.accepted_tokens


@pytest.mark.parametrize("stop_after", range(1, 7))
def test_a_reply_that_stops_inside_a_draft_goes_on_from_there(quantized, stop_after):
    engine = flash_engine(quantized)
    sampling = Sampling(0, max_tokens=16)
    expected, _ = reply(engine, sampling)
    engine.decoder.drafter = AlwaysRight(PROMPT + expected)
    assert expected[stop_after - 1] not in expected[: stop_after - 1]
    begun = [*engine.generate(PROMPT, sampling, {expected[stop_after - 1]}, Usage()), expected[stop_after - 1]]
    rest, usage = reply(engine, Sampling(0, max_tokens=16 - stop_after), PROMPT + begun)
    assert begun + rest == expected and usage.cached_tokens == len(PROMPT) + stop_after - 1


def plain_mtp(weights, config, hidden, tokens):
    """Maps normalised hidden states and the tokens after them to the next such states. Nothing here is absorbed."""
    prefix = f"model.layers.{config.num_hidden_layers}."
    count = len(tokens)
    w = {name.removeprefix(prefix).removesuffix(".weight"): t.float() for name, t in weights.items() if prefix in name}

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w[name]

    def turned(x):
        angles = torch.arange(count)[:, None, None] / 6e6 ** (torch.arange(32) / 32)
        pairs = torch.view_as_complex(x.reshape(count, -1, 32, 2).clone())
        return torch.view_as_real(pairs * torch.polar(torch.ones(1), angles)).flatten(2)

    def mlp(x, name):
        return (silu(x @ w[f"{name}.gate_proj"].T) * (x @ w[f"{name}.up_proj"].T)) @ w[f"{name}.down_proj"].T

    embedded = weights["model.word_embeddings.weight"][tokens].float()
    x = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], dim=1) @ w["eh_proj"].T
    y = norm(x, "input_layernorm")
    query = (y @ w["attention.q_proj"].T).view(count, -1, 192)
    compressed = y @ w["attention.kv_a_proj_with_mqa"].T
    both = (norm(compressed[:, :512], "attention.kv_a_layernorm") @ w["attention.kv_b_proj"].T).view(count, -1, 256)
    scores = torch.einsum("thd,shd->hts", query[..., :128], both[..., :128])
    scores += torch.einsum("thd,sd->hts", turned(query[..., 128:]), turned(compressed[:, 512:])[:, 0])
    shares = (scores / 192**0.5 + torch.full((count, count), -torch.inf).triu(1)).softmax(-1)
    mixed = torch.einsum("hts,shd->thd", shares, both[..., 128:]) * (y @ w["attention.g_proj"].T).sigmoid()[..., None]
    x = x + mixed.flatten(1) @ w["attention.dense"].T
    y = norm(x, "post_attention_layernorm")
    merits = (y @ w["mlp.gate"].T).sigmoid()
    groups = (merits + w["mlp.gate.expert_bias"]).view(count, 8, -1)
    closed = groups.topk(2).values.sum(-1).topk(4, largest=False).indices
    groups[torch.arange(count)[:, None], closed] = -torch.inf
    for token, experts in enumerate(groups.flatten(1).topk(8).indices):
        for expert, weight in zip(experts, 2.5 * merits[token, experts] / merits[token, experts].sum(), strict=True):
            x[token] += weight * mlp(y[token], f"mlp.experts.{expert}")
    return norm(x + mlp(y, "mlp.shared_experts"), "final_layernorm")


@pytest.mark.parametrize(
    ("backend", "limit"), [("reference", 1e-6), ("cpu", 5e-3), pytest.param("triton", 5e-3, marks=pytest.mark.slow)]
)
def test_the_mtp_layer_against_a_plain_one_after_a_prefill_and_a_rejected_draft(checkpoint, quantized, backend, limit):
    source = checkpoint("short-flash")
    folder = ModelFolder(quantized("short-flash"))
    engine = Engine(Ling(folder, make_backend(backend, wide_blocks=True), mtp=True), 256)
    oracle = transformers_model(source, folder.path)
    weights = published(source) | dict(dequantized(folder))
    model = engine.model
    state = engine.lend_state()

    def embed(tokens):
        return model.embed(tokens).to(model.backend.device)

    model.forward(embed(PROMPT[:9]), state)
    drafted = Batch(state.pool, 2)
    drafted.arrange([Rows(0, 9, 2, kept=0)])
    model.decode(embed([PROMPT[9], 7]), drafted)
    drafted.arrange([Rows(0, 9, 2, kept=1)], committing=True)
    model.commit(drafted)
    state.advance(1)
    hidden = oracle.model(torch.tensor([PROMPT[:10]])).last_hidden_state[0]
    hidden_states = state.pool.by_layer[model.mtp.layer][:1]
    for depth in range(2):
        expected = plain_mtp(weights, oracle.config, hidden, PROMPT[1 : 11 + depth])[-1:]
        hidden_states = model.mtp.guess(embed([PROMPT[10 + depth]]), hidden_states, batch_after(state, 1), depth > 0)
        logits = model.backend.linear(hidden_states, model.head, norm=model.mtp.norm)
        assert mean_kl(logits, oracle.lm_head(expected)) < limit
        hidden = torch.cat([hidden, expected])


def test_the_recorded_guesses_are_the_layers_own_draws(quantized):
    engine = flash_engine(quantized)
    model = engine.model
    state = engine.lend_state()
    model.forward(model.embed(PROMPT), state)
    last = 7
    hidden_states = state.pool.by_layer[model.mtp.layer][:1]
    guesses = engine.decoder.passes.guess(last, Rows(0, state.length), Sampler(Sampling(0), engine.bias, (), 3), 0, 3)
    for depth, (token, guess) in enumerate(zip([last, *guesses], guesses, strict=False)):
        hidden_states = model.mtp.guess(model.embed([token]), hidden_states, batch_after(state, 1), depth > 0)
        assert model.backend.linear(hidden_states, model.head, norm=model.mtp.norm).argmax() == guess


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_a_lookup_finds_the_longest_and_then_the_latest_match(text):
    matches = [
        (n, end) for end in range(1, len(text)) for n in range(1, min(end, 8) + 1) if text[end - n : end] == text[-n:]
    ]
    length, end = max(matches, default=(0, 0))
    assert look_up(array("i", text)) == (length, tuple((text[end:] * 7)[:7]) if length else ())


def simulate(drafter, text, accepts, cost):
    """The time that the text takes, in plain steps."""
    tokens = array("i", text[:20])
    spent = 0.0
    match = look_up(tokens)
    while len(tokens) < len(text) - 8:
        draft = drafter.propose(match, 7, 1)
        truth = text[len(tokens) :]
        right = [a == b for a, b in zip(draft.tokens, truth, strict=False)] or [accepts] * draft.size
        accepted = [*right, False].index(False)
        spent += 1 + cost * draft.size
        drafter.time(draft, 1, 1 + cost * draft.size)
        for token in truth[: accepted + 1]:
            tokens.append(token)
            match = drafter.observe(match, tokens)
        drafter.judge(draft, accepted)
    return spent / (len(tokens) - 20)


@pytest.mark.parametrize(
    ("repeats", "mtp", "accepts", "cost", "most"),
    [
        (True, False, False, 0.25, 0.4),
        (False, True, True, 0.3, 0.55),
        (False, True, False, 0.35, 1.02),
        (True, True, True, 1.3, 1.02),  # a cold expert cache
    ],
)
def test_drafting_backs_off_where_it_does_not_pay(repeats, mtp, accepts, cost, most):
    text = torch.randint(50, (1000,)).tolist()
    if repeats:
        text = text[:20] * 50
    assert simulate(Drafter(mtp), text, accepts, cost) < most


def test_running_a_step_ahead_changes_no_reply_and_loses_no_reuse(miniature):
    def conversation(runs_ahead, drafts):
        engine = Engine(miniature.engine.model, runs_ahead=runs_ahead)
        if not drafts:
            engine.decoder.drafter = None
        model = Model(miniature.folder, miniature.files, engine)
        messages = [{"role": "user", "content": "My name is Alice."}]
        first = model.chat(messages, seed=1)
        messages += [first.message, {"role": "user", "content": "Count to 9."}]
        cut = model.chat(messages, seed=2, max_tokens=5)
        return [first, cut, model.chat(messages, seed=3, top_k=0)]

    # Whether a step is a draft follows from the clock, and a draft queues nothing ahead.
    stepped = conversation(runs_ahead=False, drafts=False)
    ahead = conversation(runs_ahead=True, drafts=False)
    drafted = conversation(runs_ahead=True, drafts=True)
    for replies in (ahead, drafted):
        assert [reply.message for reply in replies] == [reply.message for reply in stepped]
    assert ahead[1].usage.cached_tokens == stepped[1].usage.cached_tokens + 1  # the stop token


def test_drafts_are_on_by_default_and_can_be_switched_off(quantized):
    question = [{"role": "user", "content": "Count to 100."}]
    on, off = (ling_edge.load(quantized("miniature"), drafts=drafts) for drafts in (True, False))
    question += [off.chat(question, temperature=0).message, *question]
    first, second = (model.chat(question, temperature=0) for model in (on, off))
    assert first.message == second.message and first.usage.accepted_tokens > 0 == second.usage.drafted_tokens
