"""What is known about one request, apart from its text."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.types import Scope

from ling_edge.server.refusal import Refusal

if TYPE_CHECKING:
    from ling_edge.engine.sequence import Usage


@dataclass
class RequestRecord:
    """A record is filled in as its request is answered, and then goes to the log and the metrics."""

    method: str
    path: str
    origin: str | None
    route: str | None = None  # the pattern that matched the path
    sent_status: int = 500  # which uvicorn sends for an app that has sent none
    refusal: Refusal | None = None
    seconds: float = 0.0
    queue_seconds: float | None = None  # from its arrival until the model took it up
    usages: list["Usage"] = field(default_factory=list)  # one for each choice

    @property
    def status(self) -> int:
        """A stream that fails has already sent a 200, so its refusal says more."""
        return self.refusal.status if self.refusal else self.sent_status


def record_of(scope: Scope) -> RequestRecord:
    return scope["ling_edge.record"]


def attach_record(scope: Scope, record: RequestRecord) -> None:
    scope["ling_edge.record"] = record
