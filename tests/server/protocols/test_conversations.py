"""What Chat Completions, Messages and Responses must all do, on the miniature's own replies and on scripted tokens."""

import json
import re

import pytest

from ling_edge.cli.demo import WEATHER_QUESTION, WEATHER_TOOL
from ling_edge.server.defaults import RequestDefaults
from tests.server.harness import running, user
from tests.server.protocols.drivers import DRIVERS, RUN, Outcome, call, last_prompt, parse_events

WEATHER = WEATHER_TOOL["function"]
SUM = "What is 2 + 3?"


def test_a_call_and_its_result_through_the_accumulator_of_the_sdk(driver):
    body = driver.body(WEATHER_QUESTION, [WEATHER], temperature=0, stream_options={"include_usage": True})
    first = driver.accumulated(body)
    outcome = driver.outcome(first)
    assert outcome.reasoning
    assert outcome[1:] == ("", [("get_weather", {"city": "Paris", "days": 2})], "tool_calls")
    read, _, written, reasoning = driver.tokens(first)
    assert 0 < reasoning < written

    second = driver.whole(driver.with_results(body, first, '{"sky": "sunny", "temperature": 21}'))
    assert driver.outcome(second).text.startswith("It will be sunny in Paris")
    _, cached, _, _ = driver.tokens(second)
    assert cached >= read + written


def test_streamed_and_whole_replies_agree_at_every_split(driver, model, engine):
    value = '"\\\n<'
    text = f"Hm</think>é!{call(code=value)}"
    inside_tags = {place for tag in re.finditer(r"</?\w+>", text) for place in range(tag.start() + 1, tag.end())}
    for split in range(len(text)):
        engine.script = model.encode(text[:split]) + model.encode(text[split:])
        outcome = driver.ask(driver.body("Go", [RUN]))
        if split not in inside_tags:  # a tag that is spelt in ordinary tokens may be read as text
            assert outcome == Outcome("Hm", "é!", [("run", {"code": value})], "tool_calls")


def test_a_reply_that_is_cut_off_anywhere_has_only_its_whole_calls(driver, model, engine):
    first = model.encode(f"Hm</think>So\n{call(count=1)}")
    engine.script = first + model.encode(call(code="a"))
    for kept in range(len(first) - 1, len(engine.script)):
        outcome = driver.ask(driver.body("Go", [RUN], max_tokens=kept))
        assert outcome == ("Hm", "So", [("run", {"count": 1})] * (kept >= len(first)), "length")


def test_text_between_calls_comes_back_as_the_tokens_that_were_generated(driver, model, engine):
    engine.script = model.encode(f"\nHm.</think>One.\n{call(count=1)}\nTwo 🦊.\n{call()}\n")
    body = driver.body("Go on", [RUN])
    assert driver.ask(body).calls == [("run", {"count": 1}), ("run", {})]
    reply = driver.whole(body)
    turn = engine.calls[-1][0] + engine.script
    driver.whole(driver.with_results(body, reply, "Done"))
    assert engine.calls[-1][0][: len(turn)] == turn


def test_arguments_are_streamed_as_they_are_written(driver, model, engine):
    engine.script = model.encode(f"</think>{call(code='1, 2, 3, 4, 5, 6, 7, 8')}")
    assert len(driver.events(driver.body("Go", [RUN]))) > 15


def test_a_named_tool_is_called_once(driver):
    choose = {"name": "choose", "parameters": {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}}
    body = driver.body("Hello", [WEATHER, choose | {"strict": True}], tool_choice=driver.named_choice("choose"), seed=1)
    [(name, arguments)] = driver.outcome(driver.whole(body)).calls
    assert (name, type(arguments["sure"])) == ("choose", bool)


def test_a_schema_holds_the_answer(driver):
    schema = {
        "type": "object",
        "properties": {"sure": {"const": 7}},
        "required": ["sure"],
        "additionalProperties": False,
    }
    reply = driver.whole(driver.body("Hello", seed=1, **driver.answer_format(schema)))
    assert json.loads(driver.outcome(reply).text) == {"sure": 7}


@pytest.mark.parametrize(
    ("fields", "most"), [({"thinking_budget_tokens": 3}, 3), ({"reasoning_effort": "high", "max_tokens": 8}, 6)]
)
def test_a_budget_ends_the_reasoning_in_time_for_an_answer(driver, fields, most):
    reply = driver.whole(driver.body(WEATHER_QUESTION, [WEATHER], temperature=0, tool_choice="none", **fields))
    *_, reasoning = driver.tokens(reply)
    assert 0 < reasoning <= most + 1  # the closing tag may count
    assert driver.outcome(reply).text


def test_a_last_message_of_the_assistant_is_continued_unless_a_flag_says_otherwise(driver, model):
    turns = [*user("What is 4 + 4?"), {"role": "assistant", "content": "4 + 4 ="}]
    assert driver.ask(driver.body(turns, temperature=0, enable_thinking=False)).text == " 8."
    driver.whole(driver.body(turns, max_tokens=1, continue_final_message=True, add_generation_prompt=False))
    assert last_prompt(model).endswith("4 + 4 =")
    for flag in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        driver.whole(driver.body(turns, max_tokens=1, cache_salt="no earlier reply", **flag))
        assert last_prompt(model).endswith("4 + 4 =<|role_end|><role>ASSISTANT</role>\n<think>")


def test_a_salt_keeps_a_cache_apart(driver):
    def cached(salt):
        body = driver.body("Count to 10. " * 8, max_tokens=1, cache_salt=driver.route + salt)
        return driver.tokens(driver.whole(body))[1]

    assert cached("a") == 0
    assert cached("a") > 0
    assert cached("b") == 0


def test_the_defaults_of_the_server_fill_in_what_a_request_leaves_out(model):
    with running(model, defaults=RequestDefaults(think=False, sampling={"temperature": 0, "max_tokens": 2})) as client:
        for driver in (kind(client) for kind in DRIVERS.values()):
            assert driver.tokens(driver.whole(driver.body(SUM, max_tokens=None)))[2:] == (2, 0)
            outcome = driver.outcome(driver.whole(driver.body(SUM, thinking={"type": "enabled"})))
            assert outcome.reasoning
            assert outcome.text == "2 + 3 = 5."
        assert client.raw.post("/v1/completions", json={"prompt": "1, 2,"}).json()["usage"]["completion_tokens"] == 2


def test_keep_alives_are_events_that_may_come_anywhere(model, engine):
    engine.script = model.encode(f"Hm</think>So{call(count=1)}")
    with running(model, keep_alive_seconds=0.0005) as client:
        for driver in (kind(client) for kind in DRIVERS.values()):
            body = driver.body("Go", [RUN], stream=True)
            engine.gate.clear()
            with client.raw.stream("POST", driver.route, json=body) as response:
                text = ""
                for piece in response.iter_text():
                    text += piece
                    if text.count("data: ") > 5:  # more than any protocol opens with
                        engine.gate.set()
            outcome = driver.outcome(driver.joined(parse_events(text)))
            assert outcome == ("Hm", "So", [("run", {"count": 1})], "tool_calls")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"temperature": -1}, "temperature is -1"),
        ({"stop": [1]}, "stop must be a string"),
        ({"stop_sequences": 1}, "stop_sequences must be a string"),
        ({"chat_template_kwargs": "on"}, "chat_template_kwargs must be a JSON object"),
        ({"thinking": {"budget_tokens": -5}}, "thinking.budget_tokens: "),
        ({"tools": [{"description": "Nameless"}]}, "Each tool must be an object with a name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice must"),
        ({"tools": [{"type": "search"}], "tool_choice": {"type": "any"}}, "there is no tool to call"),
        ({"tool_choice": {"type": "tool", "name": "run"}}, "must name one of the request's tools"),
        ({"tools": [{"type": "namespace", "name": "a" * 101, "tools": []}]}, "may have 100 characters"),
        ({"add_generation_prompt": False}, "Only a last message of the assistant"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot both be true"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_stream_begins(driver, fields, cause):
    response = driver.post(driver.body("Hi") | fields, stream=True)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert cause in error["message"]


def test_an_overflow_says_that_the_prompt_is_too_long(driver):
    response = driver.post(driver.body("a b " * 4500))
    assert response.status_code == 400
    assert "prompt is too long" in response.json()["error"]["message"]
    assert "This model's maximum context length is 8192 tokens" in response.json()["error"]["message"]
