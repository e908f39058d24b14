"""A stderr that never makes the server wait, as a full pipe or a paused terminal would."""

import io
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import TextIO

_BACKLOG = 10_000  # writes, each of about a line
_DRAIN_SECONDS = 1


class BackgroundWriter(io.TextIOBase):
    """This stream hands its text to a thread. What the backlog has no room for is dropped, and the gap is marked."""

    def __init__(self, target: TextIO, backlog: int = _BACKLOG) -> None:
        self._target = target
        self._is_terminal = target.isatty()
        self._backlog = backlog
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropping = False
        self._thread = threading.Thread(target=self._write_waiting, daemon=True)
        self._thread.start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._target.encoding

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        is_full = self._waiting.qsize() >= self._backlog
        if not is_full:
            self._waiting.put(text)
        elif not self._dropping:
            self._waiting.put("Some of the log is missing here, because stderr was not being read.\n")
        self._dropping = is_full
        return len(text)

    def finish(self) -> None:
        """Waits a moment for the backlog to be written."""
        self._waiting.put(None)
        self._thread.join(_DRAIN_SECONDS)

    def _write_waiting(self) -> None:
        for text in iter(self._waiting.get, None):
            with suppress(OSError):  # a closed pipe or a full disk is no reason to stop serving
                self._target.write(text)
                self._target.flush()


@contextmanager
def nonblocking_stderr() -> Iterator[None]:
    # The thread gets a file object of its own. Python aborts at exit if a stuck thread holds the lock of sys.stderr.
    target = open(2, "w", encoding=sys.stderr.encoding, errors="replace", closefd=False)  # noqa: SIM115
    writer = BackgroundWriter(target)
    try:
        with redirect_stderr(writer):
            yield
    finally:
        writer.finish()
