"""The server's HTTP routes."""

import pkgutil
import time

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from ling_edge.chat.model import Model
from ling_edge.server.access import check_access
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.exchange import Exchange, Intake, error_response
from ling_edge.server.page.routes import add_page
from ling_edge.server.protocols.chat_completions import ChatCompletions
from ling_edge.server.protocols.completions import Completions
from ling_edge.server.queue import Queue
from ling_edge.server.refusal import Refusal
from ling_edge.server.worker import Worker


def make_app(
    model: Model, name: str, key: str | None, queue: Queue, worker: Worker, defaults: RequestDefaults
) -> FastAPI:
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    intake = Intake(model, name, queue, worker, defaults)
    add_page(app)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ling-edge",
        "max_model_len": model.context,
    }

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        check_access(request.headers, key)
        return Exchange(intake, ChatCompletions)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        check_access(request.headers, key)
        return Exchange(intake, Completions)

    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        check_access(request.headers, key)
        return Exchange(intake, pkgutil.resolve_name("ling_edge.server.protocols.messages:Messages"))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        check_access(request.headers, key)
        return Exchange(intake, pkgutil.resolve_name("ling_edge.server.protocols.messages:CountTokens"))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        check_access(request.headers, key)
        return Exchange(intake, pkgutil.resolve_name("ling_edge.server.protocols.responses:Responses"))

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
        if worker.fault:
            return JSONResponse({"status": "failed"}, 503)
        return JSONResponse({"status": "ok"})

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return error_response(refusal)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models and /health"
        return error_response(Refusal(error.status_code, f"{error.detail}. This server has {routes}."))

    return app
