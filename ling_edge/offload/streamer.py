"""Brings a prefill the experts that are not cached, on a second stream, while the GPU computes with earlier ones.

They pass through slots borrowed from the cache's least used experts. The cache's books are not touched, and those
experts are copied back before the next decode step, so a prefill leaves the cache as it found it.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ling_edge.kernels.interface import ExpertBatch, streams
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.store import Transfer

_PARTS = 4  # of the borrowed slots: the GPU computes from one while the others fill
LONG_PREFILL = 16  # routes for each expert. From there on nearly all are needed, so they are sent before any is chosen.


class _Part(NamedTuple):
    borrowed: list[Transfer]
    table: Tensor  # [E]: the slots, as they are for the batch in this part
    filled: Any  # events
    used: Any


class _Batch(NamedTuple):
    layer: int
    first: int
    end: int
    missing: list[int]  # keys


class Streamer:
    def __init__(self, cache: ExpertCache) -> None:
        self._cache = cache
        self._streams = streams(cache.pool.device)
        self._copies = self._streams.Stream()
        self._tables = torch.empty(_PARTS, cache.experts, dtype=torch.int32, device=cache.pool.device)
        for tensor in (cache.pool, self._tables) if cache.pool.is_cuda else ():
            tensor.record_stream(self._copies)  # were they freed, queued copies must not land in their next owner
        self._parts: list[_Part] = []  # empty unless slots are borrowed
        self._overwritten: set[Transfer] = set()
        self._coming: Iterator[_Batch] = iter(())
        self._sent: deque[tuple[_Batch, _Part]] = deque()
        self._free: list[_Part] = []
        self._expected: int | None = None  # the layer whose batches are on their way

    def batches(self, layer: int, experts: Tensor) -> Iterator[ExpertBatch]:
        """The caller queues all of its work on one batch before it takes the next."""
        expected = self._expected
        self._expected = None
        if not self._parts:
            self._borrow()
        if expected != layer:
            self._restart(layer, experts)
        while True:
            self._send()
            batch, part = self._sent.popleft()
            part.filled.wait()
            yield ExpertBatch(part.table, batch.first, batch.end)
            part.used.record()
            self._free.append(part)
            if batch.end == self._cache.experts:
                break
        self._send()
        self._expected = layer + 1 if self._sent else None

    def give_back(self) -> None:
        self._expected = None
        self._parts = []
        if self._overwritten:
            self._streams.current_stream().wait_stream(self._copies)
            self._cache.store.send(self._overwritten, self._cache.pool)
            self._overwritten = set()

    def _borrow(self) -> None:
        cache = self._cache
        self.give_back()  # the last one may have been interrupted
        cache.repair()
        self._slots, self._host_slots, priority = (
            t.cpu().numpy().copy() for t in (cache.slots, cache.host_slots, cache.priority)
        )
        able = np.flatnonzero((self._slots >= 0) & ((self._host_slots >= 0) | cache.reads_files))
        keys = able[priority[able].argsort(kind="stable")][: cache.experts].tolist()
        borrowed = [Transfer(key, int(self._slots[key]), int(self._host_slots[key])) for key in keys]
        self._slots[keys], size, event = -1, len(keys) // _PARTS or 1, self._streams.Event
        starts = range(0, len(keys) - size + 1, size)
        self._parts = [
            _Part(borrowed[s : s + size], t, event(), event()) for s, t in zip(starts, self._tables, strict=False)
        ]

    def _restart(self, layer: int, experts: Tensor) -> None:
        cache = self._cache
        if experts.numel() >= LONG_PREFILL * cache.experts:
            layers = range(layer, len(cache.group.layers))
            needed = np.arange(cache.experts)
        else:
            layers = range(layer, layer + 1)
            needed = np.unique(experts.cpu().numpy())
        self._coming = (batch for each in layers for batch in self._cut(each, needed))
        self._sent, self._free = deque(), list(self._parts)
        self._copies.wait_stream(self._streams.current_stream())

    def _cut(self, layer: int, needed: np.ndarray) -> Iterator[_Batch]:
        """Runs of consecutive experts, each missing no more than a part can hold."""
        count = self._cache.experts
        size = len(self._parts[0].borrowed)
        missing = needed[self._slots[layer * count + needed] < 0].tolist()
        edges = [0, *missing[size::size], count]
        for number, (first, end) in enumerate(pairwise(edges)):
            yield _Batch(layer, first, end, [layer * count + e for e in missing[number * size : (number + 1) * size]])

    def _send(self) -> None:
        cache = self._cache
        while self._free and (batch := next(self._coming, None)):
            part = self._free.pop(0)
            first_key = batch.layer * cache.experts
            table = self._slots[first_key : first_key + cache.experts].copy()
            borrowed = part.borrowed[: len(batch.missing)]
            transfers = [
                Transfer(key, borrowed_slot.slot, int(self._host_slots[key]))
                for key, borrowed_slot in zip(batch.missing, borrowed, strict=True)
            ]
            table[[key - first_key for key in batch.missing]] = [borrowed_slot.slot for borrowed_slot in borrowed]
            self._overwritten.update(borrowed)
            with self._streams.stream(self._copies):
                part.used.wait()
                part.table.copy_(torch.from_numpy(table), non_blocking=True)
                cache.store.send(transfers, cache.pool)
                part.filled.record()
            self._sent.append((batch, part))
