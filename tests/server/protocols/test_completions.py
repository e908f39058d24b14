"""Completions through the official client."""

from dataclasses import fields

import openai
import pytest

from ling_edge.engine.sampling import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of this protocol


def test_seeded_choices_repeat_and_differ_from_each_other(client):
    def texts():
        choices = client.completions.create(model="any", prompt="Once", temperature=5, n=3, seed=7).choices
        return [choice.text for choice in choices]

    first = texts()
    assert texts() == first
    assert len(set(first)) == 3


@pytest.mark.parametrize("option", [option.name for option in fields(Sampling) if option.name != "seed"])
def test_every_sampling_option_is_a_field_that_is_checked(client, option):
    value = {"5": -500} if option == "logit_bias" else -500
    with pytest.raises(openai.BadRequestError, match=f"{option} is .*-500.*, and must be"):
        client.completions.create(model="any", prompt="a", extra_body={option: value})


def test_a_tiny_repetition_penalty_is_answered_and_spares_the_prefix_cache(client):
    settings = dict(model="any", prompt="1, 2, 3, " * 10, max_tokens=3)
    client.completions.create(**settings)
    for name in ("repetition_penalty", "repeat_penalty"):
        usage = client.completions.create(**settings, extra_body={name: 1e-40}).usage
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_and_logprobs_as_an_evaluation_harness_reads_them(client, model, max_tokens):
    prompts = [model.encode("The capital of 龘 is " * 90), model.encode("<role>HUMAN</role>Hello"), [5]]
    settings = dict(model="any", prompt=prompts, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
    for prompt, choice in zip(prompts, client.completions.create(**settings).choices, strict=True):
        expected = (model.logits(prompt) + model.engine.bias.cpu()).log_softmax(1)
        scored = choice.logprobs
        assert len(scored.tokens) == len(prompt) + max_tokens
        assert scored.token_logprobs[0] is None
        own = expected[range(len(prompt) - 1), prompt[1:]].tolist() + [expected[-1].max().item()] * max_tokens
        assert scored.token_logprobs[1:] == pytest.approx(own, abs=0.05)
        best = expected.amax(1).tolist()[: len(own)]
        assert [max(top.values()) for top in scored.top_logprobs[1:]] == pytest.approx(best, abs=0.05)
        assert choice.text.startswith("".join(model.files.vocabulary.decode(prompt)))


def test_an_echoed_prompt_is_scored_once_for_all_of_its_choices(client, engine):
    settings = dict(model="any", prompt=["1, 2, 龘,", "Hello"], echo=True, logprobs=1, max_tokens=2, temperature=0)
    choices = client.completions.create(**settings, n=3).choices
    assert [extras.prompt_logits for _, extras in engine.calls] == [True, False, False] * 2
    alone = client.completions.create(**settings).choices
    for choice in choices:
        expected = alone[choice.index // 3]
        assert choice.text == expected.text
        assert choice.logprobs.text_offset == expected.logprobs.text_offset
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.logprobs.token_logprobs[1:], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompt": [5] * 8000, "n": 128}, "echo 21,504,000 log-probabilities"),
        ({"prompt": [[5] * 8000] * 20}, "echo 3,360,000 log-probabilities"),
        ({"prompt": ["a", "b"], "n": 128}, "256 choices"),
    ],
)
def test_an_answer_that_would_be_huge_is_refused_before_the_model_runs(client, engine, settings, cause):
    response = client.raw.post("/v1/completions", json={"echo": True, "logprobs": 20} | settings)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert not engine.calls
