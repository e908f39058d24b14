"""How each client is set up and started. Its settings are the code blocks of its section in docs/agents.md."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools.agents.task import COMMAND, FOLLOW_UP, REQUEST, RIGHT_LINE, WRONG_LINE, Calls, call

_MANUAL = Path(__file__).parents[2] / "docs" / "agents.md"
_PROGRAMS = Path(__file__).parent / "programs"


class Client(NamedTuple):
    """A client is a program that the manual sets up."""

    heading: str  # of its section
    version: str  # the command that prints it
    runs: list[str]  # for each run, what is added to the section's last command so that it works unattended
    calls: Callable[[Path], Calls] | None  # given the project's folder; None for a client that is no agent
    settings_file: str | None = None  # where the section's TOML or JSON goes, under HOME

    def command(self, home: Path) -> str:
        """Writes the client's settings under `home`, and returns the shell lines for all of its runs."""
        section = _MANUAL.read_text().split(f"\n## {self.heading}\n")[1].split("\n## ")[0]
        blocks = dict(re.findall(r"```(\w+)\n(.*?)\n```", section, re.DOTALL))
        lines = blocks.pop("sh")
        if self.settings_file:
            path = home / self.settings_file
            path.parent.mkdir(parents=True, exist_ok=True)
            [settings] = blocks.values()
            path.write_text(settings)
        return "\n".join(f"{lines} {arguments}" for arguments in self.runs)


def _claude_calls(project: Path) -> Calls:
    program = str(project / "total.py")
    return Calls(
        call("Read", file_path=program),
        call("Read", file_path=str(project / "plot.png")),
        call("Edit", file_path=program, old_string=WRONG_LINE, new_string=RIGHT_LINE),
        call("Bash", command=COMMAND, description="Run the program"),
    )


def _codex_calls(project: Path) -> Calls:
    change = f"*** Begin Patch\n*** Update File: total.py\n@@\n-{WRONG_LINE}\n+{RIGHT_LINE}\n*** End Patch"
    return Calls(
        call("exec_command", cmd="cat total.py", yield_time_ms="10000"),
        call("view_image", path=str(project / "plot.png")),
        call("exec_command", cmd=f"apply_patch <<'END'\n{change}\nEND"),
        call("exec_command", cmd=COMMAND),
    )


def _opencode_calls(project: Path) -> Calls:
    program = str(project / "total.py")
    return Calls(
        call("read", filePath=program),
        call("read", filePath=str(project / "plot.png")),
        call("edit", filePath=program, oldString=WRONG_LINE, newString=RIGHT_LINE),
        call("bash", command=COMMAND),
    )


def _library_calls(project: Path) -> Calls:
    return Calls(
        call("read", path="total.py"),
        call("size", path="plot.png"),
        call("edit", path="total.py", old=WRONG_LINE, new=RIGHT_LINE),
        call("run", command=COMMAND),
    )


def _python_version(package: str) -> str:
    return f"python -c \"from importlib.metadata import version; print(version('{package}'))\""


def _library(package: str) -> Client:
    arguments = shlex.join([str(_PROGRAMS / "agent.py"), package, REQUEST, FOLLOW_UP])
    return Client("Agent libraries", _python_version(package), [f"\npython {arguments}"], _library_calls)


_REQUEST = shlex.quote(REQUEST)
_FOLLOW_UP = shlex.quote(FOLLOW_UP)
_CLAUDE = "--allowedTools Read,Edit,Bash -p"
_CODEX = "-c analytics.enabled=false exec --skip-git-repo-check --sandbox workspace-write"
CLIENTS = {
    "claude": Client(
        "Claude Code",
        "claude --version",
        [f"{_CLAUDE} {_REQUEST}", f"{_CLAUDE} --continue {_FOLLOW_UP}"],
        _claude_calls,
    ),
    "codex": Client(
        "Codex",
        "codex --version",
        [f"{_CODEX} {_REQUEST}", f"{_CODEX} resume --last {_FOLLOW_UP}"],
        _codex_calls,
        ".codex/config.toml",
    ),
    "opencode": Client(
        "opencode",
        "opencode --version",
        [f"run {_REQUEST}", f"run --continue {_FOLLOW_UP}"],
        _opencode_calls,
        ".config/opencode/opencode.json",
    ),
    "openai-agents": _library("openai-agents"),
    "pydantic-ai": _library("pydantic-ai-slim"),
    "lm-eval": Client("lm-eval", _python_version("lm_eval"), [f"--include_path {shlex.quote(str(_PROGRAMS))}"], None),
}
