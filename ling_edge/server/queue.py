"""The requests that the server has open, their places in the queue, and their output that has not been sent yet.

All of this belongs to the event loop. The worker's threads use only the methods that say so.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ling_edge.server.limits import ServerLimits
from ling_edge.server.refusal import Refusal

_BLOCK_BYTES = 1 << 16


class JobEnded(Exception):
    """This is raised inside a generation that nobody is waiting for."""


class Job:
    """A job is one request, from its first byte to the last byte of its answer."""

    def __init__(self, on_output: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_output = on_output
        self.changed = asyncio.Event()
        self._arrived = time.monotonic()
        self.queue_seconds: float | None = None  # from its arrival until the worker took it up
        self.body = bytearray()  # as much as has arrived
        self.admitted = False
        self.work: Iterator[bytes] = iter(())  # taking its items runs the model
        self.unsent = bytearray()
        self.ended = False
        self.refusal: Refusal | None = None
        self.dropped = False  # whether some output was thrown away

    def assign(self, work: Iterator[bytes]) -> None:
        """Gives the job its work, which notes when it begins."""

        def timed() -> Iterator[bytes]:
            self.queue_seconds = time.monotonic() - self._arrived
            yield from work

        self.work = timed()

    def add_output(self, output: bytes) -> None:
        if not self.ended:
            self.unsent += output
            self.changed.set()
            self._on_output()

    def end(self, refusal: Refusal | None = None) -> None:
        """Gives up the job's place and stops its work. Only the first call counts."""
        if not self.ended:
            self.ended = True
            self.refusal = refusal
            self.work = iter(())
            self.changed.set()

    def drop(self, refusal: Refusal) -> None:
        """Ends the job, and throws away its unsent output."""
        self.end()
        self.refusal = refusal
        self.dropped = True
        self.unsent.clear()

    def take(self) -> bytes:
        """Removes and returns the next block of unsent output."""
        block = bytes(self.unsent[:_BLOCK_BYTES])
        del self.unsent[:_BLOCK_BYTES]
        return block

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Returns when the condition holds or the job has ended."""
        while not (self.ended or condition()):
            self.changed.clear()
            await self.changed.wait()

    def check(self) -> None:
        """Raises if the job has ended. Any thread may call it."""
        if self.ended:
            raise JobEnded

    def post_output(self, output: bytes) -> None:
        """Adds to the answer, and never waits for the client. Any thread may call it."""
        self._post(self.add_output, output)

    def post_end(self, refusal: Refusal | None) -> None:
        """Ends the job after the output that was posted. Any thread may call it."""
        self._post(self.end, refusal)

    def _post(self, method: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(method, argument)


class Queue:
    """The queue admits jobs and bounds their memory.

    A job has a place only from when its body is whole until the model has finished with it, so a client that is slow
    to send or to read keeps nobody else out.
    """

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits
        self._jobs = set[Job]()
        self._closed: Refusal | None = None

    @contextmanager
    def open_job(self) -> Iterator[Job]:
        job = Job(self._bound_output)
        self._jobs.add(job)
        if self._closed:
            job.end(self._closed)
        try:
            yield job
        finally:
            job.end()
            job.body.clear()
            self._jobs.remove(job)

    def receive(self, job: Job, chunk: bytes) -> None:
        """Adds to a job's body."""
        if sum(len(each.body) for each in self._jobs) + len(chunk) > self.limits.buffer_bytes:
            raise Refusal(429, "Too many requests are still arriving. Try again shortly.", "queue_full")
        job.body += chunk

    def admit(self, job: Job) -> None:
        places = self.limits.requests
        if len(self._placed()) >= places:
            raise Refusal(429, f"The queue is full, with {places} requests. Try again shortly.", "queue_full")
        job.admitted = True

    def being_checked(self) -> int:
        return sum(job.queue_seconds is None for job in self._placed())

    def close(self) -> None:
        """Ends every job, and any that comes later, with an error."""
        self._closed = Refusal(503, "The server is shutting down.", "shutting_down")
        for job in self._jobs:
            job.end(self._closed)

    def _placed(self) -> list[Job]:
        return [job for job in self._jobs if job.admitted and not job.ended]

    def _bound_output(self) -> None:
        most = self.limits.buffer_bytes
        if sum(len(job.unsent) for job in self._jobs) > most:
            largest = max(self._jobs, key=lambda job: len(job.unsent))
            remedy = "Stream the answer, or ask for fewer choices or logprobs."
            largest.drop(Refusal(400, f"The answers that are waiting to be sent take over {most:,} bytes. {remedy}"))
