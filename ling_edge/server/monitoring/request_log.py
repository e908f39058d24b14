"""The log's line for a request. An error shows only as its code, since its message may quote the request."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

from ling_edge.server.monitoring.record import RequestRecord

if TYPE_CHECKING:
    from ling_edge.engine.sequence import Usage

_log = logging.getLogger(__name__)

_ROUTINE_ROUTES = ("/health", "/metrics", "/page/{name}")  # whose lines would bury the others
_LONGEST_QUOTE = 80


def log_request(record: RequestRecord, key: str | None) -> None:
    if record.route in _ROUTINE_ROUTES and record.refusal is None:
        return
    words = [_quoted(record.method, key), record.route or _quoted(record.path, key), str(record.status)]
    if record.refusal and record.refusal.code:
        words.append(record.refusal.code)
    if record.status == 403 and record.origin:  # which is what --allow-origin would need
        words.append(f"origin={_quoted(record.origin, key)}")
    if record.usages:
        words += _usage_words(record.usages)
    if record.queue_seconds is not None:
        words.append(f"queued={record.queue_seconds:.2f}s")
    words.append(f"time={record.seconds:.2f}s")
    _log.info("%s", " ".join(words))


def _quoted(text: str, key: str | None) -> str:
    """Returns what a client chose as one short word of ASCII, which can neither forge a line nor drive a terminal."""
    if key:
        text = text.replace(key, "KEY")
    return quote(text[:_LONGEST_QUOTE], safe="/:[]")[:_LONGEST_QUOTE]


def _usage_words(usages: Sequence["Usage"]) -> list[str]:
    prompt = sum(usage.prompt_tokens for usage in usages)
    cached = sum(usage.cached_tokens for usage in usages)
    generated = sum(usage.new_tokens for usage in usages)
    words = [f"prompt={prompt}", f"cached={cached}({cached * 100 // max(prompt, 1)}%)", f"generated={generated}"]
    prefill_seconds = sum(usage.prefill_seconds for usage in usages)
    if prefill_seconds and prompt > cached:
        words.append(f"prefill={(prompt - cached) / prefill_seconds:.1f}tok/s")
    if decode_seconds := sum(usage.decode_seconds for usage in usages):
        steps = sum(usage.decode_steps for usage in usages)
        words.append(f"decode={steps / decode_seconds:.1f}tok/s")
    return words
