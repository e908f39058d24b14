"""CUDA's streams and events on the CPU. Queued work runs as early or as late as the order allows, by chance."""

import random
from collections import deque
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode


class LazyStreams(TorchFunctionMode):
    """Inside it, non-blocking copies are queued, and `.cpu()` waits for the current stream."""

    def __init__(self, seed):
        super().__init__()
        self._random = random.Random(seed)
        self._all = []
        self._current = self.Stream()

    def Stream(self):
        stream = _Stream(self, eagerness=self._random.choice([0, 0.3, 1]))
        self._all.append(stream)
        return stream

    def Event(self):
        return _Event(self)

    def current_stream(self):
        return self._current

    @contextmanager
    def stream(self, stream):
        before = self._current
        self._current = stream
        yield
        self._current = before

    def queue(self, work):
        self._current.pending.append(work)
        self._current.queued += 1
        for stream in self._all:
            if self._random.random() < stream.eagerness:
                stream.run_to(stream.queued)

    def synchronize(self):
        for stream in self._all:
            stream.run_to(stream.queued)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.copy_ and kwargs.get("non_blocking"):
            return self.queue(lambda: args[0].copy_(args[1]))
        if func is torch.Tensor.cpu:
            self._current.run_to(self._current.queued)
        return func(*args, **kwargs)


class _Stream:
    """`eagerness` is the chance that it catches up whenever work is queued on any stream."""

    def __init__(self, streams, eagerness):
        self._streams = streams
        self.eagerness = eagerness
        self.pending = deque()
        self.queued = 0
        self._done = 0

    def run_to(self, count):
        while self._done < count:
            work = self.pending.popleft()
            self._done += 1
            work()

    def wait_stream(self, other):
        count = other.queued
        with self._streams.stream(self):
            self._streams.queue(lambda: other.run_to(count))


class _Event:
    def __init__(self, streams):
        self._streams = streams
        self.synchronize = lambda: None

    def record(self):
        stream = self._streams.current_stream()
        self.synchronize = lambda count=stream.queued: stream.run_to(count)

    def wait(self):
        self._streams.queue(self.synchronize)
