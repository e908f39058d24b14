"""Stopping the command while it has requests."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.server.harness import PATIENCE, response_on, send

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals.")


def hear_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it as ignored


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_ends_every_request_with_an_error_and_the_process_cleanly(quantized, model, stop):
    command = [sys.executable, "-m", "ling_edge.cli", "serve", quantized("miniature"), "--port", "0"]
    endless = {"prompt": "a", "n": 128, "max_tokens": 8000, "logit_bias": dict.fromkeys(model.files.stops, -100)}
    with ExitStack() as stack:
        server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_interrupts)
        stack.enter_context(server)
        stack.callback(server.kill)
        notice = next(line for line in server.stderr if "http://" in line)
        port = int(re.search(r":(\d+)/v1", notice)[1])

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
