"""The routes. Requests are read and checked beside the running one, and then wait for the worker."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ling_edge.chat.model import Model
from ling_edge.engine.engine import ContextFull
from ling_edge.errors import LingEdgeError
from ling_edge.server.access import check_access
from ling_edge.server.protocols.answers import Answer, ChatAnswer, CompletionAnswer, Json
from ling_edge.server.protocols.requests import explain
from ling_edge.server.worker import Job, Refusal, Worker

MOST_REQUESTS = 32  # at a time, the running one included
_BODY_BYTES = 1 << 20
_BYTES_PER_TOKEN = 16
_BODY_SECONDS = 60
_KEEP_ALIVE_SECONDS = 10  # a long prompt or tool call sends nothing else, and proxies give up


def make_app(model: Model, name: str, worker: Worker, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ling-edge"}
    card["max_model_len"] = model.context
    admitted: dict[Job, asyncio.Task[None] | None] = {}
    checking = asyncio.Lock()  # tokenizing takes many times a text's memory

    async def answer(request: Request, kind: Callable[..., Answer]) -> Response:
        check_access(request.headers, key)
        if worker.fault:
            raise worker.fault.with_traceback(None)
        if len(admitted) >= MOST_REQUESTS:
            raise Refusal(429, f"The queue is full, with {MOST_REQUESTS} requests. Try again shortly.", "queue_full")
        admitted[job := Job()] = None
        try:
            body = await _body(request, _BODY_BYTES + _BYTES_PER_TOKEN * model.context)
            async with checking:
                made = await run_in_threadpool(_checked, kind, model, name, body, job.check)
        except BaseException:
            del admitted[job]
            raise
        job.pieces, admitted[job] = made.pieces(), asyncio.create_task(follow(request, job))
        worker.submit(job)
        if made.request.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(made, job), headers=headers, media_type="text/event-stream")
        pieces = []
        while isinstance(arrival := await job.arrivals.get(), dict):
            pieces.append(arrival)
        if arrival:
            raise arrival
        return Response(status_code=499) if job.cancelled else JSONResponse(made.whole(pieces))

    async def follow(request: Request, job: Job) -> None:
        """The message comes when the client has left, or when the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.cancelled, job.pieces = True, iter(())
        job.arrivals.put_nowait(None)
        del admitted[job]

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatAnswer)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionAnswer)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        check_access(request.headers, key)
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(request: Request) -> Response:
        check_access(request.headers, key)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "failed" if worker.fault else "ok"}, 503 if worker.fault else 200)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return JSONResponse(_error(refusal), refusal.status, {"Retry-After": "2"} if refusal.status == 429 else None)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models and /health"
        return await refuse(request, Refusal(error.status_code, f"{error.detail}. This server has {routes}."))

    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"The request is larger than {limit:,} bytes, far more than the context holds.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive whole within {_BODY_SECONDS} s.") from None
    return bytes(body)


def _checked(kind: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return kind(*arguments)
    except RecursionError:
        raise Refusal(400, "The request is nested too deeply.") from None
    except ValidationError as error:
        raise Refusal(400, explain(error)) from None
    except LingEdgeError as error:
        raise Refusal(400, str(error), "context_length_exceeded" if isinstance(error, ContextFull) else None) from None


def _error(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


async def _events(answer: Answer, job: Job) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"  # in ASCII, since some readers also split lines at U+2028

    while True:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                arrival = await job.arrivals.get()
        except TimeoutError:
            yield ": working\n\n"
            continue
        if not isinstance(arrival, dict):
            break
        yield event(answer.chunk(arrival))
    if arrival:
        yield event(_error(arrival))
    elif answer.request.stream_options.include_usage:
        yield event(answer.chunk(None))
    yield "data: [DONE]\n\n"
