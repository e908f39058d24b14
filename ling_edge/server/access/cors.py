"""Answers browsers' preflight requests, and adds the CORS headers to every other answer."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.error_response import ErrorResponse
from ling_edge.server.refusal import Refusal


class Cors(CORSMiddleware):
    """This is Starlette's middleware, with the origins that a policy allows."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        super().__init__(
            app,
            allow_methods=["*"],
            allow_headers=["*"],  # each SDK sends some of its own
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
        self._policy = policy

    def is_allowed_origin(self, origin: str) -> bool:
        return self._policy.allows_origin(origin)

    def preflight_response(self, request_headers: Headers) -> Response:
        try:
            self._policy.check_origin(request_headers["origin"])
        except Refusal as refusal:
            return ErrorResponse(refusal)
        return super().preflight_response(request_headers)
