"""Who is let in, and which pages a browser lets read the answers."""

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.errors import LingEdgeError
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.routes import Route
from tests.server.harness import answer, loading, running, user
from tests.support.command import refused

LOCAL = [
    "http://localhost:3000",
    "https://localhost",
    "http://127.0.0.1:5173",
    "http://127.0.0.2",
    "http://[::1]:8000",
    "http://tauri.localhost",
    "tauri://localhost",
    "app://.",
    "app://notes.example",
    "vscode-webview://0a1b2c",
]
FOREIGN = [
    "https://example.com",
    "HTTPS://EXAMPLE.COM",
    "http://localhost.example.com",
    "http://127.0.0.1.example.com",
    "http://notlocalhost",
    "http://localhost@example.com",
    "http://example.com/.localhost",
    "http://192.168.1.2",
    "http://0.0.0.0",
    "ipfs://abc",
    "file://",
    "null",
    "",
]
ALLOW_ORIGIN = "access-control-allow-origin"


def preflight(client, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-api-key, x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    return client.raw.options("/v1/messages", headers=headers)


def complete(client, headers, **fields):
    return client.raw.post("/v1/completions", json={"prompt": "a"} | fields, headers=headers)


@pytest.mark.parametrize("origin", LOCAL)
def test_pages_and_apps_on_this_machine_may_read_answers_streams_and_errors(client, engine, origin):
    engine.script = [5]
    asked = preflight(client, origin)
    assert "x-stainless-os" in asked.headers["access-control-allow-headers"]
    headers = {"Origin": origin}
    responses = [
        asked,
        complete(client, headers),
        complete(client, headers, stream=True),
        complete(client, headers, top_p=7),
        client.raw.get("/nowhere", headers=headers),
    ]
    assert [response.status_code for response in responses] == [200, 200, 200, 400, 404]
    assert {response.headers[ALLOW_ORIGIN] for response in responses} == {origin}


@pytest.mark.parametrize("origin", FOREIGN)
def test_a_page_from_elsewhere_can_neither_drive_the_server_nor_read_it(client, engine, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain"}  # which a browser sends without a preflight
    responses = [preflight(client, origin), client.raw.get("/metrics", headers=headers)]
    responses += [client.raw.post(route.value, content='{"prompt": "a"}', headers=headers) for route in Route]
    for response in responses:
        assert response.status_code == 403
        assert "--allow-origin" in response.json()["error"]["message"]
        assert ALLOW_ORIGIN not in response.headers
    assert not engine.calls


@given(st.from_regex(r"(localhost|127\.0\.0\.1|\[::1\]|[a-z.:@/-]){0,5}", fullmatch=True), st.sampled_from(["", ":80"]))
def test_no_prefix_makes_a_foreign_domain_local(prefix, port):
    assert not AccessPolicy().allows_origin(f"http://{prefix}example.com{port}")


def test_a_foreign_name_for_this_machine_is_refused_even_as_its_own_origin(client, engine):
    engine.script = [5]
    rebound = {"Host": f"example.com:{client.port}"}
    assert client.raw.get("/v1/models", headers=rebound).status_code == 403
    assert complete(client, rebound | {"Origin": f"http://example.com:{client.port}"}).status_code == 403
    assert complete(client, {"Host": "ling.localhost", "Origin": "http://ling.localhost"}).status_code == 200


def test_an_allowed_origin_is_let_in_and_its_neighbours_are_not(model, engine):
    engine.script = [5]
    origin = "https://chat.example.com"
    with running(model, origins=["HTTPS://Chat.example.com:443/"]) as client:
        assert preflight(client, origin).headers["access-control-allow-private-network"] == "true"
        response = complete(client, {"Origin": origin})
        assert (response.status_code, response.headers[ALLOW_ORIGIN]) == (200, origin)
        for other in ("http://chat.example.com", f"{origin}:8443", f"{origin}.example.net"):
            assert complete(client, {"Origin": other}).status_code == 403


@pytest.mark.parametrize("origin", ["example.com", "https://example.com/chat", "https://*.example.com", "https://", ""])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(LingEdgeError, match="is not an origin"):
        AccessPolicy(origins=[origin])


@pytest.mark.parametrize("origin", ["*", "null"])
def test_opening_the_server_to_every_site_needs_a_key(origin):
    assert "needs --api-key" in refused("serve", "no-such-model", "--allow-origin", origin)
    assert AccessPolicy("secret", [origin]).allows_origin("null")


def test_a_key_is_needed_for_other_hosts_and_then_checked(model):
    assert "needs --api-key" in refused("serve", "no-such-model", "--host", "0.0.0.0")
    with running(model, "secret") as client:
        assert "Choose another --port" in refused("serve", "no-such-model", "--port", client.port)
        assert answer(client, "What is 2 + 3?").content == "2 + 3 = 5."
        assert client.anthropic.messages.count_tokens(model="any", messages=user("Hi")).input_tokens > 0
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            client.anthropic.with_options(api_key="guess").models.list()
        assert {client.raw.post(route.value, json={}).status_code for route in Route} == {401}
        statuses = [client.raw.get(path).status_code for path in ("/metrics", "/v1/models/any", "/health", "/")]
        assert statuses == [401, 401, 200, 200]


def test_either_header_may_hold_the_key_whatever_the_host_and_origin():
    with loading("secret") as client:

        def status(headers):
            return client.raw.get("/metrics", headers=headers).status_code

        assert status({"x-api-key": "secret", "Authorization": "Bearer placeholder"}) == 200
        assert status({"x-api-key": "placeholder", "Authorization": "bearer secret"}) == 200
        assert status({"x-api-key": "secret", "Host": "gpu-box:8080", "Origin": "http://gpu-box:8080"}) == 200
        assert status({"Authorization": "Basic secret"}) == status({"x-api-key": "sécret".encode()}) == 401
        assert preflight(client, LOCAL[0]).status_code == 200
        assert preflight(client, FOREIGN[0]).status_code == 403
        assert complete(client, {"Origin": LOCAL[0]}).headers[ALLOW_ORIGIN] == LOCAL[0]
