"""Turns a failed read of a mapped file into a message and exit code 1.

Linux sends SIGBUS to a thread that reads a page which its file cannot supply, because the file was cut short or its
disk is gone. That is usually a kernel's thread, while another holds the GIL. A handler in Python would never get to
run, so this one is native code. It passes on every signal that is not about one of our files.
"""

import ctypes
import functools
import signal
import sys
import threading
import weakref
from collections.abc import Iterable

from torch import Tensor

_SA_SIGINFO = 4
_SA_ONSTACK = 0x08000000

# `info` is Linux's siginfo_t, whose code is above 0 for a fault and not for a signal that a program sent.
_HANDLER = """
%span = type {{ i64, i64, i8*, i64, %span* }}
%info = type {{ i32, i32, i32, i64 }}
@reported = internal global i32 0

declare i64 @write(i32, i8*, i64)
declare void @_exit(i32)
declare i32 @sigaction(i32, i8*, i8*)
declare i32 @raise(i32)

define void @on_bus_error(i32 %signal, %info* %details, i8* %context) {{
entry:
  %code.at = getelementptr %info, %info* %details, i32 0, i32 2
  %code = load i32, i32* %code.at
  %address.at = getelementptr %info, %info* %details, i32 0, i32 3
  %address = load i64, i64* %address.at
  %is_fault = icmp sgt i32 %code, 0
  br i1 %is_fault, label %search, label %pass_on
search:
  %this = phi %span* [ inttoptr (i64 {first} to %span*), %entry ], [ %next, %step ]
  %span = load volatile %span, %span* %this
  %start = extractvalue %span %span, 0
  %size = extractvalue %span %span, 1
  %offset = sub i64 %address, %start
  %is_ours = icmp ult i64 %offset, %size
  br i1 %is_ours, label %claim, label %step
step:
  %next = extractvalue %span %span, 4
  %is_last = icmp eq %span* %next, null
  br i1 %is_last, label %pass_on, label %search
claim: ; Several threads fault at once. One reports, and the others fault again until it has ended the process.
  %earlier = atomicrmw xchg i32* @reported, i32 1 seq_cst
  %is_first = icmp eq i32 %earlier, 0
  br i1 %is_first, label %report, label %done
report:
  %message = extractvalue %span %span, 2
  %length = extractvalue %span %span, 3
  call i64 @write(i32 2, i8* %message, i64 %length)
  call void @_exit(i32 1)
  unreachable
pass_on: ; The previous handler takes over. A fault recurs by itself, and a signal that was sent must be sent again.
  call i32 @sigaction(i32 %signal, i8* inttoptr (i64 {previous} to i8*), i8* null)
  br i1 %is_fault, label %done, label %resend
resend:
  call i32 @raise(i32 %signal)
  br label %done
done:
  ret void
}}
"""


class _Span(ctypes.Structure):
    """A range of addresses, in a linked list that only grows. One of size 0 is free to be used again."""

    _fields_ = (
        ("start", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("message", ctypes.c_char_p),
        ("length", ctypes.c_uint64),
        ("next", ctypes.c_void_p),
    )


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_spans = [_Span()]
_previous_action = _Action()
_lock = threading.Lock()


def explain_bus_errors(owner: object, tensors: Iterable[Tensor], message: str) -> None:
    """For as long as `owner` lives, a fault in the tensors shows the message. The owner must keep them mapped."""
    if sys.platform != "linux":  # Windows lets no one truncate a mapped file
        return
    line = f"\nError: {message}\n".encode(errors="replace")
    with _lock:
        _install()
        for start, end in _address_ranges(tensors):
            span = _free_span()
            span.message = line
            span.length = len(line)
            span.start = start
            span.size = end - start  # last, since the handler takes no lock
            weakref.finalize(owner, setattr, span, "size", 0)


def _address_ranges(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Neighbours are joined, so a file's tensors make one range."""
    ranges: list[tuple[int, int]] = []
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        if ranges and ranges[-1][1] == start:
            start, _ = ranges.pop()
        ranges.append((start, end))
    return ranges


def _free_span() -> _Span:
    for span in _spans:
        if not span.size:
            return span
    _spans.append(_Span())
    _spans[-2].next = ctypes.addressof(_spans[-1])
    return _spans[-1]


@functools.cache
def _install() -> object:
    """Compiles and installs the handler. Returns the owner of its code, which the cache keeps alive."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    source = _HANDLER.format(first=ctypes.addressof(_spans[0]), previous=ctypes.addressof(_previous_action))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    compiler = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    compiler.finalize_object()
    action = _Action(handler=compiler.get_function_address("on_bus_error"), flags=_SA_SIGINFO | _SA_ONSTACK)
    ctypes.CDLL(None).sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous_action))
    return compiler
