"""Keeps a record of each request, and reports it when the request ends."""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ling_edge.server.monitoring.metrics import Metrics
from ling_edge.server.monitoring.record import RequestRecord, attach_record
from ling_edge.server.monitoring.request_log import log_request


class Monitor:
    """This middleware is the outermost one, so that it sees every request. It is given the key in order to hide it."""

    def __init__(self, app: ASGIApp, metrics: Metrics, key: str | None) -> None:
        self._app = app
        self._metrics = metrics
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(scope["method"], scope["path"], Headers(scope=scope).get("origin"))
        attach_record(scope, record)

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.sent_status = message["status"]
            await send(message)

        started = time.monotonic()
        try:
            await self._app(scope, receive, note_status)
        finally:
            record.seconds = time.monotonic() - started
            record.route = scope["route"].path_format if "route" in scope else None
            self._metrics.observe(record)
            log_request(record, self._key)
