"""Runs a list of steps on all threads in one call.

Each thread owns an unbroken share of a step's tasks, so that it streams through memory, and helps the others once
its own is done. Threads wait for tasks, never for each other, so one that starts late or not at all holds nothing up.
"""

import sys
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types

from ling_edge.kernels.cpu.compilation import DIGEST, Ints
from ling_edge.kernels.cpu.cores import thread_count
from ling_edge.kernels.cpu.isa import emit_pause
from ling_edge.kernels.cpu.vector import INT64, address, inline, intrinsic, njit

THREADS = min(thread_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
if sys.platform == "linux":  # where Numba then finds torch's own OpenMP pool, so that no idle thread spins beside it
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
numba.set_num_threads(THREADS)
torch.set_num_threads(THREADS)

# A step's words: how many it has, whether it ends a stage, its kernel, its tasks, and where their multiplier lies.
_LENGTH, _ENDS_STAGE, _ENTRY, _TASKS, _TIMES, HEADER = range(6)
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


_read, _poll = _on_word(lambda builder, word: builder.load_atomic(word, "acquire", 8), 1), _on_word(_emit_poll, 1)
_add = _on_word(lambda builder, word, amount: builder.atomic_rmw("add", word, amount, "release"), 2)
_swap_if = _on_word(lambda b, word, old, new: b.extract_value(b.cmpxchg(word, old, new, "monotonic"), 0), 3)
_call = _on_word(_emit_call, 4)


@inline
def _tasks(words: Ints, step: int) -> int:
    return words[step + _TASKS] * (_read(words[step + _TIMES]) if words[step + _TIMES] else 1)


@inline
def _drain(words: Ints, step: int, cursor: int, share: int, threads: int) -> int:
    """Does what is left of a share, and returns how much that was. A cursor holds a step above the tasks taken."""
    tasks, done = _tasks(words, step), 0
    first, end = tasks * share // threads, tasks * (share + 1) // threads
    while True:
        seen = _read(cursor)
        taken = max(seen - (step << 32), 0)
        if first + taken >= end:
            return done
        if _swap_if(cursor, seen, (step << 32) + taken + 1) == seen:
            _call(words[step + _ENTRY], address(words, step + HEADER), first + taken, int(first + taken + 1 == end))
            done += 1


@inline
def _work(words: Ints, counters: Ints, thread: int, threads: int) -> None:
    finished, stage, due = address(counters, threads * _APART), 0, 0
    while stage < len(words):
        end, closed = stage, 0
        while not closed:
            due, closed, end = due + _tasks(words, end), words[end + _ENDS_STAGE], end + words[end + _LENGTH]
        for turn in range(threads):
            if turn and _read(finished) >= due:
                break
            owner, step, place, done = (thread + turn) % threads, stage, 0, 0
            while step < end:  # `place` gives a stage's lone tasks to different threads
                done += _drain(words, step, address(counters, owner * _APART), (owner + place) % threads, threads)
                step, place = step + words[step + _LENGTH], place + 1
            if done:
                _add(finished, done)
        while _poll(finished) < due:
            pass
        stage = end


def _run(words: Ints, counters: Ints, threads: int) -> None:
    for thread in prange(threads):
        _work(words, counters, np.int64(thread), threads)


_run.__qualname__ += f"_{DIGEST:x}"
_compiled = njit("void(i8[::1], i8[::1], i8)", parallel=True, cache=True, nogil=True, error_model="numpy")(_run)


def run(words: Ints) -> None:
    numba.set_num_threads(THREADS)  # it holds for the calling thread alone
    _compiled(words, np.zeros((THREADS + 1) * _APART, np.int64), THREADS)
