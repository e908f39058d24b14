"""Tries out grammars in a child process, before this one compiles them.

llguidance compiles in native code that recurses and cannot be interrupted. A few kilobytes of valid schema can overflow
its stack, or double its memory with each line, in more ways than a check of the schema could foresee. Whatever the
child compiles within its limits is safe to compile again. This module must not import torch, so that it starts quickly.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from ling_edge.chat.grammars.lark import answer_grammar, value_grammars
from ling_edge.chat.parsing.signatures import Signature
from ling_edge.chat.schemas import Schema
from ling_edge.errors import LingEdgeError

MOST_SECONDS = 3  # of processor time, so that a busy machine refuses no more than an idle one
MOST_BYTES = 300_000_000
_STACK_BYTES = 128 << 20  # the child has half of this
_POLL_SECONDS = 0.02
_PYTHON_FAILED = 1  # exit codes
_OVER_LIMIT = 3
_CHILD_PACKAGES = ("ling_edge", "llguidance", "psutil")
_CHILD_PROGRAM = f"import sys; sys.path += sys.argv[1:]; from {__name__} import _main; _main()"

_trials = threading.Semaphore(2)
_stack_size_lock = threading.Lock()  # the size of new threads' stacks is one setting for the whole process


class TooCostly(Exception):
    """This is raised when writing and compiling a grammar goes beyond the limits."""


def on_large_stack[Result](work: Callable[[], Result], stack_bytes: int = _STACK_BYTES) -> Future[Result]:
    """Starts `work` on a thread of its own, since the caller's stack may be of any size."""
    pool = ThreadPoolExecutor(1)
    with _stack_size_lock:
        usual = threading.stack_size(stack_bytes)
        try:
            return pool.submit(work)
        finally:
            threading.stack_size(usual)
            pool.shutdown(wait=False)


def tried_answer_grammar(schema: Schema) -> str:
    """Returns the grammar of an answer, once a child process has compiled it within the limits."""
    return _run_trial(as_json({"answer": schema}))


def tried_value_grammars(functions: Sequence[Schema]) -> list[tuple[str, int, str, str | None]]:
    """Returns each tool's name beside each of its `value_grammars`, with None for a grammar that does not compile."""
    return _run_trial(as_json({"functions": functions}))


def as_json(schemas: Any) -> str:
    try:
        return json.dumps(schemas, default=dict)
    except (TypeError, ValueError):
        raise LingEdgeError("A schema may hold only JSON: dicts, lists, strings, numbers, booleans and None.") from None


# A client sends the same schema with every turn. Failures are not kept, since anything may have killed the child.
@lru_cache(maxsize=8)
def _run_trial(task: str) -> Any:
    # The child sees only the standard library and the folders of its packages, so a user's module can shadow nothing.
    command = [sys.executable, "-P", "-S", "-c", _CHILD_PROGRAM, *map(_folder_holding, _CHILD_PACKAGES)]
    environment = os.environ | {"PYTHONPATH": ""}
    with _trials:
        child = subprocess.run(command, input=task.encode(), capture_output=True, env=environment)
    if child.returncode == _PYTHON_FAILED:
        raise RuntimeError(f"The trial of a grammar failed:\n{child.stderr.decode(errors='replace')}")
    if child.returncode:
        raise TooCostly
    return json.loads(child.stdout)


def _folder_holding(package: str) -> str:
    spec = find_spec(package)
    assert spec and spec.origin
    return str(Path(spec.origin).parents[1])


def _compile(task: dict[str, Any]) -> Any:
    if "answer" in task:
        grammar = answer_grammar(task["answer"])
        LLMatcher.validate_grammar(grammar)  # only the cost matters here: the parent meets any error again
        return grammar
    found = []
    for signature in map(Signature, task["functions"]):
        for variant, key, grammar in value_grammars(signature):
            has_failed, _ = LLMatcher.validate_grammar_with_warnings(grammar)
            found.append((signature.name, variant, key, None if has_failed else grammar))
    return found


def _main() -> None:
    """The child enforces its own limits, so that they hold even if the parent has been killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would wait for the compiler
    task = json.load(sys.stdin)
    compiling = on_large_stack(lambda: _compile(task), _STACK_BYTES // 2)
    while not wait([compiling], _POLL_SECONDS).done:
        import psutil  # most grammars take less time than this import

        if time.process_time() > MOST_SECONDS or psutil.Process().memory_info().rss > MOST_BYTES:
            os._exit(_OVER_LIMIT)
    json.dump(compiling.result(), sys.stdout)
