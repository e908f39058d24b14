"""Sends a refusal in the protocol that the client speaks."""

from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ling_edge.server.monitoring.record import record_of
from ling_edge.server.protocols.errors import anthropic_error, openai_error
from ling_edge.server.refusal import Refusal
from ling_edge.server.routes import Route


class ErrorResponse(Response):
    """This response chooses the form of its body when it sees the request, and notes the refusal for the log."""

    def __init__(self, refusal: Refusal, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._refusal = refusal
        self._extra_headers = {**refusal.headers, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal
        record_of(scope).refusal = refusal
        body = anthropic_error(refusal) if _speaks_anthropic(scope) else openai_error(refusal)
        await JSONResponse(body, refusal.status, self._extra_headers)(scope, receive, send)


def _speaks_anthropic(scope: Scope) -> bool:
    """Only a header tells clients apart on the routes that the two APIs share, and on those that do not exist."""
    path = scope["path"]
    if path.startswith(Route.MESSAGES):
        return True
    if path.startswith((Route.CHAT_COMPLETIONS, Route.COMPLETIONS, Route.RESPONSES)):
        return False
    return "anthropic-version" in Headers(scope=scope)
