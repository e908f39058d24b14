"""Reads the text that is piped into a command, however late it comes."""

import sys
import time
from threading import Timer

from ling_edge.cli.terminal.display import notify
from ling_edge.errors import LingEdgeError
from ling_edge.text import decode_text

MOST_BYTES = 8 << 20  # 32 for each token of the longest context
_PATIENT_SECONDS = 2
_POLL_SECONDS = 0.05


def is_terminal() -> bool:
    return _is_open() and sys.stdin.isatty()


def read_piped_text(is_optional: bool) -> str:
    """Reads stdin to its end. Scripts often leave it open with nothing coming, so a long wait is explained."""
    remedy = "To answer the prompt alone, add `< /dev/null`." if is_optional else "Or give --prompt and `< /dev/null`."
    notice = Timer(_PATIENT_SECONDS, notify, [f"Waiting for the input on stdin. {remedy}"])
    notice.start()
    try:
        data = _read(1) if _is_open() else b""
    except OSError:
        return ""  # nohup, for one, leaves stdin open for writing only
    finally:
        notice.cancel()
    if not data:
        return ""
    received = bytearray(data)
    while data := _read(1 << 16):
        received += data
        if len(received) > MOST_BYTES:
            raise LingEdgeError(
                f"The piped input is over {MOST_BYTES >> 20} MiB, which is more than any context holds. Pipe in less."
            )
    return decode_text(bytes(received), "The piped input").rstrip("\n")


def _is_open() -> bool:
    return sys.stdin is not None and not sys.stdin.closed


def _read(size: int) -> bytes:
    """Waits for bytes or the end of stdin. A non-blocking pipe gives None while it is empty, so it is polled."""
    while True:
        data = sys.stdin.buffer.read(size)
        if data is not None:
            return data
        time.sleep(_POLL_SECONDS)
