"""What is particular to OpenAI's Responses."""

import openai
import pytest

from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.responses import EventSequence
from tests.server.harness import user
from tests.server.protocols.drivers import RUN, ResponsesDriver, call, last_prompt, parse_events

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /[^@]+/"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR}
JOBS = {"type": "namespace", "name": "jobs", "description": "Runs jobs.", "tools": [{"type": "function"} | RUN]}


@pytest.fixture
def driver(client, engine):
    return ResponsesDriver(client)


def test_plain_input_through_the_sdk(client):
    response = client.responses.create(model="any", input="What is 2 + 3?", instructions="Be brief.", temperature=0)
    assert (response.output_text, response.status) == ("2 + 3 = 5.", "completed")


def test_custom_tools_and_namespaces_go_there_and_back(driver, model, engine):
    patch = '--- a\n+ "b" \\ 🦊'
    engine.script = model.encode(f"</think>{call('patch', input=patch)}\n{call('jobs.run', count=1)}")
    body = driver.body([{"role": "developer", "content": "Be brief."}, *user("One"), *user("Two")])
    body["tools"] = [PATCH, JOBS, {"type": "web_search"}]
    assert driver.ask(body).calls == [("patch", patch), ("run", {"count": 1})]
    reply = driver.accumulated(body)
    kinds = [(item["type"], item.get("namespace")) for item in reply["output"]]
    assert kinds == [("custom_tool_call", None), ("function_call", "jobs")]

    driver.whole(driver.with_results(body, reply, "Done") | {"cache_salt": "as after a restart"})
    prompt = last_prompt(model)
    for words in (GRAMMAR["definition"], "Runs jobs.", f"<arg_value>{patch}</arg_value>", "<tool_call>jobs.run"):
        assert words in prompt
    assert prompt.count("<tool_response>\nDone") == 2
    assert "web_search" not in prompt


def test_only_allowed_tools_are_called_and_all_stay_in_the_prompt(driver, model):
    stop = {"name": "stop", "parameters": {"properties": {}, "additionalProperties": False}, "strict": True}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [driver.named_choice("stop")]}
    body = driver.body("Hello", [RUN, stop], tool_choice=choice, parallel_tool_calls=False, seed=1)
    assert driver.outcome(driver.whole(body)).calls == [("stop", {})]
    assert '"name": "run"' in last_prompt(model)


@pytest.mark.parametrize("kept", ["summary", "content", "encrypted_content"])
def test_reasoning_comes_back_in_whichever_field_a_client_keeps(driver, model, engine, kept):
    engine.script = model.encode("A plan 想.</think>Hi")
    summary = "auto" if kept == "summary" else None
    body = driver.body("Go", reasoning={"summary": summary}, include=["reasoning.encrypted_content"])
    reasoning, message = driver.joined(driver.events(body))["output"]
    items = [*user("Go"), {"type": "reasoning", kept: reasoning[kept]}, message, *user("More")]
    driver.whole(driver.body(items, cache_salt=kept))
    assert "<think>A plan 想.</think>Hi" in last_prompt(model)


def test_no_old_item_ends_the_session_or_loses_its_text(driver, model):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        *user([image, {"type": "input_text", "text": "Look"}]),
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "reasoning", "summary": [], "encrypted_content": "from another provider"},
        {"type": "function_call", "call_id": "a", "name": "run", "arguments": '{"code": "unfinished'},
        {"type": "function_call_output", "call_id": "a", "output": [image, {"type": "input_text", "text": "Bad"}]},
        {"type": "note_of_a_new_kind", "content": [{"type": "input_text", "text": "Hurry"}]},
    ]
    driver.whole(driver.body(items, [RUN], max_tokens=1))
    for words in ("Look", "unfinished", "Bad", "Hurry"):
        assert words in last_prompt(model)
    with pytest.raises(openai.BadRequestError, match="no images"):
        driver.client.responses.create(**driver.body([*items, *user([image])]))


@pytest.mark.parametrize("fields", [{"previous_response_id": "r"}, {"input": [{"type": "item_reference", "id": "m"}]}])
def test_stored_state_is_refused(driver, fields):
    with pytest.raises(openai.BadRequestError, match="send the whole conversation"):
        driver.client.responses.create(**driver.body("Hi") | fields)


def test_an_error_in_a_stream_fails_the_response(driver, engine):
    engine.script = LingEdgeError("It broke.")
    response = driver.joined(driver.events(driver.body("Hi")))
    assert (response["status"], response["error"]) == ("failed", {"code": "invalid_prompt", "message": "It broke."})


def test_an_overflow_fails_a_streamed_response_with_the_code_that_agents_know(driver, engine):
    events = driver.events(driver.body("a b " * 4500))
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    error = events[-1]["response"]["error"]
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"]
    assert not engine.calls


def test_a_keep_alive_never_overtakes_output_that_is_on_its_way():
    sequence = EventSequence()
    output = sequence.output(iter([{"type": "first"}]))
    alive = {"type": "alive"}
    sent = sequence.keep_alive(alive)
    on_its_way = next(output)
    sent += sequence.keep_alive(alive) + sequence.keep_alive(alive)
    assert not list(output)  # the model's thread has posted it, and the loop has yet to see it
    sent += sequence.keep_alive(alive) + on_its_way + sequence.keep_alive(alive)
    numbered = [(event["type"], event["sequence_number"]) for event in parse_events(sent.decode())]
    assert numbered == [("alive", 0), ("first", 1), ("alive", 2)]
