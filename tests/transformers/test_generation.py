"""`generate` gives what transformers' own loop gives over the same logits."""

import pytest
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TextIteratorStreamer,
    TopKLogitsWarper,
    TopPLogitsWarper,
    pipeline,
    set_seed,
)
from transformers.generation import GenerationMixin

from ling_edge import LingEdgeError
from ling_edge.engine.passes import Passes
from ling_edge.transformers import LingEdgeForCausalLM, Unsupported


def unchanged(input_ids, scores):
    return scores


both_ways = pytest.mark.parametrize("way", [{}, {"logits_processor": [unchanged]}], ids=["engine", "processors"])


@pytest.fixture
def pass_rows(monkeypatch):
    """The number of sequences in each decode pass."""
    counts = []
    score = Passes.score

    def counted(self, rows, shortlist=None):
        counts.append(len(rows))
        return score(self, rows, shortlist)

    monkeypatch.setattr(Passes, "score", counted)
    return counts


def by_transformers_loop(model, batch, **options):
    """Runs transformers' own loop over `forward`, which reads each row from its start at every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LingEdgeForCausalLM, "_sample", GenerationMixin._sample)
        return model.generate(**batch, use_cache=False, **options)


@pytest.mark.parametrize("options", [{"max_new_tokens": 40}, {"min_new_tokens": 14, "repetition_penalty": 1.5}])
def test_a_padded_batch_gets_transformers_own_result(model, tokenizer, options):
    texts = ["<role>HUMAN</role>Hello!<|role_end|><role>ASSISTANT</role>\n<think></think>", "1, 2, 3,"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 16} | options
    expected = by_transformers_loop(model, batch, **options)
    assert model.generate(**batch, **options).equal(expected)
    assert model.generate(**batch, **options, logits_processor=[unchanged]).equal(expected)


def test_a_reply_is_the_python_apis_with_its_stop_token(model, tokenizer, batch):
    replies = model.generate(**batch, max_new_tokens=200)[:, batch.input_ids.shape[1] :]
    for prompt, mask, reply in zip(batch.input_ids, batch.attention_mask, replies, strict=True):
        expected = "".join(model.ling_edge.generate(prompt[mask == 1].tolist(), temperature=0))
        assert tokenizer.decode(reply).replace(tokenizer.pad_token, "") == expected + tokenizer.eos_token


def test_left_padding_needs_no_mask(model, batch):
    options = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert model.generate(batch.input_ids, **options).logits[0].equal(model.generate(**batch, **options).logits[0])


def test_the_tokens_that_a_processor_forces_reach_the_model_in_batched_passes(model, batch, pass_rows):
    forced = torch.randint(1000, (2, 6))
    width = batch.input_ids.shape[1]

    def force(input_ids, scores):
        return scores.scatter(1, forced[:, input_ids.shape[1] - width, None], 1e9)

    options = dict(max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    output = model.generate(**batch, logits_processor=[force], **options)
    assert output.sequences[:, width:].equal(forced)
    assert pass_rows == [2] * 5
    mask = torch.cat([batch.attention_mask, torch.ones_like(forced)], 1)
    expected = model(output.sequences, mask, logits_to_keep=7).logits[:, :-1]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=0.3, rtol=0)


def test_scores_are_what_transformers_filters_leave(model, batch):
    options = dict(do_sample=True, temperature=3.0, top_k=30, top_p=0.9, min_p=0.01, max_new_tokens=3)
    output = model.generate(**batch, **options, return_dict_in_generate=True, output_logits=True, output_scores=True)
    warpers = [TemperatureLogitsWarper(3.0), TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.01)]
    for logits, scores, tokens in zip(output.logits, output.scores, output.sequences[:, -3:].T, strict=True):
        assert scores.equal(LogitsProcessorList(warpers)(None, logits + model.ling_edge.engine.bias))
        assert scores.gather(1, tokens[:, None]).isfinite().all()


@pytest.mark.parametrize("options", [{"temperature": 9.0, "top_p": 0.0}, {"temperature": None, "top_k": 1}])
def test_sampling_from_only_the_likeliest_token_is_greedy(model, batch, options):
    greedy = model.generate(**batch, max_new_tokens=6)
    assert model.generate(**batch, max_new_tokens=6, do_sample=True, **options).equal(greedy)


@both_ways
def test_sampling_follows_the_seed_and_differs_between_rows(model, batch, way):
    def sample(seed):
        set_seed(seed)
        return model.generate(**batch, do_sample=True, temperature=9.0, num_return_sequences=2, max_new_tokens=6, **way)

    first = sample(1)
    assert first.equal(sample(1))
    assert not first.equal(sample(2))
    assert not first[0].equal(first[1])


@both_ways
def test_a_criterion_ends_each_row_by_itself(model, batch, way):
    width = batch.input_ids.shape[1]

    def criterion(input_ids, scores):
        return torch.tensor([2, 5]) <= input_ids.shape[1] - width

    replies = model.generate(**batch, max_new_tokens=50, stopping_criteria=[criterion], **way)[:, width:]
    assert (replies != model.generation_config.pad_token_id).sum(1).tolist() == [2, 5]
    assert not model.ling_edge.engine.call(lambda: model.ling_edge.engine.scheduler.running)


@both_ways
def test_a_streamer_gets_the_reply_up_to_a_stop_string(model, tokenizer, way):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    prompt = tokenizer("1, 2, 3,", return_tensors="pt")
    model.generate(**prompt, max_new_tokens=30, streamer=streamer, stop_strings="6", tokenizer=tokenizer, **way)
    assert "".join(streamer) == " 4, 5, 6"


@both_ways
def test_a_batch_may_have_more_rows_than_the_engine_has_slots(model, way, pass_rows):
    prompts = torch.randint(1000, (10, 3))
    options = dict(min_new_tokens=5, max_new_tokens=5, **way)
    together = model.generate(prompts, **options)
    assert max(pass_rows) > 1
    assert together[-2:].equal(model.generate(prompts[-2:], **options))


def test_rows_that_the_prefix_cache_could_not_hold_are_refused(model, monkeypatch):
    monkeypatch.setattr(model.ling_edge.engine.scheduler.memory.prefix_cache, "budget", 0)
    with pytest.raises(LingEdgeError, match="can have 8 rows"):
        model.generate(torch.randint(1000, (9, 3)), max_new_tokens=2, logits_processor=[unchanged])


def test_a_processor_that_raises_leaves_nothing_running(model, batch):
    with pytest.raises(ZeroDivisionError):
        model.generate(**batch, max_new_tokens=9, logits_processor=[lambda *_: 1 / 0])
    assert not model.ling_edge.engine.call(lambda: model.ling_edge.engine.scheduler.running)


def test_the_pipeline_answers_a_conversation(model, tokenizer):
    messages = [{"role": "user", "content": "My name is Alice."}]
    answered = pipeline("text-generation", model, tokenizer=tokenizer)(messages, do_sample=False)
    expected = model.ling_edge.chat(messages, temperature=0).content
    assert answered[0]["generated_text"][-1]["content"].endswith(expected)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"penalty_alpha": 0.5, "top_k": 4, "trust_remote_code": True}, "contrastive search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "attention maps"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"past_key_values": object()}, "past_key_values"),
        ({"generation_config": GenerationConfig(cache_implementation="static")}, "cache_implementation"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, batch, options, name):
    with pytest.raises(Unsupported, match=name):
        model.generate(**batch, max_new_tokens=2, **options)
