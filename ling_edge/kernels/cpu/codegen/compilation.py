"""Turns a function into a kernel: native code that does one task of a step, with its arguments read from memory."""

import functools
import struct
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import sigutils
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.kernels.cpu.codegen.cache import compile_cached
from ling_edge.kernels.cpu.codegen.vector import INT64, OPTIONS, inline, intrinsic

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Bytes = NDArray[np.uint8]
Argument = Tensor | float | None


class Step(NamedTuple):
    """A step is one call of a kernel, cut into tasks that any thread may do."""

    entry: int  # the address of void(arguments, task, the task that this thread expects to do next or -1)
    tasks: int
    words: list[int]
    arguments: tuple[Argument, ...]  # held, so that no other step of its stage is given their memory
    times: Tensor | None = None  # int64 [1], which multiplies `tasks` and is written by an earlier stage


class Kernel:
    """A kernel is compiled code. Calling it makes a `Step`, and runs nothing yet."""

    def __init__(self, function: Callable[..., None], arguments: str) -> None:
        kinds = sigutils.normalize_signature(f"void({arguments})")[0]
        self._kinds = kinds
        self._dtypes = [getattr(torch, str(kind.dtype)) if isinstance(kind, types.Array) else None for kind in kinds]
        unpack = _unpacker(kinds, looks_ahead=function.__code__.co_varnames[1] == "following")
        # Globals rather than a closure, whose contents would be part of the cache's key and differ in each process.
        entry = FunctionType(_entry.__code__, {"__name__": __name__, "_body": inline(function), "_unpack": unpack})
        compiler = functools.partial(numba.cfunc, "void(i8, i8, i8)", **OPTIONS)
        self._compiled = compile_cached(entry, function, compiler)

    def __call__(self, tasks: int, *arguments: Any) -> Step:
        """None stands for an empty array. Kernels check no bounds, and the elements of a row must be adjacent."""
        words: list[int] = []
        for value, kind, dtype in zip(arguments, self._kinds, self._dtypes, strict=True):
            if kind is types.float64:
                words += struct.unpack("q", struct.pack("d", value))
            elif dtype is None:
                words.append(value)
            elif value is None:
                words += [0] * 2 * kind.ndim
            else:
                *strides, last = value.stride()
                adjacent = last == 1 or value.shape[-1] <= 1
                if value.dtype is not dtype or len(strides) != kind.ndim - 1 or not adjacent:
                    raise TypeError(f"A kernel that takes {kind} got {value.dtype} with strides {value.stride()}.")
                words += (value.data_ptr(), *value.shape, *strides)
        return Step(self._compiled.address, tasks, words, arguments)


def kernel(arguments: str) -> Callable[[Callable[..., None]], Kernel]:
    """Compiles a function of the task's number, of `following` if it wants that, and of arguments of these types."""
    return lambda function: Kernel(function, arguments)


_body: Any = None
_unpack: Any = None


def _entry(words: int, task: int, following: int) -> None:
    _body(*_unpack(words, task, following))


def _array(context: Any, builder: ir.IRBuilder, kind: Any, start: ir.Value, shape: list, strides: list) -> ir.Value:
    """Emits an array over the memory at `start`. `strides` are in elements, and leave out the last axis."""
    array = context.make_array(kind)(context, builder)
    size = INT64(kind.dtype.bitwidth // 8)
    strides = [*(builder.mul(stride, size) for stride in strides), size]
    populate_array(array, builder.inttoptr(start, array.data.type), shape, strides, size, meminfo=None)
    return array._getvalue()


def _unpacker(kinds: tuple[Any, ...], looks_ahead: bool) -> Any:
    """Makes the intrinsic that reads a kernel's arguments back from the words that `Kernel.__call__` wrote."""
    task_numbers = 2 if looks_ahead else 1
    result = types.Tuple([types.int64] * task_numbers + list(kinds))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        start = builder.inttoptr(arguments[0], INT64.as_pointer())
        values = list(arguments[1 : 1 + task_numbers])
        words = (builder.load(builder.gep(start, [INT64(index)])) for index in range(1 << 10))
        for kind in kinds:
            if isinstance(kind, types.Array):
                first, *sizes = (next(words) for _ in range(2 * kind.ndim))
                values.append(_array(context, builder, kind, first, sizes[: kind.ndim], sizes[kind.ndim :]))
            else:
                values.append(builder.bitcast(next(words), context.get_value_type(kind)))
        return context.make_tuple(builder, result, values)

    return intrinsic(lambda typing, words, task, following: (result(*[types.int64] * 3), emit))


@intrinsic(prefer_literal=True)
def scratch(typing: Any, dtype: Any, rows: Any, columns: Any) -> Any:
    """Makes an array [rows, columns] on the thread's stack, of which some systems give only 512 KB."""
    if not (isinstance(rows, types.IntegerLiteral) and isinstance(columns, types.IntegerLiteral)):
        return None
    kind = types.Array(dtype.dtype, 2, "C")
    shape = (rows.literal_value, columns.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_data_type(kind.dtype), shape[0] * shape[1])
            memory.align = 64
        return _array(context, builder, kind, builder.ptrtoint(memory, INT64), [*map(INT64, shape)], [INT64(shape[1])])

    return kind(dtype, rows, columns), emit
