"""The settings that the server's owner chose for requests that leave them out."""

from dataclasses import dataclass, field

from ling_edge.engine.sampling import Options, Sampling


@dataclass(frozen=True)
class RequestDefaults:
    """These stand in for what a client does not send. Whatever a request does say wins."""

    think: bool = True
    reasoning_budget: int | None = None
    sampling: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        Sampling().updated(**self.sampling)  # a slip is found now, and not by each request after a long load
