"""Clients that leave, stall or crowd the server."""

import http.client
import json
import threading
from contextlib import ExitStack

import psutil
import pytest

from ling_edge.chat.model import Model
from tests.server.harness import connect, response_on, running, send
from tests.support.waiting import PATIENCE, wait_for

# 12 MB of echoes, which is more than the sockets' buffers hold.
LARGE = {"prompt": "<|role_end|>" * 8000, "echo": True, "max_tokens": 1, "n": 128}


def status(client, **body):
    """An empty body gets a 400 if there is a place for it, and a 429 if there is none."""
    return client.raw.post("/v1/completions", json=body).status_code


@pytest.mark.parametrize(("stream", "prompt"), [(False, [5]), (True, [5] * 4000)])
def test_a_full_queue_refuses_and_a_client_that_leaves_stops_its_work(model, engine, stream, prompt):
    engine.script = [5] * 100
    engine.gate.clear()
    with running(model, requests=2) as client:
        first = send(client.port, prompt=prompt, max_tokens=100, stream=stream)
        assert engine.entered.wait(PATIENCE)
        second = send(client.port, prompt=prompt, max_tokens=100, stream=True)
        assert response_on(second).status == 200
        assert status(client) == 429
        wait_for(lambda: engine.steps == 2)
        first.close()
        second.close()
        wait_for(lambda: status(client) == 400)
        with send(client.port, prompt="a", max_tokens=1, stream=True) as following:
            response = response_on(following)
            wait_for(lambda: status(client) == 400)  # so both have given up their places
            engine.gate.set()
            assert b'"length"' in response.read()
    assert engine.steps == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_keeps_no_place(model, engine, stream):
    engine.script = [5]
    with running(model, requests=1) as client, send(client.port, **LARGE, stream=stream):
        assert engine.entered.wait(PATIENCE)
        wait_for(lambda: status(client, prompt="a") == 200)


def test_a_client_that_stalls_is_cut_off(model, engine):
    engine.script = [5]
    with (
        running(model, stall_seconds=0.1) as client,
        send(client.port, **LARGE, stream=True) as stalled,
    ):
        response = response_on(stalled)
        wait_for(lambda: not is_open_on_the_server(client.port, stalled))
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


def is_open_on_the_server(port, connection):
    ends = (("127.0.0.1", port), connection.getsockname())
    return any((each.laddr, each.raddr) == ends for each in psutil.Process().net_connections("tcp4"))


def test_output_that_waits_to_be_sent_is_bounded(model, engine):
    engine.script = [5]
    with running(model, requests=1, buffer_bytes=1_000_000) as client:
        whole = client.raw.post("/v1/completions", json=LARGE)
        assert whole.status_code == 400
        assert "Stream the answer" in whole.json()["error"]["message"]
        with send(client.port, **LARGE, stream=True) as unread:
            response = response_on(unread)
            wait_for(lambda: status(client) == 400)
            with pytest.raises(http.client.IncompleteRead):
                response.read()


def test_requests_that_never_arrive_whole_keep_no_place_and_are_ended(model, engine):
    engine.script = [5]
    with running(model, requests=1, receive_seconds=1) as client, ExitStack() as stack:
        silent = stack.enter_context(connect(client.port))
        in_its_headers = stack.enter_context(connect(client.port))
        in_its_headers.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        in_their_bodies = [stack.enter_context(send(client.port, missing_bytes=1, prompt="a")) for _ in range(3)]
        assert status(client, prompt="a") == 200
        assert [response_on(each).status for each in in_their_bodies] == [408] * 3
        assert silent.recv(1) == in_its_headers.recv(1) == b""


def test_unfinished_bodies_are_bounded(model):
    with running(model, buffer_bytes=1000) as client, send(client.port, missing_bytes=1, prompt="a" * 900):
        wait_for(lambda: status(client, user="b" * 200) == 429)
        assert status(client) == 400


def test_a_slow_check_holds_up_no_other_request(model, engine):
    entered = threading.Event()
    released = threading.Event()

    class SlowToEncode(Model):
        def encode(self, text):
            if text == "slow":
                entered.set()
                released.wait(PATIENCE)
            return super().encode(text)

    engine.script = [5]
    with running(SlowToEncode(model.folder, model.files, engine)) as client, send(client.port, prompt="slow") as slow:
        assert entered.wait(PATIENCE)
        assert status(client, prompt="quick") == 200
        assert len(engine.calls) == 1
        released.set()
        assert json.load(response_on(slow))["usage"]["completion_tokens"] == 1
