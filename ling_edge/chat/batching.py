"""Lets replies that are read one after another be generated side by side."""

from collections import deque
from collections.abc import Iterable, Iterator


def started_ahead[Started](starts: Iterable[Started], count: int) -> Iterator[Started]:
    """Yields the items in order, but takes each from `starts` up to `count` places early, which starts its reply."""
    window = deque[Started]()
    for started in starts:
        window.append(started)
        if len(window) == count:
            yield window.popleft()
    yield from window
