"""Runs a list of steps on all threads in one call.

Each thread owns an unbroken share of a step's tasks, so that it streams through memory, and helps the others once
its own is done. Threads wait for tasks, never for each other, so one that starts late or not at all holds nothing up.
"""

import sys
import threading
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types

from ling_edge.kernels.cpu.codegen.compilation import CAN_CACHE, DIGEST, Ints
from ling_edge.kernels.cpu.codegen.isa import emit_pause
from ling_edge.kernels.cpu.codegen.vector import INT64, address, inline, intrinsic, njit
from ling_edge.kernels.cpu.execution.cores import thread_count

THREADS = min(thread_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
if sys.platform == "linux":  # where Numba then finds torch's own OpenMP pool, so that no idle thread spins beside it
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
torch.set_num_threads(THREADS)

# A step's words: how many it has, whether it ends a stage, its kernel, its tasks, and where their multiplier lies.
_LENGTH, _ENDS_STAGE, _ENTRY, _TASKS, _TIMES, HEADER = range(6)
_COUNT_BITS = 20  # so a share has under a million tasks
_APART = 16  # words between two counters: cache lines are fetched in pairs


def _on_word(build: Any, arguments: int) -> Any:
    """An intrinsic of int64s, the first of which is an int64's address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        first, *rest = (builder.extract_value(values[0], index) for index in range(arguments))
        return build(builder, builder.inttoptr(first, INT64.as_pointer()), *rest)

    return intrinsic(lambda typing, *kinds: (types.int64(types.StarArgTuple([types.int64] * arguments)), emit))


def _emit_call(builder: ir.IRBuilder, entry: ir.Value, *arguments: ir.Value) -> ir.Value:
    builder.call(builder.bitcast(entry, ir.FunctionType(ir.VoidType(), [INT64] * 3).as_pointer()), arguments)
    return INT64(0)


def _emit_poll(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    emit_pause(builder)
    return builder.load_atomic(word, "acquire", 8)


_read = _on_word(lambda builder, word: builder.load_atomic(word, "acquire", 8), 1)
_poll = _on_word(_emit_poll, 1)
_add = _on_word(lambda builder, word, amount: builder.atomic_rmw("add", word, amount, "release"), 2)
_swap_if = _on_word(lambda b, word, old, new: b.extract_value(b.cmpxchg(word, old, new, "monotonic"), 0), 3)
_call = _on_word(_emit_call, 4)


@inline
def _tasks(words: Ints, step: int) -> int:
    return words[step + _TASKS] * (_read(words[step + _TIMES]) if words[step + _TIMES] else 1)


@inline
def _drain(words: Ints, step: int, cursor: int, share: int, threads: int, helping: bool) -> int:
    """Does what is left of a share, and returns how much that was.

    Helpers start from its far end, away from what its owner has prefetched. A cursor holds a step, and the tasks taken
    from each end.
    """
    tasks = _tasks(words, step)
    done = 0
    origin = step << 2 * _COUNT_BITS
    first, end = tasks * share // threads, tasks * (share + 1) // threads
    while True:
        seen = _read(cursor)
        taken = max(seen - origin, 0)
        near, far = first + (taken & (1 << _COUNT_BITS) - 1), end - 1 - (taken >> _COUNT_BITS)
        if near > far:
            return done
        if _swap_if(cursor, seen, origin + taken + (1 << _COUNT_BITS if helping else 1)) == seen:
            task, following = (far, far - 1) if helping else (near, near + 1)
            _call(words[step + _ENTRY], address(words, step + HEADER), task, following if near < far else -1)
            done += 1


@inline
def _work(words: Ints, counters: Ints, thread: int, threads: int) -> None:
    finished = address(counters, threads * _APART)
    stage = 0
    due = 0
    while stage < len(words):
        end = stage
        closed = 0
        while not closed:
            due = due + _tasks(words, end)
            closed = words[end + _ENDS_STAGE]
            end = end + words[end + _LENGTH]
        for turn in range(threads):
            if turn and _read(finished) >= due:
                break
            owner = (thread + turn) % threads
            step = stage
            place = 0
            done = 0
            while step < end:  # `place` gives a stage's lone tasks to different threads
                cursor = address(counters, owner * _APART)
                done += _drain(words, step, cursor, (owner + place) % threads, threads, turn > 0)
                step = step + words[step + _LENGTH]
                place = place + 1
            if done:
                _add(finished, done)
        while _poll(finished) < due:
            pass
        stage = end


def _run(words: Ints, counters: Ints, threads: int) -> None:
    for thread in prange(threads):
        _work(words, counters, np.int64(thread), threads)


_run.__qualname__ += f"_{DIGEST:x}"
_compiled = njit("void(i8[::1], i8[::1], i8)", parallel=True, cache=CAN_CACHE, nogil=True, error_model="numpy")(_run)


class _Caller(threading.local):
    """Numba's count holds for one thread, and is set once for each: Ctrl-C can leave the lock around it held."""

    def __init__(self) -> None:
        numba.set_num_threads(THREADS)
        self.threads = THREADS


_caller = _Caller()


def run(words: Ints) -> None:
    threads = _caller.threads
    _compiled(words, np.zeros((threads + 1) * _APART, np.int64), threads)
