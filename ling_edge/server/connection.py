"""Cuts the connections of clients that have stalled, which uvicorn would keep open for ever."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from ling_edge.server.limits import ServerLimits

SHUTDOWN_SECONDS = 1  # for a client to read the end of its answer


def connection_class(limits: ServerLimits) -> type[asyncio.Protocol]:
    class Connection(H11Protocol):
        """This connection has a deadline whenever it is waiting for its client. Each new one replaces the last."""

        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._set_deadline(limits.receive_seconds, self._cut_unless_answering)

        def on_response_complete(self) -> None:
            if not self.flow.write_paused:
                self._set_deadline(limits.receive_seconds, self._cut_unless_answering)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._set_deadline(limits.stall_seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._set_deadline(limits.receive_seconds, self._cut_unless_answering)

        def shutdown(self) -> None:
            super().shutdown()
            self.loop.call_later(SHUTDOWN_SECONDS, self._cut_if_open)

        def connection_lost(self, exc: Exception | None) -> None:
            self._clear_deadline()
            super().connection_lost(exc)

        def _cut_if_open(self) -> None:
            if self in self.connections:
                self.transport.abort()

        def _cut_unless_answering(self) -> None:
            if not self.cycle or self.cycle.response_complete:
                self.transport.abort()

        def _set_deadline(self, seconds: float, action: Callable[[], object]) -> None:
            self._clear_deadline()
            self._deadline = self.loop.call_later(seconds, action)

        def _clear_deadline(self) -> None:
            if self._deadline:
                self._deadline.cancel()

    return Connection
