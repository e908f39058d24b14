"""Asks yes or no, where there is someone to ask."""

import os
import sys
from contextlib import suppress

from ling_edge.cli.terminal.display import notify, printable
from ling_edge.cli.terminal.piped import is_terminal


def can_ask() -> bool:
    """Whether a question would be seen, and its answer could be read."""
    if not (is_terminal() and sys.stderr.isatty()):
        return False
    if sys.platform != "win32":
        with suppress(OSError):  # a terminal that does not control this process has no foreground
            return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()  # reading would stop a background job
    return True


def ask(question: str, patience: float | None = None) -> bool:
    """Returns whether the answer is yes. It raises TimeoutError if none comes within `patience` seconds."""
    import asyncio

    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    async def read_answer() -> str:
        try:
            return await session.prompt_async(handle_sigint=False)
        except (EOFError, KeyboardInterrupt):
            return ""

    # A server replaces sys.stderr with a queue, and the line editor needs the terminal itself.
    session: PromptSession[str] = PromptSession(f"{printable(question)} [y/N] ", output=create_output(sys.__stderr__))
    answer = asyncio.run(asyncio.wait_for(read_answer(), patience))
    return answer.strip().lower() in ("y", "yes")


def confirm_long_work(question: str, patience: float | None = None) -> bool:
    """Work goes ahead unless someone declines it, so that scripts and services run unattended."""
    if not can_ask():
        return True
    if patience:
        question += f" With no answer, it starts in {patience:g} seconds."
    try:
        return ask(question, patience)
    except TimeoutError:
        notify("There was no answer, so the work goes ahead. Ctrl-C stops it, and --yes skips the question.")
        return True
