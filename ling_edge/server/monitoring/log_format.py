"""Turns the server's log records into text that is safe to show and to keep."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ling_edge.progress import Notify

_LONGEST_MESSAGE = 500


class _Handler(logging.Handler):
    """This handler shows a message on one line, and an exception without its message, which may quote a request."""

    def __init__(self, notify: Notify) -> None:
        super().__init__()
        self._notify = notify
        self._clock = logging.Formatter(datefmt="%Y-%m-%d %H:%M:%S")

    def emit(self, record: logging.LogRecord) -> None:
        time = self._clock.formatTime(record, self._clock.datefmt)
        lines = [f"{time} {_escaped(record.getMessage().strip()[:_LONGEST_MESSAGE])}"]
        if record.exc_info and record.exc_info[1]:
            lines.append(_places(record.exc_info[1]))
        self._notify("\n".join(lines))


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _places(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


@contextmanager
def logging_to(notify: Notify) -> Iterator[None]:
    """Shows the lines of requests, the adapters' notices, and the warnings of this package and of uvicorn."""
    handler = _Handler(notify)
    logging.getLogger("ling_edge.server").setLevel(logging.INFO)
    loggers = (logging.getLogger("ling_edge"), logging.getLogger("uvicorn"))
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
