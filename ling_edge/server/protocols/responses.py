"""The adapter for OpenAI's Responses."""

import threading
import time
from collections.abc import Iterator

from ling_edge.engine.sequence import ContextFull
from ling_edge.server.protocols.base import Adapter, compact, named_event
from ling_edge.server.protocols.blocks import Blocks, Step
from ling_edge.server.protocols.requests.responses import ResponsesRequest
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.protocols.response_items import OutputItems
from ling_edge.server.refusal import Refusal


class Responses(Adapter):
    """This adapter answers a conversation with a list of output items. It stores nothing."""

    request: ResponsesRequest
    request_class = ResponsesRequest

    def _prepare(self) -> None:
        request = self.request
        self._created = int(time.time())
        self._blocks = Blocks(request.toolbox)
        self._items = OutputItems(request)
        self._sequence = EventSequence()
        self._overflow: ContextFull | None = None
        try:
            self._prompt = self._model.chat_prompt(request.conversation(), request.settings(self._defaults))
        except ContextFull as overflow:
            if not self.streams:
                raise
            self._overflow = overflow  # Codex knows an overflow by `response.failed`, so the stream must begin
            self.needs_model = False

    def opening_events(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._sequence.numbered({"type": kind, "response": response}) for kind in kinds)

    def keep_alive(self) -> bytes:
        return self._sequence.keep_alive({"type": "response.in_progress", "response": self._response("in_progress")})

    def closing_events(self, refusal: Refusal | None) -> bytes:
        response = self._failed_response(refusal) if refusal else self._final_response()
        return self._sequence.numbered({"type": f"response.{response['status']}", "response": response})

    def _steps(self) -> Iterator[Step]:
        if self._overflow:
            raise self._overflow
        yield from self._blocks.steps(self._start(self._prompt).events())

    def _events(self) -> Iterator[bytes]:
        return self._sequence.output(event for step in self._steps() for event in self._items.events(step))

    def _whole(self) -> Iterator[bytes]:
        for _ in self._steps():
            pass
        yield compact(self._final_response())

    def _response(self, status: str) -> Json:
        request = self.request
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": status,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": self._sampling.temperature,
            "top_p": self._sampling.top_p,
            "max_output_tokens": request.max_tokens,
            "instructions": request.instructions,
            "metadata": request.metadata,
            "tools": request.tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
        }

    def _final_response(self) -> Json:
        result = {"output": list(map(self._items.whole, self._blocks.closed)), "usage": self._usage()}
        if self._blocks.finish.reason == "length":
            return self._response("incomplete") | result | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | result | {"completed_at": int(time.time())}

    def _failed_response(self, refusal: Refusal) -> Json:
        """Clients retry after any code but the two that put the fault in the request."""
        code = "server_error" if refusal.status >= 500 else refusal.code or "invalid_prompt"
        return self._response("failed") | {"error": {"code": code, "message": str(refusal)}}

    def _usage(self) -> Json:
        [reply] = self._replies
        usage = reply.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.new_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.new_tokens,
        }


class EventSequence:
    """This numbers a stream's events, which come from both the job's thread and the event loop.

    Output reaches the loop a moment after it is numbered, and a keep-alive that was numbered in that moment would
    overtake it. So a keep-alive is an event only if all output had been handed over by the time of the one before.
    Otherwise it is a comment, which needs no number.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next_number = 0
        self._made = 0  # events of the output that have been numbered
        self._handed_over = 0  # those that are on their way to the loop
        self._arrived = 0  # those that were on their way at the last keep-alive, and so have been sent by now

    def numbered(self, event: Json) -> bytes:
        with self._lock:
            number = self._next_number
            self._next_number += 1
        return named_event(event | {"sequence_number": number})

    def output(self, events: Iterator[Json]) -> Iterator[bytes]:
        for event in events:
            with self._lock:
                self._made += 1
                encoded = self.numbered(event)
            yield encoded
            self._handed_over += 1

    def keep_alive(self, event: Json) -> bytes:
        with self._lock:
            if self._arrived == self._made:
                return self.numbered(event)
            self._arrived = self._handed_over
            return b": working\n\n"
