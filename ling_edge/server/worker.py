"""Gives each job a thread, which takes its tokens from the engine and turns them into its answer."""

import logging
import queue
import threading

import torch

from ling_edge.chat.model import Model
from ling_edge.engine.sequence import ContextFull, NotFinite
from ling_edge.errors import DamagedModel, LingEdgeError
from ling_edge.kernels.interface import streams
from ling_edge.server.queue import Job, JobEnded
from ling_edge.server.refusal import Refusal

_log = logging.getLogger(__name__)


def refusal_for(error: Exception) -> Refusal:
    """Returns what a client is told about an error in checking or answering its request."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, NotFinite):
        return Refusal(500, str(error))
    if isinstance(error, ContextFull):
        return Refusal(400, str(error), "context_length_exceeded")
    if isinstance(error, LingEdgeError):
        return Refusal(400, str(error))
    _log.error("A request failed.", exc_info=error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Refusal(500, "The server ran out of memory. Shorten the prompt, or close other programs.")
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]  # the log leaves this out, as it may quote text
    return Refusal(500, f"The request failed ({cause}). The server's log says where.")


class Worker:
    """The worker runs all submitted jobs side by side. The engine decides when each has its turn."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.fault: Refusal | None = None  # every job gets this, once the device is lost or the files have changed

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def stop(self) -> None:
        """Makes `run` return after the jobs that were submitted before."""
        self._waiting.put(None)

    def run(self) -> None:
        threads: list[threading.Thread] = []
        while True:
            try:
                job = self._waiting.get(timeout=1)  # Windows delivers no Ctrl-C during an endless wait
            except queue.Empty:
                continue
            if job is None:
                break
            threads = [each for each in threads if each.is_alive()]
            threads.append(threading.Thread(target=self._answer, args=(job,), name="ling-edge request", daemon=True))
            threads[-1].start()
        for thread in threads:
            thread.join()

    def _answer(self, job: Job) -> None:
        job.post_end(self.fault or self._do(job))

    def _do(self, job: Job) -> Refusal | None:
        work = job.work
        job.work = iter(())  # so that this thread, and not the loop's, closes a generation that is left unfinished
        try:
            for output in work:
                job.check()
                job.post_output(output)
        except JobEnded:
            pass
        except DamagedModel as error:
            self.fault = Refusal(503, f"{error} Restart the server.")
            return self.fault
        except LingEdgeError as error:
            return refusal_for(error)
        except Exception as error:
            refusal = refusal_for(error)
            self._check_device()
            return self.fault or refusal
        return None

    def _check_device(self) -> None:
        engine = self._model.engine
        try:  # an error that has ruined a GPU's context comes back from every later call
            engine.call(streams(engine.model.backend.device).synchronize)
        except RuntimeError as lasting:
            cause = str(lasting).splitlines()[0]
            self.fault = Refusal(503, f"The device has failed ({cause}). Restart the server.")
