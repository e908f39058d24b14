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
    """Runs the command in this process. Anything that would be a traceback fails the test."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        patch.object(sys, "argv", ["ling-edge", *map(str, arguments)]),
        patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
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
