"""Checks requests while others run, and hands those that pass to the worker."""

import asyncio
from contextlib import nullcontext

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ling_edge.chat.model import Model
from ling_edge.server.body import BodyReader
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.base import Adapter
from ling_edge.server.protocols.chat_completions import ChatCompletions
from ling_edge.server.protocols.completions import Completions
from ling_edge.server.protocols.messages import CountTokens, Messages
from ling_edge.server.protocols.responses import Responses
from ling_edge.server.queue import Job, Queue
from ling_edge.server.routes import Route
from ling_edge.server.tokenizing import Detokenize, Tokenize
from ling_edge.server.worker import Worker, refusal_for

_ADAPTERS: dict[Route, type[Adapter]] = {
    Route.CHAT_COMPLETIONS: ChatCompletions,
    Route.COMPLETIONS: Completions,
    Route.RESPONSES: Responses,
    Route.MESSAGES: Messages,
    Route.COUNT_TOKENS: CountTokens,
    Route.TOKENIZE: Tokenize,
    Route.DETOKENIZE: Detokenize,
}
_SMALL_BODY_BYTES = 1 << 18


class Intake:
    """The intake turns a request into an adapter, whose output is the work of a job."""

    def __init__(self, model: Model, name: str, defaults: RequestDefaults, queue: Queue) -> None:
        self.model = model
        self.queue = queue
        self.worker = Worker(model)
        self._name = name
        self._defaults = defaults
        self._bodies = BodyReader(queue, model.context)
        self._large_checks = asyncio.Semaphore(2)  # tokenizing takes many times a text's memory

    async def take_in(self, request: Request, route: Route, job: Job) -> Adapter | None:
        """Returns the adapter of a request that has passed its checks. Otherwise it ends the job with the reason."""
        try:
            await self._bodies.read(request, job)
            if self.worker.fault:
                raise self.worker.fault.with_traceback(None)
            return await self._start(_ADAPTERS[route], job)
        except Exception as error:
            job.end(refusal_for(error))
            return None

    async def _start(self, protocol: type[Adapter], job: Job) -> Adapter:
        body = bytes(job.body)
        if protocol.needs_model:  # otherwise the job takes no place, and so its body goes on counting as unfinished
            self.queue.admit(job)
            job.body.clear()
        turn = self._large_checks if len(body) > _SMALL_BODY_BYTES else nullcontext()
        async with turn:
            adapter = await run_in_threadpool(protocol, self.model, self._name, body, job.check, self._defaults)
            if adapter.streams:
                job.add_output(adapter.opening_events())
            if not adapter.needs_model:
                await _answer_at_once(adapter, job)
        if not job.ended:
            job.assign(adapter.output())
            self.worker.submit(job)
        return adapter


async def _answer_at_once(adapter: Adapter, job: Job) -> None:
    """An error ends the job here, so that a stream is still sent, with the error as its last event."""
    try:
        job.add_output(await run_in_threadpool(b"".join, adapter.output()))
    except Exception as error:
        job.end(refusal_for(error))
    else:
        job.end()
