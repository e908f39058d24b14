from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Told the stage of some long work, the units done, and the units in all."""


def no_progress(stage: str, done: int, total: int) -> None:
    pass
