"""Decides which sequences have memory, and what the next pass is. It never touches the model."""

import bisect
import enum
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from torch import Tensor

from ling_edge.engine.cache.marks import is_landmark, place_marks, shared_ahead
from ling_edge.engine.cache.memory import Memory
from ling_edge.engine.sequence import ContextFull, NotFinite, Sequence

_ARRIVAL = attrgetter("number")
_LAST_CHUNK_WEIGHT = 0.25  # of its time, so that a burst of short prompts soon decodes as one batch


@dataclass(eq=False)
class Chunk:
    """A chunk is a part of one sequence's prefill. It may take several steps, and the runner fills in its results."""

    sequence: Sequence
    start: int
    end: int
    marks: list[int]  # the lengths at which snapshots are taken, rising
    states: dict[int, Tensor] = field(default_factory=dict)  # at the marks before its end
    blocks: Iterator[Tensor | None] | None = None  # the rest of its pass, once that has begun
    done: bool = False


Work = Chunk | list[Sequence]
"""One step's work is a chunk, or a decode pass over some sequences."""


class _Turn(enum.IntEnum):
    """These three share the device's time equally. The first wins a tie."""

    SHORTEST_PROMPT = enum.auto()
    DECODE = enum.auto()
    OLDEST_PROMPT = enum.auto()


class Scheduler:
    """The scheduler admits sequences in the order of their arrival, and sets the newest aside when pages run out."""

    def __init__(self, memory: Memory, chunk_at: Callable[[int], int]) -> None:
        """`chunk_at` gives the tokens of a chunk that starts at some position."""
        self.memory = memory
        self.parallel = memory.pool.slots
        self.waiting: list[Sequence] = []  # by arrival, as `running` is
        self.running: list[Sequence] = []
        self.ended: list[Sequence] = []  # until the engine has told their callers
        self._chunk_at = chunk_at
        self._chunks: dict[Sequence, Chunk] = {}  # that have begun
        self._arrivals = itertools.count()
        self._turn = _Turn.DECODE
        self._clocks = dict.fromkeys(_Turn, 0.0)  # the seconds that each has had
        self._now = 0.0  # the clock of the last turn, below which none can save up

    def add(self, sequence: Sequence) -> None:
        sequence.number = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a sequence that has ended or been cancelled, unless that was done before."""
        queue = self.running if sequence in self.running else self.waiting
        if sequence in queue:
            is_whole = not self._abandon_chunk(sequence)
            self.memory.release(sequence, keep=is_whole and not sequence.error)
            queue.remove(sequence)
            self.ended.append(sequence)

    def reset(self) -> None:
        """Lets every sequence go, and starts again with all memory free. It works whatever state it is in."""
        self.ended += self.running + self.waiting
        for sequence in self.running:
            sequence.slot = -1
        self.running = []
        self.waiting = []
        self._chunks = {}
        self.memory = self.memory.renewed()

    def schedule(self) -> Work | None:
        while True:
            self._admit()
            choices = self._choices()
            if not choices:
                return None
            self._turn = min(choices, key=lambda turn: (max(self._clocks[turn], self._now), turn))
            chosen = choices[self._turn]
            if self._turn is not _Turn.DECODE:
                return self._chunk_of(chosen[0])
            if batch := self._with_pages(chosen):
                return batch

    def would_repeat(self, batch: list[Sequence]) -> bool:
        """Says whether the same decode pass would be next, so that it may be queued before this one has ended."""
        has_place = len(self.running) < self.parallel or len(batch) < len(self.running)
        if has_place and not all(each.paused for each in self.waiting):
            return False
        return self._choices() == {_Turn.DECODE: batch} and all(map(self.memory.has_room, batch))

    def record(self, work: Work, seconds: float) -> None:
        """Charges the step's time to its turn, takes the snapshots that are due, and lets ended sequences go."""
        sequences = work
        if isinstance(sequences, Chunk):
            chunk = sequences
            sequences = [chunk.sequence]
            if chunk.end == chunk.sequence.prefill_end:
                seconds *= _LAST_CHUNK_WEIGHT
            if chunk.done:
                self._finish(chunk)
        self._now = max(self._clocks[self._turn], self._now)
        self._clocks[self._turn] = self._now + seconds
        for sequence in sequences:
            if isinstance(sequence.error, NotFinite) and sequence in self.running:
                self._distrust(sequence)
            if sequence.ended:
                self.remove(sequence)

    def _admit(self) -> None:
        """A sequence that lacks memory holds up later ones, which could otherwise keep it out for ever."""
        for sequence in list(self.waiting):
            if len(self.running) >= self.parallel and not any(each.paused for each in self.running):
                return
            if sequence.paused or self._should_follow(sequence):
                continue
            if sequence.cached_length is None:
                sequence.started = time.perf_counter()
            while len(self.running) >= self.parallel or not self.memory.admit(sequence):
                paused = [each for each in self.running if each.paused]
                if paused:
                    self._set_aside(paused[-1])
                elif self.running:
                    return
                else:
                    self._give_up(sequence)
                    break
            else:
                self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        if sequence.cached_length is None:
            sequence.cached_length = sequence.length
        sequence.report_reading()

    def _should_follow(self, sequence: Sequence) -> bool:
        """Says whether it is worth waiting for an earlier prompt that is being read to pass their common prefix."""
        leaders = (each for each in self.running if each.number < sequence.number)
        shared = max((shared_ahead(leader, sequence) for leader in leaders), default=0)
        if not shared:
            return False
        gain = shared - self.memory.reusable_length(sequence)
        if shared == len(sequence.prompt):
            return gain > 0
        spacing = self.memory.prefix_cache.spacing
        return shared >= spacing.least_shared and gain >= spacing.least_gap

    def _choices(self) -> dict[_Turn, list[Sequence]]:
        choices = {}
        reading = [each for each in self.running if each.prefilling]
        if reading:
            choices[_Turn.OLDEST_PROMPT] = reading[:1]
            shortest = min(reading, key=lambda each: each.prefill_end - each.length)
            if shortest is not reading[0]:
                choices[_Turn.SHORTEST_PROMPT] = [shortest]
        if decoding := [each for each in self.running if not (each.prefilling or each.paused)]:
            choices[_Turn.DECODE] = decoding
        return choices

    def _with_pages(self, batch: list[Sequence]) -> list[Sequence]:
        """Finds pages for a decode pass, and returns the sequences that are still in it."""
        for sequence in batch:
            while sequence in self.running and not self.memory.grow(sequence):
                if len(self.running) == 1:
                    self._give_up(sequence)
                else:
                    self._set_aside(max(self.running, key=lambda each: (each.paused, each.number)))
        return [each for each in batch if each in self.running]

    def _set_aside(self, sequence: Sequence) -> None:
        self.memory.set_aside(sequence, whole=not self._abandon_chunk(sequence))
        self.running.remove(sequence)
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def _abandon_chunk(self, sequence: Sequence) -> bool:
        """Ends the sequence's chunk, and returns whether it was in the middle of one."""
        chunk = self._chunks.pop(sequence, None)
        if chunk:
            chunk.blocks = None  # the pass refers to its chunk, so only a garbage collection would free its buffers
        return chunk is not None

    def _give_up(self, sequence: Sequence) -> None:
        """Ends a sequence that does not fit even alone, as happens when other programs have taken the RAM."""
        if sequence.generated:
            sequence.finish = "length"
        else:
            sequence.error = ContextFull.of_ram(len(sequence.prompt))
        self.remove(sequence)

    def _distrust(self, sequence: Sequence) -> None:
        """A kept state may be to blame for scores that are not finite, so a prompt that used one is read anew."""
        self.memory.discard(sequence)
        if sequence.cached_length and not sequence.generated:
            sequence.error = None
            sequence.cached_length = 0
            self.memory.release(sequence, keep=False)
            self.running.remove(sequence)
            bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def _chunk_of(self, sequence: Sequence) -> Chunk:
        if sequence not in self._chunks:
            start = sequence.length
            end = min(start + self._chunk_at(start), sequence.prefill_end)
            marks = place_marks(sequence, end, self.waiting, self.memory.prefix_cache.spacing)
            self._chunks[sequence] = Chunk(sequence, start, end, marks)
        return self._chunks[sequence]

    def _finish(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        memory = self.memory
        del self._chunks[sequence]
        if sequence.error:
            return
        sequence.report_reading()
        memory.note_written()
        for mark in chunk.marks:
            snapshot = memory.save(sequence, mark, chunk.states.get(mark))
            if memory.disk:
                memory.disk.offer(snapshot, is_landmark(sequence, mark))
        if not sequence.generated and memory.ram and not memory.ram.allows(len(sequence.pages)):
            self._give_up(sequence)
