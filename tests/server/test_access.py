"""Who is let in, and what becomes of requests that are not well formed."""

import json

import openai
import pytest

from tests.server.harness import ask, running, user
from tests.support.command import refused


def test_idle_options_bad_bodies_and_other_origins(client):
    def status(path="/v1/chat/completions", **request):
        response = client.raw.post(path, **request)
        assert response.status_code == 200 or response.json()["error"]["message"]
        return response.status_code

    body = {"messages": user("Hi"), "min_p": 0, "repetition_penalty": 1.0, "user": "x", "tools": None, "seed": -1}
    assert status(json=body) == 200
    assert status("/chat", json=body) == 404
    assert [status(content=text) for text in (b"{", b"[]", b"[" * 5000)] == [400] * 3
    assert status(content=json.dumps({"messages": user("half \ud83d"), "max_tokens": 1})) == 200
    assert status(content=b" " * 2_000_000) == status(content=iter([b" " * 2_000_000])) == 413
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com:8080"}):
        assert status(json=body, headers=headers) == 403


def test_a_key_is_needed_for_other_hosts_and_then_checked(model):
    assert "needs --api-key" in refused("serve", "no-such-model", "--host", "0.0.0.0")
    with running(model, "secret") as client:
        assert "Choose another --port" in refused("serve", "no-such-model", "--port", client.port)
        assert ask(client, "What is 2 + 3?").choices[0].message.content == "2 + 3 = 5."
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
        assert client.raw.post("/v1/completions", json={"prompt": "a"}).status_code == 401
