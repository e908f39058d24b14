"""The question before long work, on a pseudo-terminal."""

import shlex
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")

PROGRAM = """
import sys
from ling_edge.cli.terminal.questions import confirm_long_work
from ling_edge.server.monitoring.stderr import nonblocking_stderr
with nonblocking_stderr():
    answers = [confirm_long_work("Go?", float(patience) or None) for patience in sys.argv[1:]]
print("answers", answers)
"""


def at_terminal(arguments):
    pexpect = pytest.importorskip("pexpect")
    command = f"set -m; {shlex.join([sys.executable, '-c', PROGRAM])} {arguments}"
    return pexpect.spawn("sh", ["-c", command], encoding="utf-8", timeout=60)


def test_only_a_yes_or_an_unwatched_terminal_goes_ahead(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    with at_terminal("0 0 0 50 0.01") as child:
        for keys in (" Yes\r", "\r", "\x03", "n\r"):
            child.expect_exact("\x1b[?2004h")  # the line editor is ready
            child.send(keys)
        child.expect_exact("answers [True, False, False, False, True]")


@pytest.mark.parametrize("ending", ["< /dev/null", "2> /dev/null", "& wait"])
def test_nothing_is_asked_where_nobody_could_answer(ending):
    with at_terminal(f"0 {ending}") as child:
        child.expect_exact("answers [True]")
        assert "Go?" not in child.before
