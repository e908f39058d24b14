"""Takes one request from its body, through its checks and the worker, to the last byte of its answer."""

import asyncio
from contextlib import nullcontext

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ling_edge.chat.model import Model
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.base import Adapter
from ling_edge.server.queue import Job, Queue
from ling_edge.server.refusal import Refusal
from ling_edge.server.worker import Worker, refusal_for

_BODY_BYTES = 1 << 20
_BYTES_PER_TOKEN = 16
_SMALL_BODY_BYTES = 1 << 18
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def error_response(refusal: Refusal) -> Response:
    return JSONResponse(refusal.body, refusal.status, refusal.headers)


class Intake:
    """The intake reads and checks requests beside the running one, and hands those that pass to the worker."""

    def __init__(self, model: Model, name: str, queue: Queue, worker: Worker, defaults: RequestDefaults) -> None:
        self._defaults = defaults
        self.queue = queue
        self._model = model
        self._name = name
        self._worker = worker
        self._large_checks = asyncio.Semaphore(2)  # tokenizing takes many times a text's memory

    async def take_in(self, request: Request, job: Job, protocol: type[Adapter]) -> Adapter:
        await self._read_body(request, job)
        if self._worker.fault:
            raise self._worker.fault.with_traceback(None)
        self.queue.admit(job)
        body = bytes(job.body)
        job.body.clear()
        turn = self._large_checks if len(body) > _SMALL_BODY_BYTES else nullcontext()
        async with turn:
            adapter = await run_in_threadpool(protocol, self._model, self._name, body, job.check, self._defaults)
        if not protocol.needs_model:
            job.unsent += b"".join(adapter.output())
            job.end()
        if not job.ended:
            if adapter.streams:
                job.unsent += adapter.opening_events()
            job.work = adapter.output()
            self._worker.submit(job)
        return adapter

    async def _read_body(self, request: Request, job: Job) -> None:
        limit = _BODY_BYTES + _BYTES_PER_TOKEN * self._model.context
        too_large = Refusal(413, f"The request is larger than {limit:,} bytes, far more than the context holds.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        seconds = self.queue.limits.receive_seconds
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    self.queue.receive(job, chunk)
                    if len(job.body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The request did not arrive whole within {seconds:g} s.") from None


class Exchange(Response):
    """This response runs its own request. It waits only on the job, so it answers at once whenever the job is ended."""

    def __init__(self, intake: Intake, protocol: type[Adapter]) -> None:
        super().__init__()
        self._intake = intake
        self._protocol = protocol
        self._adapter: Adapter | None = None  # once the request has passed its checks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._intake.queue.open_job() as job:
            listening = asyncio.create_task(self._listen(Request(scope, receive), job))
            try:
                await job.wait_until(lambda: self._adapter)
                if self._adapter and self._adapter.streams:
                    await _send_stream(job, self._adapter, self._intake.queue.limits.keep_alive_seconds, send)
                    return
                await job.wait_until(lambda: job.ended)
                if job.refusal:
                    await JSONResponse(self._protocol.error_body(job.refusal), job.refusal.status, job.refusal.headers)(
                        scope, receive, send
                    )
                else:
                    await _send_whole(job, send)
            finally:
                listening.cancel()

    async def _listen(self, request: Request, job: Job) -> None:
        """Takes the request in, and then watches for the client to leave."""
        try:
            self._adapter = await self._intake.take_in(request, job, self._protocol)
        except Exception as error:
            job.end(refusal_for(error))
            return
        job.changed.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.drop(Refusal(499, "The client has left."))


async def _send_whole(job: Job, send: Send) -> None:
    await _send_headers({"content-type": "application/json", "content-length": str(len(job.unsent))}, send)
    while job.unsent:
        await _send_block(job.take(), send)
    if not job.dropped:  # otherwise the connection is closed, which tells the client that something is missing
        await _send_block(b"", send, last=True)


async def _send_stream(job: Job, adapter: Adapter, keep_alive_seconds: float, send: Send) -> None:
    await _send_headers(_STREAM_HEADERS, send)
    while job.unsent or not job.ended:
        try:
            async with asyncio.timeout(keep_alive_seconds):
                await job.wait_until(lambda: job.unsent)
        except TimeoutError:
            await _send_block(adapter.keep_alive(), send)
        else:
            await _send_block(job.take(), send)
    if not job.dropped:
        await _send_block(adapter.closing_events(job.refusal), send, last=True)


async def _send_headers(headers: dict[str, str], send: Send) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _send_block(block: bytes, send: Send, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": block, "more_body": not last})
