"""The state behind the routes: first how far the loading has got, and then the model."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from ling_edge.server.limits import ServerLimits
from ling_edge.server.queue import Queue
from ling_edge.server.refusal import Refusal

if TYPE_CHECKING:
    from ling_edge.chat.model import Model
    from ling_edge.server.defaults import RequestDefaults
    from ling_edge.server.intake import Intake
    from ling_edge.server.worker import Worker


class LoadProgress(NamedTuple):
    """This is the last report of the download, conversion or loading."""

    stage: str
    done: int
    total: int


class StillLoading(Refusal):
    """This refusal tells a client how far the loading has got, and to come back."""

    def __init__(self, progress: LoadProgress) -> None:
        share = f": {progress.done / progress.total:.0%}" if progress.total > 1 else ""
        super().__init__(503, f"The model is loading ({progress.stage}{share}). Try again shortly.", "model_loading")

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "5"}


class Service:
    """A service is one model under its name. The thread that loads the model calls `report`, and then `start`."""

    def __init__(self, name: str, limits: ServerLimits) -> None:
        self.name = name
        self.queue = Queue(limits)
        self.progress = LoadProgress("Starting", 0, 1)
        self.intake: Intake | None = None  # once the model has loaded
        self._created = datetime.now(UTC).replace(microsecond=0)

    def report(self, stage: str, done: int, total: int) -> None:
        self.progress = LoadProgress(stage, done, total)

    def start(self, model: "Model", defaults: "RequestDefaults") -> "Worker":
        """Begins to take requests in. They are answered while the caller runs the worker."""
        from ling_edge.server.intake import Intake  # which imports torch

        self.intake = Intake(model, self.name, defaults, self.queue)
        return self.intake.worker

    def stop(self) -> None:
        if self.intake:
            self.intake.worker.stop()

    @property
    def is_healthy(self) -> bool:
        return self.intake is not None and self.intake.worker.fault is None

    def running(self) -> int:
        """Counts the sequences that have their turn. A request has one for each of its choices."""
        return len(self.intake.model.engine.scheduler.running) if self.intake else 0

    def waiting(self) -> int:
        in_engine = len(self.intake.model.engine.scheduler.waiting) if self.intake else 0
        return self.queue.being_checked() + in_engine

    def loaded(self) -> "Intake":
        """Returns the intake, or refuses the request that needs it."""
        if self.intake is None:
            raise StillLoading(self.progress)
        return self.intake

    def model_card(self) -> dict[str, Any]:
        """Describes the model with the fields of OpenAI, vLLM and Anthropic, which do not clash."""
        context = self.loaded().model.context
        return {
            "id": self.name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "ling-edge",
            "max_model_len": context,
            "type": "model",
            "display_name": self.name,
            "created_at": self._created.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }
