"""What is particular to Anthropic's Messages."""

import anthropic
import pytest

from ling_edge.errors import LingEdgeError
from tests.server.harness import user
from tests.server.protocols.drivers import RUN, MessagesDriver, call, last_prompt, validate

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture
def driver(client, engine):
    return MessagesDriver(client)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_a_request_in_the_shape_of_a_coding_agent(driver, model, engine):
    engine.script = model.encode("</think>Hi")
    turns = [*user([text("First")]), {"role": "system", "content": [text("Reminder")]}]
    body = driver.body(turns, [RUN], 32000, metadata={"user_id": "u"}, context_management={"edits": []})
    body["system"] = [text("x-anthropic-billing-header: build=1;"), text("Be brief.")]
    body["tools"].append({"type": "web_search_20250305", "name": "web_search"})
    assert driver.client.anthropic.beta.messages.create(**body, timeout=60).content[0].text == "Hi"
    prompt = last_prompt(model)
    assert prompt.startswith("<role>SYSTEM</role>Be brief.")
    assert prompt.index("First") < prompt.index("Reminder")
    assert "web_search" not in prompt


def test_omitted_thinking_comes_back_in_the_signature(driver, model, engine):
    engine.script = model.encode(f"A secret 想.</think>{call(count=1)}")
    body = driver.body("Go", [RUN], thinking={"type": "adaptive", "display": "omitted"})
    assert driver.ask(body).reasoning == ""
    following = driver.with_results(body, driver.accumulated(body), "Done")
    driver.whole(following | {"cache_salt": "as after a restart"})
    assert "<think>A secret 想.</think>" in last_prompt(model)


def test_no_old_block_ends_the_session_or_loses_its_text(driver, model):
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy tea"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    foreign = [{"type": "redacted_thinking", "data": "?"}, {"type": "thinking", "thinking": "", "signature": "é"}]
    use = {"type": "tool_use", "id": "a", "name": "run", "input": {"count": 1}}
    found = [IMAGE, text("No such file"), {"type": "tool_reference", "tool_name": "Fetch"}]
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": found}
    turns = [
        *user([IMAGE, notes, pdf]),
        {"role": "assistant", "content": [*foreign, use]},
        *user([result, text("Next")]),
    ]
    driver.whole(driver.body(turns, [RUN], max_tokens=1))
    prompt = last_prompt(model)
    places = [prompt.rindex(words) for words in ("Notes\nBuy tea", "Error:", "No such file", "Fetch", "Next")]
    assert places == sorted(places)
    assert "AAAA" not in prompt
    with pytest.raises(anthropic.BadRequestError, match="no images"):
        driver.client.anthropic.messages.create(**driver.body([*turns, *user([IMAGE])]))


def test_a_stop_sequence_is_named(driver, model, engine):
    engine.script = model.encode("</think>1, 2, 3")
    body = driver.body("Count", stop_sequences=["9", ", 3"])
    for reply in (driver.whole(body), driver.accumulated(body)):
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ", 3")
        assert driver.outcome(reply).text == "1, 2"


def test_parallel_calls_can_be_switched_off(driver, model, engine):
    engine.script = model.encode(f"</think>{call(count=1)}\n{call(count=2)}")
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert driver.ask(driver.body("Go", [RUN], tool_choice=choice)).calls == [("run", {"count": 1})]


def test_a_request_for_no_tokens_warms_the_cache(driver):
    body = driver.body("Count to 10. " * 8, max_tokens=0, cache_salt="warmed")
    for reply in (driver.whole(body), driver.accumulated(body)):
        assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    read, cached, _, _ = driver.tokens(driver.whole(body | {"max_tokens": 1}))
    assert cached == read - 1


def test_tokens_are_counted_without_the_model_and_beyond_the_context(driver, engine):
    body = driver.body("Hello", [RUN], system="Be brief.")
    del body["max_tokens"]
    count_tokens = driver.client.anthropic.messages.count_tokens
    count = count_tokens(**body).input_tokens
    assert count_tokens(model="any", messages=user("a b " * 4500)).input_tokens > 8192
    assert not engine.calls
    assert driver.tokens(driver.whole(body | {"max_tokens": 1}))[0] == count


def test_errors_have_this_protocols_form_before_and_inside_a_stream(driver, engine):
    validate(anthropic.types.ErrorResponse, driver.post(driver.body([])).json())
    engine.script = LingEdgeError("It broke.")
    start, error = driver.events(driver.body("Hi"))
    assert start["type"] == "message_start"
    validate(anthropic.types.ErrorResponse, error)
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        driver.accumulated(driver.body("Hi"))
