"""The errors that clients are sent."""


class Refusal(Exception):
    """A refusal ends a request with an HTTP status and a message."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "2"} if self.status == 429 else {}
