"""The callbacks through which long work reports its progress and its notices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int], None]
"""Is called with the stage of some long work, the units done, and the units in all."""

Notify = Callable[[str], None]
"""Is called with a sentence that the user should see."""

COMPILING = "Preparing the kernels, which is slow only the first time"


@contextmanager
def single_step(progress: Progress, stage: str) -> Iterator[None]:
    progress(stage, 0, 1)
    yield
    progress(stage, 1, 1)


def no_notices(notice: str) -> None:
    pass


def no_progress(stage: str, done: int, total: int) -> None:
    pass
