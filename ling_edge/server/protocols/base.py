"""What the server needs of a protocol, and what all of the adapters share."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from ling_edge.chat.model import Hooks, Model, Prompt, ReplyStream
from ling_edge.chat.reply import Reply
from ling_edge.engine.sequence import Usage
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.requests.base import Request
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.refusal import Refusal


class Adapter(ABC):
    """An adapter turns one request into the bytes of its answer.

    Making one checks the request, on any thread. Only `output` runs the model. A stream is `opening_events`, the output
    with any `keep_alive` between its items, and `closing_events`. The event loop may call those three while `output`
    runs on another thread.
    """

    request_class: ClassVar[type[Request]]
    needs_model = True  # otherwise the output is ready at once, and need not wait in the queue

    def __init__(
        self, model: Model, name: str, body: bytes, check: Callable[[], object], defaults: RequestDefaults
    ) -> None:
        """`check` is called as the model runs, and raises to stop it."""
        self.request = self.request_class.from_body(body)
        self.streams: bool = self.request.stream
        self._model = model
        self._name = name
        self._hooks = Hooks(check, eager=True)
        self._defaults = defaults
        self._id = new_id()
        self._replies: list[Reply] = []  # one for each choice that has started
        self._sampling = model.checked_sampling(self.request.options(self._defaults.sampling))
        self._prepare()

    @property
    def usages(self) -> list[Usage]:
        return [reply.usage for reply in self._replies]

    def output(self) -> Iterator[bytes]:
        """Yields the answer, already encoded, which takes a small part of the memory that its objects would."""
        return self._events() if self.streams else self._whole()

    @abstractmethod
    def opening_events(self) -> bytes:
        """Returns what precedes the output of a stream."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Returns an event that adds nothing to a stream. All output that has reached the loop must have been sent."""

    @abstractmethod
    def closing_events(self, refusal: Refusal | None) -> bytes:
        """Returns what follows the output of a stream, or the error that has cut it short."""

    @abstractmethod
    def _prepare(self) -> None:
        """Checks and encodes the prompts, each once for all of its choices."""

    @abstractmethod
    def _events(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _whole(self) -> Iterator[bytes]: ...

    def _start(self, prompt: Prompt, choice: int = 0, hooks: Hooks | None = None) -> ReplyStream:
        options = self.request.options(self._defaults.sampling, choice)
        stream = self._model.start(prompt, options, hooks or self._hooks)
        self._replies.append(stream.reply)
        return stream


def new_id() -> str:
    return uuid.uuid4().hex[:24]


def data_event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()  # in ASCII, since some readers also split lines at U+2028


def named_event(data: Json) -> bytes:
    """Returns a server-sent event that is named after the type of its data."""
    return f"event: {data['type']}\n".encode() + data_event(data)


def compact(data: Json) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()
