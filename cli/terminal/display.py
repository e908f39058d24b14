"""Results go to stdout; progress, notices and errors to stderr. No text is ever read as markup."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.filesize import decimal
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
messages = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUIET_SECONDS = 0.5  # work that ends sooner shows no bar
_LOG_SECONDS = 10  # between lines, where stderr is not a terminal


def printable(text: str) -> str:
    """Text from a model or its files must not drive the terminal."""
    return _CONTROLS.sub("", text)


def notify(text: str) -> None:
    messages.print(printable(text))


def show_error(text: str) -> None:
    messages.print(f"Error: {printable(text)}", style="red")


def folder_size(folder: Path) -> str:
    return decimal(sum(path.stat().st_size for path in folder.iterdir()))


def show_table(rows: Iterable[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 3))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows:
        table.add_row(name, printable(value))
    results.print(table, soft_wrap=False)


class Bars:
    """This is a `Progress` callback that draws the current stage, with the time left."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._stage = ""
        self._due = 0.0

    def __enter__(self) -> "Bars":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self._close()
            return
        if self._bar is None or stage != self._stage:
            self._close()
            self._bar = Progress(*_columns(stage, total), console=messages, transient=True, speed_estimate_period=300)
            self._bar.add_task(stage, total=total)
            self._stage = stage
            self._due = now + _first_delay(total)
        task = self._bar.tasks[0]
        self._bar.update(task.id, completed=done)
        if now >= self._due and messages.is_terminal:
            self._bar.start()
        elif now >= self._due and task.time_remaining is not None:
            messages.print(f"{stage}: {task.percentage:.0f}%, {task.time_remaining:.0f} s left")
            self._due = now + _LOG_SECONDS

    def _close(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()
        self._bar = None


def _columns(stage: str, total: int) -> list[ProgressColumn]:
    if total == 1:
        return [SpinnerColumn("line"), TextColumn(stage)]
    return [TextColumn(stage), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")]


def _first_delay(total: int) -> float:
    """Returns the seconds until a new stage is shown. A single step reports nothing more, so it cannot wait."""
    if not messages.is_terminal:
        return _LOG_SECONDS
    return _QUIET_SECONDS if total > 1 else 0
