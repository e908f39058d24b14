"""What every route shares: its errors' form, its body's limits and its place in the queue."""

import json

import pytest

from ling_edge.server.routes import Route
from tests.server.harness import loading, running, send, user
from tests.support.waiting import PATIENCE

ANTHROPIC_ROUTES = (Route.MESSAGES, Route.COUNT_TOKENS)
QUESTIONS = {
    Route.CHAT_COMPLETIONS: {"messages": user("Hi")},
    Route.MESSAGES: {"messages": user("Hi"), "max_tokens": 9},
    Route.RESPONSES: {"input": "Hi"},
}


def assert_error(response, status, is_anthropic):
    body = response.json()
    assert response.status_code == status
    assert body["error"]["message"] and body["error"]["type"]
    assert (body.get("type") == "error") == is_anthropic


@pytest.mark.parametrize("route", Route)
def test_errors_have_the_form_of_their_route(client, route):
    def check(status, method="POST", **request):
        assert_error(client.raw.request(method, route.value, **request), status, route in ANTHROPIC_ROUTES)

    for body in (b"", b"{", b"[]", b"[" * 5000, b"\xff"):
        check(400, content=body)
    check(403, headers={"Host": "example.com"})
    check(405, "GET")
    check(413, content=b" " * 2_000_000)
    check(413, content=iter([b" " * 2_000_000]))


def test_so_do_those_of_a_server_that_is_locked_loading_or_full(model):
    with loading("secret") as starting, running(model, requests=0) as full:
        for route, body in QUESTIONS.items():
            is_anthropic = route in ANTHROPIC_ROUTES
            assert_error(starting.raw.post(route.value), 401, is_anthropic)
            assert_error(starting.raw.post(route.value, headers={"x-api-key": "secret"}), 503, is_anthropic)
            assert_error(full.raw.post(route.value, json=body), 429, is_anthropic)


def test_a_wrong_path_is_told_the_right_ones(client):
    assert "/v1/chat/completions" in client.raw.post("/chat").json()["error"]["message"]
    assert_error(client.raw.post("/v1/v1/responses"), 404, False)
    assert_error(client.raw.post("/v1/messages/batches"), 404, True)
    assert_error(client.raw.post("/v1/v1/messages", headers={"anthropic-version": "2023-06-01"}), 404, True)


def test_both_sdks_read_the_model(client, model):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == ("miniature", model.context)
    assert client.models.retrieve("some/name").id == "miniature"
    (listed,) = client.anthropic.models.list()
    assert (listed.type, listed.display_name, listed.max_input_tokens) == ("model", "miniature", model.context)
    assert client.anthropic.models.retrieve("any").created_at.tzinfo


def test_half_an_emoji_is_answered(client):
    body = json.dumps({"messages": user("half \ud83d"), "max_tokens": 1})
    assert client.raw.post("/v1/chat/completions", content=body).status_code == 200


def test_an_old_attachment_may_be_larger_than_any_text(client, engine):
    engine.script = [5]
    data = "ab/+" * 1_000_000
    later = [{"role": "assistant", "content": "A cat."}, *user("Thanks.")]

    def post(route, part, later):
        body = json.dumps({"messages": user([part]) + later, "max_tokens": 1}).replace("/", "\\/")
        return client.raw.post(route.value, content=body)

    images = {
        Route.MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        Route.CHAT_COMPLETIONS: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    }
    for route, image in images.items():
        assert post(route, image, later).status_code == 200
        assert post(route, image, []).status_code == 400
        quoted = post(route, {"type": "text", "text": json.dumps(image)}, later)
        assert quoted.status_code == 413
        assert "prompt is too long" in quoted.json()["error"]["message"]


def test_what_needs_no_model_is_answered_beside_a_full_queue(model, engine):
    engine.script = [5]
    engine.gate.clear()
    with running(model, requests=1) as client, send(client.port, prompt="a"):
        assert engine.entered.wait(PATIENCE)
        assert client.raw.post("/v1/completions", json={"prompt": "a"}).status_code == 429
        assert client.anthropic.messages.count_tokens(model="any", messages=user("Hi")).input_tokens > 0
        assert client.raw.post("/tokenize", json={"content": "Hi"}).json()["tokens"] == model.encode("Hi")
        engine.gate.set()


def test_a_stream_opens_at_once_and_is_kept_alive_by_real_events(model, engine):
    engine.script = [5]
    with running(model, keep_alive_seconds=0.01) as client:
        for route, body in QUESTIONS.items():
            engine.gate.clear()
            with client.raw.stream("POST", route.value, json=body | {"stream": True}) as response:
                events = (line for line in response.iter_lines() if line.startswith("data: {"))
                silent = [json.loads(next(events).removeprefix("data: ")) for _ in range(5)]
                engine.gate.set()
                assert list(events)
            kind = silent[-1].get("type") or silent[-1]["object"]
            assert kind in ("ping", "response.in_progress", "chat.completion.chunk")
