"""The command as a process: its options, its log, and stopping it while it loads or has requests."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import httpx2 as httpx
import pytest

import ling_edge
from tests.server.harness import response_on, send, user
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals.")

SIGNALS = [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]


def hear_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it as ignored


@contextmanager
def listening(*arguments):
    """Yields the process and its port, as soon as it listens."""
    command = [sys.executable, "-m", "ling_edge.cli", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_interrupts) as server:
        try:
            yield server, int(re.search(r"Listening on 127.0.0.1:(\d+)", server.stderr.readline())[1])
        finally:
            server.kill()


def wait_until_ready(server):
    assert any(line.startswith("Serving ") for line in server.stderr)


def http_client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=PATIENCE, verify=False)


@pytest.mark.parametrize("stop", SIGNALS)
def test_a_signal_stops_the_loading(stop):
    with listening(ling_edge.MINIATURE) as (server, port), http_client(port) as client:
        assert client.get("/health").json()["status"] == "loading"
        server.send_signal(stop)
        assert server.wait(PATIENCE) == 0
        assert "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_defaults_apply_and_a_log_that_nobody_reads_holds_nothing_up(quantized):
    options = ["--no-think", "--temperature", "0", "--max-tokens", "3"]
    with listening(quantized("miniature"), *options) as (server, port), http_client(port) as client:

        def chat(**fields):
            body = {"messages": user("What is 2 + 3?")} | fields
            return client.post("/v1/chat/completions", json=body).json()

        wait_until_ready(server)
        assert chat()["usage"]["completion_tokens"] == 3
        assert "generated=3" in next(line for line in server.stderr if "POST /v1/chat/completions 200" in line)
        for _ in range(700):  # lines that together are more than a pipe holds
            client.get("/" + "a" * 80)
        assert chat(max_tokens=99)["choices"][0]["message"] == {"role": "assistant", "content": "2 + 3 = 5."}
        assert chat(max_tokens=99, reasoning_effort="high")["choices"][0]["message"]["reasoning_content"]
        server.terminate()
        assert server.wait(PATIENCE) == 0


@pytest.mark.parametrize("stop", SIGNALS)
def test_a_signal_ends_every_request_with_an_error_and_the_process_cleanly(quantized, model, stop):
    endless = {"prompt": "a", "n": 128, "max_tokens": 8000, "logit_bias": dict.fromkeys(model.files.stops, -100)}
    with ExitStack() as stack:
        server, port = stack.enter_context(listening(quantized("miniature")))
        wait_until_ready(server)

        def request(**fields):
            return stack.enter_context(send(port, **endless, **fields))

        running = response_on(request(stream=True))
        assert running.readline().startswith(b"data: ")
        whole = request()
        unfinished = request(missing_bytes=1)
        waiting = response_on(request(stream=True))
        server.send_signal(stop)
        for stream in (running, waiting):
            *_, error, done = filter(None, stream.read().decode().splitlines())
            assert json.loads(error.removeprefix("data: "))["error"]["code"] == "shutting_down"
            assert done == "data: [DONE]"
        assert response_on(whole).status == response_on(unfinished).status == 503
        assert server.wait(PATIENCE) == 0
        assert "Traceback" not in server.stderr.read()
