"""Gives sequences their slots and pages out of one budget, and starts each from the longest state that is kept."""

import heapq
import math

from torch import Tensor

from ling_edge.engine.cache.disk import DiskCache
from ling_edge.engine.cache.pages import PageAllocator
from ling_edge.engine.cache.prefix_cache import PrefixCache, Snapshot, Spacing
from ling_edge.engine.cache.ram import RamGuard
from ling_edge.engine.cache.spares import Spares
from ling_edge.engine.sequence import Sequence
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.pool import Pool, pages_for


class Memory:
    """The memory of an engine. A page is free, used by running sequences, or idle and kept for snapshots."""

    def __init__(self, pool: Pool, spacing: Spacing, ram: RamGuard | None = None) -> None:
        self.pool = pool
        self.ram = ram
        self.allocator = PageAllocator(pool)
        self.prefix_cache = PrefixCache(pool, self.allocator, spacing)
        self.disk: DiskCache | None = None
        self.spares = Spares(pool)
        self.free_slots = list(range(pool.slots))  # a heap
        self._running = set[Sequence]()
        self._set_aside: dict[Sequence, Snapshot] = {}  # these stay, whatever the budget

    def reusable_length(self, sequence: Sequence) -> int:
        snapshot = self._start_of(sequence)
        return len(snapshot.tokens) if snapshot else 0

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence a slot, and pages for all of its tokens, unless the running ones leave too few."""
        allocator = self.allocator
        start = self._start_of(sequence)
        borrowed = start.pages if start else []
        shared = borrowed[:-1]
        fresh = self._pages_wanted(sequence) - len(shared)
        revived = sum(page.users == 0 for page in borrowed)
        headroom = len(self._running)  # or it would be set aside as soon as another grows
        if not self.free_slots or not self._fits(allocator.used + revived + fresh + headroom):
            return False
        allocator.use(borrowed)
        swapped = [page for page in borrowed if page.swapped is not None]
        self._make_room(fresh + len(swapped))
        for page in swapped:
            allocator.swap_in(page)
        self._running.add(sequence)
        sequence.slot = heapq.heappop(self.free_slots)
        sequence.pages = shared + [allocator.new() for _ in range(fresh)]
        self.pool.map_pages(sequence.slot, 0, [page.index for page in sequence.pages])
        self._restore(sequence, start)
        allocator.leave(borrowed[-1:])
        self._unpin(sequence)
        self.prefix_cache.trim()
        return True

    def has_room(self, sequence: Sequence) -> bool:
        return len(sequence.pages) >= self._pages_wanted(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Makes sure that the sequence has pages for its next decode pass, if it can."""
        if self.has_room(sequence):
            return True
        self.note_written()
        if not self._fits(self.allocator.used + 1):
            return False
        self._make_room(1)
        page = self.allocator.new()
        self.pool.map_pages(sequence.slot, len(sequence.pages), [page.index])
        sequence.pages.append(page)
        self.prefix_cache.trim()
        return True

    def note_written(self) -> None:
        """Tells the RAM guard how many pages have taken their RAM by now."""
        if self.ram:
            unwritten = sum(len(each.pages) - pages_for(each.length) for each in self._running)
            self.ram.note_written(self.allocator.resident - unwritten)

    def save(self, sequence: Sequence, length: int, state: Tensor | None = None) -> Snapshot:
        """Adds a snapshot of the sequence's present state, or else of an earlier `state` on the host."""
        cache = self.prefix_cache
        ceiling = cache.size() + self.ram.spare_bytes(self.allocator.resident) if self.ram else math.inf
        if state is None:
            state = self.spares.take().copy_(self.pool.states[sequence.slot])
        tokens = sequence.text()[:length].copy()
        pages = sequence.pages[: pages_for(length)]
        hidden_states = sequence.hidden_states if length == len(sequence.prompt) else None
        snapshot = Snapshot(tokens, sequence.extras.cache_salt, state, pages, hidden_states, sequence.had_cpu_share)
        snapshot.reply_length = max(length - len(sequence.prompt), 0)
        sequence.saved_length = length
        cache.add(snapshot)
        cache.trim(ceiling)
        return snapshot

    def set_aside(self, sequence: Sequence, whole: bool) -> None:
        """Takes back a sequence's memory for a while. `whole` says that its state is not in the middle of a pass.

        A GPU would round differently if it read the reply again, so its state is pinned. The CPU gives the same bits.
        """
        if whole and sequence.length and not self.pool.on_host:
            snapshot = self.save(sequence, sequence.length)
            self.allocator.keep(snapshot.pages)
            self._release_running(sequence)
            self._set_aside[sequence] = snapshot
        else:
            self.release(sequence, whole)

    def release(self, sequence: Sequence, keep: bool) -> None:
        """Takes back a sequence's memory. With `keep`, its state stays in the prefix cache."""
        self._unpin(sequence)
        if sequence not in self._running:
            return
        if keep and sequence.length > sequence.saved_length:
            self.save(sequence, sequence.length)
        self._release_running(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Forgets every state that a sequence with broken scores has used or left."""
        self.prefix_cache.discard(sequence)
        if self.disk:
            self.disk.discard(sequence)

    def renewed(self) -> "Memory":
        """Returns a memory with the same settings, in which everything is free."""
        memory = Memory(self.pool, self.prefix_cache.spacing, self.ram)
        memory.prefix_cache.budget = self.prefix_cache.budget
        memory.disk = self.disk
        return memory

    def _start_of(self, sequence: Sequence) -> Snapshot | None:
        pinned = self._set_aside.get(sequence)
        if pinned and sequence.can_resume(len(pinned.tokens), pinned.hidden_states is not None):
            return pinned
        return self.prefix_cache.longest(sequence)

    def _restore(self, sequence: Sequence, start: Snapshot | None) -> None:
        """Fills the sequence's slot, and its pages beyond those that it shares."""
        pool = self.pool
        sequence.length = len(start.tokens) if start else 0
        shared_pages = len(start.pages) - 1 if start else 0
        stored = self.disk.load(sequence, shared_pages) if self.disk and not sequence.generated else None
        if stored:
            stored.had_cpu_share |= bool(start and start.had_cpu_share)  # whose pages it shares
            start = stored
        elif start:
            self.prefix_cache.touch(start)
            pool.write_page(sequence.pages[shared_pages].index, pool.read_page(start.pages[-1].index))
        pool.states[sequence.slot] = start.recurrent_state if start else 0
        sequence.length = sequence.saved_length = len(start.tokens) if start else 0
        sequence.had_cpu_share = bool(start and start.had_cpu_share)
        sequence.hidden_states = start.hidden_states if start and sequence.length == len(sequence.prompt) else None
        if stored:
            self.save(sequence, sequence.length, stored.recurrent_state)

    def _release_running(self, sequence: Sequence) -> None:
        self.note_written()
        self._running.remove(sequence)
        heapq.heappush(self.free_slots, sequence.slot)
        self.allocator.leave(sequence.pages)
        sequence.slot = -1
        sequence.pages = []
        self.prefix_cache.trim()

    def _unpin(self, sequence: Sequence) -> None:
        if pinned := self._set_aside.pop(sequence, None):
            self.allocator.forget(pinned.pages)

    def _pages_wanted(self, sequence: Sequence) -> int:
        return pages_for(min(len(sequence.tokens) + DECODE_TOKENS, len(sequence.prompt) + sequence.limit))

    def _fits(self, pages: int) -> bool:
        return pages <= self.pool.pages and (self.ram is None or self.ram.allows(pages))

    def _make_room(self, pages: int) -> None:
        """Frees idle pages. A GPU's go to RAM, and the CPU's go with their snapshots."""
        allocator = self.allocator
        while allocator.idle and not self._fits(allocator.resident + pages):
            if self.pool.on_host:
                self.prefix_cache.evict()
            else:
                allocator.swap_out()
