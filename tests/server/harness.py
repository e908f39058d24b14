"""A running server, its clients, and engines whose replies a test decides."""

import http.client
import json
import socket
import threading
from contextlib import ExitStack, contextmanager

import anthropic
import httpx2 as httpx
import openai

from ling_edge.chat.model import Model
from ling_edge.engine.engine import Engine
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.limits import ServerLimits
from ling_edge.server.running import listen, serving
from tests.support.waiting import PATIENCE


class ScriptedEngine(Engine):
    """This engine replies with the tokens of `script`, or raises it if it is an error.

    Without a script, it runs the model. With `obeys` set, it follows the guide: it skips the tokens that are forbidden,
    and writes those that are forced.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.script = None
        self.obeys = False
        self.calls = []  # the prompt and the extras of each generation
        self.steps = 0  # scripted chunks of prompts, and scripted tokens
        self.entered = threading.Event()
        self.gate = threading.Event()  # scripted generations wait while it is clear
        self.gate.set()

    def generate(self, prompt, sampling, stops, usage, progress, extras):
        if self.script is None:
            self.calls.append((prompt, extras))
            return super().generate(prompt, sampling, stops, usage, progress, extras)
        return self._scripted(prompt, sampling, usage, progress, extras)

    def _scripted(self, prompt, sampling, usage, progress, extras):
        self.calls.append((prompt, extras))
        if isinstance(self.script, Exception):
            raise self.script
        usage.prompt_tokens = len(prompt)
        for done in range(0, len(prompt) - 100, 100):
            progress("Reading the prompt", done, len(prompt))
            self._step()
        script = list(self._guided(extras.guide)) if self.obeys and extras.guide else self.script
        for token in script[: sampling.max_tokens]:
            self._step()
            usage.new_tokens += 1
            yield token
        usage.finish = "length" if sampling.max_tokens <= len(script) else "stop"

    def _guided(self, guide):
        for token in self.script:
            forbidden = guide.forbidden()
            while forbidden is not None and forbidden[token] and (~forbidden).sum() == 1:
                forced = int(forbidden.byte().argmin())
                guide.accept(forced)
                yield forced
                forbidden = guide.forbidden()
            if forbidden is None or not forbidden[token]:
                guide.accept(token)
                yield token

    def _step(self):
        self.steps += 1
        self.entered.set()
        assert self.gate.wait(PATIENCE)


def with_scripted_engine(model):
    return Model(model.folder, model.files, ScriptedEngine(model.engine.model, model.context))


@contextmanager
def loading(key=None, origins=(), **limits):
    """Yields OpenAI's client for a server that has no model yet.

    Anthropic's client is in `anthropic`, a plain one in `raw`, and the server's `port` and `service` beside them.
    """
    policy = AccessPolicy(key, origins)
    with (
        listen("127.0.0.1", 0, policy) as listener,
        serving("miniature", listener, policy, ServerLimits(**limits)) as service,
    ):
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, verify=False) as raw:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=raw)
            client.anthropic = anthropic.Anthropic(base_url=url, api_key=key or "none", max_retries=0, http_client=raw)
            client.raw = raw
            client.port = port
            client.service = service
            yield client


@contextmanager
def answering(client, model, defaults=None):
    """Gives its model to a server that is loading."""
    worker = client.service.start(model, defaults or RequestDefaults())
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    yield
    worker.stop()
    thread.join(PATIENCE)
    assert not thread.is_alive()


@contextmanager
def running(model, key=None, defaults=None, origins=(), **limits):
    """Yields the clients, as `loading` does, of a server that is ready."""
    with ExitStack() as worker, loading(key, origins, **limits) as client:  # the server ends the worker's jobs first
        worker.enter_context(answering(client, model, defaults))
        yield client


def connect(port):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that the server soon notices a stall
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", port))
    return connection


def send(port, missing_bytes=0, **body):
    """Sends a completion request on a new socket, and returns the socket without reading from it."""
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    connection = connect(port)
    connection.sendall(head + data[: len(data) - missing_bytes])
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def user(text):
    return [{"role": "user", "content": text}]


def answer(client, question):
    return client.chat.completions.create(model="any", messages=user(question), temperature=0).choices[0].message
