"""The server's HTTP routes, and the middleware around them."""

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ling_edge.server.access.cors import Cors
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.body import discard_body
from ling_edge.server.error_response import ErrorResponse
from ling_edge.server.exchange import Exchange
from ling_edge.server.monitoring.metrics import Metrics
from ling_edge.server.monitoring.middleware import Monitor
from ling_edge.server.page.routes import add_page
from ling_edge.server.refusal import Refusal
from ling_edge.server.routes import Route
from ling_edge.server.service import Service, StillLoading


def make_app(service: Service, policy: AccessPolicy) -> ASGIApp:
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    metrics = Metrics(service)
    app.include_router(_guarded_routes(service, policy, metrics))
    add_page(app)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.intake is None:
            progress = service.progress
            return JSONResponse({"status": "loading", **progress._asdict()}, 503, StillLoading(progress).headers)
        if not service.is_healthy:
            return JSONResponse({"status": "failed"}, 503)
        return JSONResponse({"status": "ok"})

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        await discard_body(request)
        return ErrorResponse(refusal)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        await discard_body(request)
        routes = f"POST {', '.join(Route)}, and GET /v1/models, /health and /metrics"
        return ErrorResponse(Refusal(error.status_code, f"{error.detail}. This server has {routes}."), error.headers)

    return Monitor(Cors(app, policy), metrics, policy.key)


def _guarded_routes(service: Service, policy: AccessPolicy, metrics: Metrics) -> APIRouter:
    async def check_access(request: Request) -> None:
        policy.check(request.headers)

    router = APIRouter(dependencies=[Depends(check_access)])

    async def answer(request: Request) -> Response:
        return Exchange(service.loaded(), Route(request.scope["route"].path))

    for route in Route:
        router.add_api_route(route.value, answer, methods=["POST"])

    @router.get("/v1/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": service.name, "last_id": service.name}
        return JSONResponse({"object": "list", "data": [service.model_card()], **page})

    @router.get("/v1/models/{name:path}")
    async def one_model() -> Response:
        return JSONResponse(service.model_card())

    @router.get("/metrics")
    async def scrape() -> Response:
        return metrics.response()

    return router
