"""The one thread that runs the model, and the queue in which requests wait for it."""

import asyncio
import logging
import queue
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ling_edge.chat.model import Model
from ling_edge.engine.decoder import NotFinite
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import streams

_log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class _Cancelled(Exception):
    pass


class Job:
    """Made on the event loop. What arrives is a piece, a `Refusal`, or None at the end."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.arrivals: asyncio.Queue[Any] = asyncio.Queue()
        self.pieces: Iterator[Any] = iter(())
        self.cancelled = False

    def check(self) -> None:
        if self.cancelled:
            raise _Cancelled

    def send(self, arrival: Any) -> None:
        with suppress(RuntimeError):  # the server is shutting down
            self._loop.call_soon_threadsafe(self.arrivals.put_nowait, arrival)


class Worker:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.fault: Refusal | None = None  # once the device is lost

    def submit(self, job: Job | None) -> None:
        """None ends `run`."""
        self._waiting.put(job)

    def run(self) -> None:
        while True:
            with suppress(queue.Empty):  # Windows delivers no Ctrl-C during an endless wait
                if (job := self._waiting.get(timeout=1)) is None:
                    return
                job.send(self.fault or self._do(job))

    def _do(self, job: Job) -> Refusal | None:
        pieces = job.pieces
        job.pieces = iter(())
        try:
            for piece in pieces:
                job.check()
                job.send(piece)
        except _Cancelled:
            pass
        except LingEdgeError as error:
            return Refusal(500 if isinstance(error, NotFinite) else 400, str(error))
        except Exception as error:
            return self._failure(error)
        return None

    def _failure(self, error: Exception) -> Refusal:
        _log.error("A request failed.", exc_info=error)
        self._model.engine.prefiller.forget()
        try:  # an error that has ruined a GPU's context comes back from every later call
            streams(self._model.engine.model.backend.device).synchronize()
        except RuntimeError as lasting:
            self.fault = Refusal(503, f"The device has failed ({str(lasting).splitlines()[0]}). Restart the server.")
            return self.fault
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return Refusal(500, "The server ran out of memory. Shorten the prompt, or close other programs.")
        return Refusal(500, f"The request failed ({type(error).__name__}). The server's log has the cause.")
