"""The one thread on which every engine of the process runs its model.

Two passes at once would fight over the cores, and a GPU cannot record a graph while another thread waits for it.
Callers only put into and take from simple queues, which Ctrl-C cannot leave locked.
"""

import atexit
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from ling_edge.errors import LingEdgeError

_PATIENCE = 0.25  # seconds; Windows delivers no Ctrl-C during an endless wait


class EngineThread:
    """This thread runs the functions that are posted to it, in order. It holds nothing between them."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="ling-edge engine", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def post(self, job: Callable[[], object]) -> None:
        """Adds a function, which must not raise. Any thread may call this."""
        self._jobs.put(job)

    def call[Result](self, work: Callable[[], Result]) -> Result:
        """Runs a function on the thread, and returns its result or raises its error."""
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def job() -> None:
            try:
                outcomes.put((work(), None))
            except BaseException as error:
                outcomes.put((None, error))

        self.post(job)
        result, error = self.receive(outcomes)
        if error:
            raise error
        return result

    def drain(self) -> None:
        """Waits for the posted jobs and for those that they post, after which an ended generation holds no engine."""
        self.call(tuple)
        self.call(tuple)

    def receive[Item](self, items: SimpleQueue[Item], meanwhile: Callable[[], object] = tuple) -> Item:
        """Waits for an item that the thread will send, and calls `meanwhile` now and then."""
        while self._thread.is_alive():
            try:
                return items.get(timeout=_PATIENCE)
            except Empty:
                pass
            meanwhile()
        raise LingEdgeError("A model cannot run in a forked process, or once Python is exiting. Use a new process.")

    def _run(self) -> None:
        while not self._stopping:
            self._jobs.get()()

    def _stop(self) -> None:
        """Lets the jobs that were posted end, since Python would otherwise free the memory under their kernels."""
        self.post(lambda: setattr(self, "_stopping", True))
        self._thread.join()


_started: list[EngineThread] = []


def engine_thread() -> EngineThread:
    """Starts the thread on its first use. If two callers start one at once, both get the same, and the other idles."""
    if not _started:
        _started.append(EngineThread())
    return _started[0]
