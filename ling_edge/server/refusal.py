"""The errors that clients are sent."""

from typing import Any


class Refusal(Exception):
    """A refusal ends a request with an HTTP status and a message."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "2"} if self.status == 429 else {}
