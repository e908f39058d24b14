"""Reads a request's body, within its limits of size and time."""

import asyncio
import re
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request

from ling_edge.server.queue import Job, Queue
from ling_edge.server.refusal import ClientLeft, Refusal

_TEXT_BYTES = 1 << 20
_TEXT_BYTES_PER_TOKEN = 16
_ATTACHMENT_BYTES = 32 << 20
_DISCARD_SECONDS = 5
# A long base64 value in one of the fields that hold an image or a file. Inside a string, the quotes would be escaped.
_ATTACHMENT = re.compile(
    rb'("(?:data|url|image_url|file_data)"\s{0,9}:\s{0,9}"(?:data:[^",]{0,99},)?)[A-Za-z0-9+/=\\]{4096,}+(?<!\\)"'
)


async def discard_body(request: Request) -> None:
    """Reads a refused request to its end. Closing on unread data resets the connection, which loses the refusal."""
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_DISCARD_SECONDS):
            async for _ in request.stream():
                pass


class BodyReader:
    """A body may hold far more text than the context does, and attachments besides.

    The model reads no attachments, but clients send old ones again with each turn, and must not be stopped by that.
    """

    def __init__(self, queue: Queue, context: int) -> None:
        self._queue = queue
        self._text_limit = _TEXT_BYTES + _TEXT_BYTES_PER_TOKEN * context

    async def read(self, request: Request, job: Job) -> None:
        """Fills the job's body."""
        limit = self._text_limit + _ATTACHMENT_BYTES
        if int(request.headers.get("content-length", 0)) > limit:
            raise self._too_large()
        seconds = self._queue.limits.receive_seconds
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    self._queue.receive(job, chunk)
                    if len(job.body) > limit:
                        raise self._too_large()
        except ClientDisconnect:
            raise ClientLeft from None
        except TimeoutError:
            raise Refusal(408, f"The request did not arrive whole within {seconds:g} s.") from None
        if len(job.body) > self._text_limit:
            job.body[:] = _ATTACHMENT.sub(rb'\1AAAA"', job.body)
        if len(job.body) > self._text_limit:
            raise self._too_large()

    def _too_large(self) -> Refusal:
        return Refusal(
            413,
            f"The prompt is too long. A request may hold {self._text_limit:,} bytes, far more than the context does, "
            f"and {_ATTACHMENT_BYTES:,} bytes of attachments.",
            "request_too_large",
        )
