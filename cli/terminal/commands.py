"""Tells a command from a message, and reads the commands' arguments."""

import difflib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import typer

from ling_edge.cli.options import token_count
from ling_edge.cli.terminal.piped import MOST_BYTES
from ling_edge.errors import LingEdgeError
from ling_edge.text import read_text

_CODE_COMMENT = re.compile(r"/\*|//[\s/]")
_LONGEST_NAME = 60  # characters; a paste can be one endless word
_TOKEN_SETTINGS = ("max_tokens", "reasoning_budget")


class Command(NamedTuple):
    """A command is a line that starts with a slash. Its name need not be one that exists."""

    name: str
    argument: str


def parse_line(text: str) -> Command | str:
    """Returns a command, or else the message to send. Two slashes in front of a message stand for one."""
    line = text.strip()
    if not line.startswith("/") or _CODE_COMMENT.match(line):
        return text
    if line.startswith("//"):
        return line[1:]
    word, *rest = line.split(maxsplit=1)
    top, is_nested, _ = word[1:].partition("/")
    if is_nested and Path("/", top[:_LONGEST_NAME]).is_dir():  # as /etc/hosts is, and /save/chat.json is not
        return text
    return Command(word.lower(), "".join(rest))


def describe_unknown(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name[:_LONGEST_NAME], known, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "/help lists them."
    return (
        f"There is no command {name[:_LONGEST_NAME]}, and nothing was sent. {hint} To send such text, start it with //."
    )


def parse_setting(argument: str, names: Collection[str]) -> tuple[str, int | float | None]:
    """Reads `top_p 0.9`, `top-p=0,9` or `--max-tokens 2K`. The value None stands for `default`."""
    typed, *values = re.split(r"\s*=\s*|\s+", argument.lower(), maxsplit=1)
    name = typed.lstrip("-").replace("-", "_")
    value = "".join(values)
    if name not in names:
        raise LingEdgeError(f"There is no setting {typed}. The settings are {', '.join(names)}.")
    if value == "default":
        return name, None
    try:
        if name in _TOKEN_SETTINGS:
            return name, token_count(value)
        return name, int(value) if value.isdecimal() else float(value.replace(",", "."))
    except (ValueError, typer.BadParameter):
        raise LingEdgeError(f"Give {name} a number, or the word default, as in /set {name} 1.") from None


def parse_path(command: str, name: str, example: str) -> Path:
    """Terminals put quotes around a file that is dragged in, or backslashes before its spaces."""
    name = name.strip("'\"")
    if not name:
        raise LingEdgeError(f"Name a file, as in {command} {example}.")
    name = name.replace("\\ ", " ")
    path = Path(name).expanduser() if name.startswith(("~/", "~\\")) else Path(name)
    return Path(os.path.realpath(path))


def read_attachment(path: Path) -> str:
    """Returns a text file as the model is shown it: its name, and its text in a fence that the text cannot close."""
    size = path.stat().st_size
    if not path.is_file() or size > MOST_BYTES:  # a pipe or a device might never end
        raise LingEdgeError(f"{path} is not a file of up to {MOST_BYTES >> 20} MiB. Name a text file.")
    text = read_text(path).strip("\n")
    if not text.strip():
        raise LingEdgeError(f"{path} is empty.")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    name = path.name.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    return f"{name}:\n{fence}\n{text}\n{fence}"
