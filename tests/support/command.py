"""Runs the `ling-edge` command inside the test's process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from ling_edge.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def ling(*arguments, stdin=b""):
    """`stdin` is bytes, or what stands for sys.stdin. Anything that would be a traceback fails the test."""
    if isinstance(stdin, bytes):
        stdin = io.TextIOWrapper(io.BytesIO(stdin))
    out = io.StringIO()
    err = io.StringIO()
    with (
        patch.object(sys, "argv", ["ling-edge", *map(str, arguments)]),
        patch.object(sys, "stdin", stdin),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    return Result(exit_.value.code, out.getvalue(), err.getvalue())


def refused(*arguments, **options):
    result = ling(*arguments, **options)
    assert (result.code, result.out) == (1, "")
    return result.err
