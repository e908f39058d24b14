"""Takes one request from its first byte, through the intake and the worker, to the last byte of its answer."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ling_edge.server.error_response import ErrorResponse
from ling_edge.server.monitoring.record import record_of
from ling_edge.server.queue import Job
from ling_edge.server.refusal import ClientLeft
from ling_edge.server.routes import Route

if TYPE_CHECKING:
    from ling_edge.server.intake import Intake
    from ling_edge.server.protocols.base import Adapter

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Exchange(Response):
    """This response runs its own request. It waits only on the job, so it answers at once whenever the job is ended."""

    def __init__(self, intake: "Intake", route: Route) -> None:
        super().__init__()
        self._intake = intake
        self._route = route
        self._adapter: Adapter | None = None  # once the request has passed its checks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._intake.queue.open_job() as job:
            listening = asyncio.create_task(self._listen(Request(scope, receive), job))
            try:
                await self._answer(job, scope, receive, send)
            finally:
                listening.cancel()
        record = record_of(scope)
        record.refusal = job.refusal
        record.usages = list(self._adapter.usages) if self._adapter else []
        if job.queue_seconds is not None:
            record.queue_seconds = job.queue_seconds + sum(usage.queue_seconds for usage in record.usages[:1])

    async def _listen(self, request: Request, job: Job) -> None:
        """Takes the request in, and then watches for the client to leave."""
        self._adapter = await self._intake.take_in(request, self._route, job)
        if self._adapter is None:
            return
        job.changed.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.drop(ClientLeft())

    async def _answer(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        await job.wait_until(lambda: self._adapter)
        if self._adapter and self._adapter.streams:
            await _send_stream(job, self._adapter, self._intake.queue.limits.keep_alive_seconds, send)
            return
        await job.wait_until(lambda: job.ended)
        if job.refusal:
            await ErrorResponse(job.refusal)(scope, receive, send)
        else:
            await _send_whole(job, send)


async def _send_whole(job: Job, send: Send) -> None:
    await _send_headers({"content-type": "application/json", "content-length": str(len(job.unsent))}, send)
    while job.unsent:
        await _send_block(job.take(), send)
    if not job.dropped:  # otherwise the connection is closed, which tells the client that something is missing
        await _send_block(b"", send, last=True)


async def _send_stream(job: Job, adapter: "Adapter", keep_alive_seconds: float, send: Send) -> None:
    await _send_headers(_STREAM_HEADERS, send)
    while job.unsent or not job.ended:
        with suppress(TimeoutError):
            async with asyncio.timeout(keep_alive_seconds):
                await job.wait_until(lambda: job.unsent)
        if job.unsent:
            await _send_block(job.take(), send)
        elif not job.ended:
            await _send_block(adapter.keep_alive(), send)
    if not job.dropped:
        await _send_block(adapter.closing_events(job.refusal), send, last=True)


async def _send_headers(headers: dict[str, str], send: Send) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _send_block(block: bytes, send: Send, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": block, "more_body": not last})
