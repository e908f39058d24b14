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


class ClientLeft(Refusal):
    """Nobody receives this refusal, so it shows only in the log and the metrics."""

    def __init__(self) -> None:
        super().__init__(499, "The client has left.", "client_left")
