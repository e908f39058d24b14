"""The Python API, on real generations of the trained miniature. It runs on the GPU if there is one."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import ling_edge
from ling_edge.chat.events import CallEnd, CallStart, Finish, Reasoning
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.model import Model
from ling_edge.chat.vocabulary import Vocabulary
from ling_edge.cli.demo import WEATHER_QUESTION, WEATHER_TOOL
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.kernels.reference import candidates

VOCABULARY = Vocabulary(ling_edge.MINIATURE / "tokenizer.json")
COUNTING = ", ".join(map(str, range(1, 101))) + "."


@pytest.fixture(scope="module")
def shared(quantized):
    """One model for the tests to which its earlier turns make no difference."""
    return ling_edge.load(quantized("miniature"))


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("question", "reasoning", "answer"),
    [
        ("What is 2 + 3?", "I need to add. 2 + 3 = 5.", "2 + 3 = 5."),
        ("你好", "用户在问好。", "你好！很高兴见到你。😊"),
        ("Show me an emoji.", "The user wants emoji.", "Here you are: 🦊🚀🎉"),
    ],
)
@pytest.mark.parametrize("think", [True, False])
def test_replies(shared, question, reasoning, answer, think):
    stream = shared.stream(question, think=think, temperature=0)
    deltas = list(stream)
    assert (stream.reply.reasoning, stream.reply.content) == (reasoning if think else "", answer)
    assert "".join(text for kind, text in deltas if kind == "content") == answer
    assert stream.reply.usage.finish == "stop"


def test_a_tool_call_and_its_result(miniature):
    call = miniature.chat(WEATHER_QUESTION, tools=[WEATHER_TOOL], temperature=0)
    assert call.tool_calls[0]["function"] == {"name": "get_weather", "arguments": {"city": "Paris", "days": 2}}
    result = {"role": "tool", "content": '{"sky": "sunny", "temperature": 21}'}
    answer = miniature.chat([user(WEATHER_QUESTION), call.message, result], tools=[WEATHER_TOOL], temperature=0)
    assert answer.content == "It will be sunny in Paris, at 21 degrees."


@pytest.mark.parametrize("keep_reasoning", [True, False])
def test_a_second_turn_remembers_and_reads_only_what_is_new(miniature, keep_reasoning):
    first = miniature.chat("My name is Alice.", temperature=0)
    turn = first.message if keep_reasoning else {"role": "assistant", "content": first.content}
    second = miniature.chat([user("My name is Alice."), turn, user("What is my name?")], temperature=0)
    assert second.content == "Your name is Alice."
    assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.new_tokens
    assert miniature.chat("What is my name?", temperature=0).content == "Your name is new to me."


def test_a_call_arrives_as_events_and_drafts_do_not_change_it(shared, quantized):
    question = dict(messages=WEATHER_QUESTION, tools=[WEATHER_TOOL], temperature=0)
    stream = shared.stream(**question)
    events = [event for event in stream.events() if not isinstance(event, Reasoning)]
    assert [events[0], *events[-2:]] == [CallStart("get_weather"), CallEnd(), Finish("tool_calls")]
    assert json.loads("".join(event.text for event in events[1:-2])) == {"city": "Paris", "days": 2}
    assert 0 < stream.reply.reasoning_tokens < stream.reply.usage.new_tokens
    assert ling_edge.load(quantized("miniature"), drafts=False).chat(**question).message == stream.reply.message


def test_a_model_that_knows_another_tool_is_held_to_the_one_on_offer(shared):
    parameters = {"properties": {"outdoors": {"type": "boolean"}}, "required": ["outdoors"]}
    tools = [WEATHER_TOOL, {"name": "get_forecast", "parameters": parameters}]
    choice = {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "get_forecast"}}]}}
    eager = {shared.encode("<tool_call>")[0]: 30, shared.encode("get")[0]: 30}
    settings = dict(tools=tools, tool_choice=choice, parallel_tool_calls=False, logit_bias=eager, temperature=0)
    [call] = shared.chat(WEATHER_QUESTION, think=False, max_tokens=60, **settings).tool_calls
    assert call["function"]["name"] == "get_forecast"
    assert type(call["function"]["arguments"]["outdoors"]) is bool


@pytest.mark.parametrize(("budget", "max_tokens", "spent"), [(0, 40, 0), (4, 40, 4), (1000, 8, 6)])
def test_a_reasoning_budget_leaves_room_for_an_answer(shared, budget, max_tokens, spent):
    reply = shared.chat("What is 2 + 3?", reasoning_budget=budget, max_tokens=max_tokens, temperature=0)
    assert reply.reasoning_tokens == spent
    assert reply.content


@pytest.mark.parametrize(
    ("begun", "reasoning", "content"),
    [
        ({"content": "2 + 3 =", "reasoning_content": "I need to add. 2 + 3 = 5."}, "", " 5."),
        ({"content": "", "reasoning_content": "I need to add."}, " 2 + 3 = 5.", "2 + 3 = 5."),
    ],
)
def test_a_last_assistant_message_is_continued(shared, begun, reasoning, content):
    reply = shared.chat([user("What is 2 + 3?"), {"role": "assistant", **begun}], temperature=0)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_a_salt_keeps_a_prompt_from_other_salts(shared):
    usages = [shared.chat("Hello", cache_salt=salt, max_tokens=1).usage for salt in ("one", "two", "one")]
    assert [usage.cached_tokens for usage in usages] == [0, 0, usages[0].prompt_tokens]


def test_a_long_reply_takes_page_after_page(shared):
    assert shared.chat("Count to 100.", temperature=0).content == COUNTING


def test_max_tokens_and_a_full_context_end_a_reply(shared):
    model = Model(shared.folder, shared.files, Engine(shared.engine.model, context=60))
    bounded = model.chat("Count to 100.", think=False, temperature=0, max_tokens=4)
    assert (bounded.usage.new_tokens, bounded.usage.finish) == (4, "length")
    full = model.chat("Count to 100.", think=False, temperature=0)
    assert (full.usage.prompt_tokens + full.usage.new_tokens, full.usage.finish) == (60, "length")
    assert COUNTING.startswith(full.content)


def test_an_interrupted_prompt_leaves_the_next_turn_right(miniature):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    first = miniature.chat("My name is Alice.", temperature=0)
    conversation = [user("My name is Alice."), first.message, user("What is my name?")]
    with pytest.raises(KeyboardInterrupt):
        miniature.chat(conversation, progress=interrupt)
    reply = miniature.chat(conversation, temperature=0)
    assert reply.content == "Your name is Alice."
    assert reply.usage.cached_tokens >= first.usage.prompt_tokens


def test_a_stream_that_is_left_for_a_while_goes_on_where_it_was(shared):
    first = shared.stream("Count to 100.", temperature=0)
    next(iter(first))
    shared.chat("Hello")
    assert first.whole().content == COUNTING


def test_threads_and_a_list_get_the_replies_that_each_conversation_gets_alone(shared):
    conversations = [[{"role": "user", "content": f"Count to {number}."}] for number in range(2, 12)]
    chat = partial(shared.chat, temperature=1.5, seed=3, max_tokens=30)
    alone = [chat(each).message for each in conversations]
    with ThreadPoolExecutor(4) as threads:
        assert [reply.message for reply in threads.map(chat, conversations)] == alone
    assert [reply.message for reply in chat(conversations)] == alone


def test_generation_follows_the_logits(miniature):
    prompt = miniature.encode("The capital of")
    greedy = Sampling(0, max_tokens=6)
    tokens = list(miniature.engine.generate(prompt, greedy, (), Usage()))
    logits = miniature.logits(prompt + tokens)
    assert logits.shape == (len(prompt) + 6, 1792)
    assert logits.dtype == torch.float32
    assert logits.is_cpu
    assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == tokens


def test_seeds_repeat_and_rows_without_a_token_are_never_drawn(quantized):
    model = ling_edge.load(quantized())
    texts = ["".join(model.generate("Once", seed=seed, max_tokens=20)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    sampler = Sampler(Sampling(1.0, 1.0, 0), model.engine.bias, (), 0)
    tokens, weights = candidates(model.logits([1])[0].to(model.device), sampler.buffers)
    assert sorted(tokens[weights > 0].tolist()) == list(range(2304 - 31))


def test_stops_and_sampling_come_from_the_releases_own_places(checkpoint):
    config = json.loads((checkpoint() / "config.json").read_text())
    files = ChatFiles(checkpoint(), config | {"eos_token_id": 7})
    assert "eos_token_id" not in json.loads((checkpoint() / "generation_config.json").read_text())
    assert files.stops == {7, config["eos_token_id"], config["pad_token_id"]}
    assert files.sampling == Sampling(1.0, 0.95, 20)
    assert files.template.render([user("Hi")], (), True).endswith("<role>ASSISTANT</role>\n<think>")


@given(
    st.lists(st.sampled_from(["<role>", "</role>", "<|role_end|>", "<think>", "é", "e\u0301", " a", "\n", "<", "🦊"]))
)
def test_markers_are_tokens_in_a_template_and_text_in_a_message(pieces):
    text = "".join(pieces)
    publisher = Tokenizer.from_file(str(ling_edge.MINIATURE / "tokenizer.json"))
    assert VOCABULARY.encode(text) == publisher.encode(text).ids
    quoted = VOCABULARY.encode(VOCABULARY.quote(text))
    assert publisher.decode(quoted, skip_special_tokens=True) == text.replace("e\u0301", "é")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([]), "empty"),
        (lambda model: model.logits([1792]), "between 0 and 1791"),
        (lambda model: model.logits([-1]), "between 0 and 1791"),
        (lambda model: model.logits([1] * 8193), "8193 tokens"),
        (lambda model: model.logits("Hi"), "flat list"),
        (lambda model: model.chat("Hi", max_new_tokens=3), "no option max_new_tokens"),
        (lambda model: model.chat("Hi", max_tokens=2.5), "whole number"),
        (lambda model: model.chat([{"role": "assistant", "tool_calls": ["x"]}]), "must be dicts"),
        (lambda model: model.chat("Hi", tools=[WEATHER_TOOL], tool_choice="none", logit_bias=[1]), "must be a dict"),
        (lambda model: model.generate("Hi", stop=[""]), "stop string"),
        (lambda model: model.chat("Hi", reasoning_budget=-1), "reasoning_budget must"),
        (lambda model: model.chat("Hi", cache_salt=7), "cache_salt must"),
        (lambda model: model.chat("Hi", tool_choice="required"), "tool_choice must"),
        (lambda model: model.chat([]), "empty"),
        (lambda model: model.chat([{"role": "robot", "content": "x"}]), "role"),
        (lambda model: model.chat([user([{"type": "image_url"}])]), "no images"),
        (lambda model: model.chat("\udcff"), "UTF-8"),
    ],
)
def test_bad_arguments_are_explained(shared, call, message):
    with pytest.raises(ling_edge.LingEdgeError, match=message):
        call(shared)
