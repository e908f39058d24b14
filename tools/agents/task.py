"""The task that each agent is led through, and the replies that lead it."""

import base64
from pathlib import Path
from typing import NamedTuple

REQUEST = "Mend the sum in total.py, and run it."
FOLLOW_UP = "Did you change anything else?"
COMMAND = "python3 total.py"
WRONG_LINE = "total = sum(range(4))"
RIGHT_LINE = "total = sum(range(5))"
ANSWER = "The sum is now 10."

_PROGRAM = f"""{WRONG_LINE}
open("result.txt", "w").write(str(total))
print("The total is", total)
"""
_ONE_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


class Calls(NamedTuple):
    """These are the task's four steps, as calls to one agent's own tools."""

    read: str
    view: str
    edit: str
    run: str


class Step(NamedTuple):
    """A step is a reply, and text that its prompt must hold to show that the step before it worked."""

    evidence: str
    reply: str


def call(name: str, **arguments: str) -> str:
    """Spells a call with a line break between its arguments, which Ling may write and its template does not."""
    pairs = [f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items()]
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def steps(calls: Calls) -> list[Step]:
    """Each reply has white space that the template would not reproduce."""
    return [
        Step(REQUEST, f"\nI should read the file first.\n</think>\n\nLet me look. \n\n{calls.read}"),
        Step(WRONG_LINE, f"\nThere is a picture too.\n\n</think>\n{calls.view}\n"),
        Step("", f"\nThe range ends one early.</think>Here is the fix.\n{calls.edit}\n\nThen I will run it."),
        Step("", f"\nNow to run it.\n</think>\n\n{calls.run}"),
        Step("The total is 10", f"\nThat is right.\n</think>\n\n{ANSWER}\n"),
        Step(FOLLOW_UP, "\nIt was one line.\n</think>\n\nNothing else."),
    ]


def prepare(project: Path) -> None:
    project.mkdir(parents=True)
    (project / "total.py").write_text(_PROGRAM)
    (project / "plot.png").write_bytes(base64.b64decode(_ONE_PIXEL))


def is_done(project: Path) -> bool:
    """Only running the edited program writes this result."""
    result = project / "result.txt"
    return result.exists() and result.read_text() == "10"
