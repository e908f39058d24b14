"""A pool whose entries are the tokens themselves, and a runner that checks them in every pass instead of a model."""

from types import SimpleNamespace

import numpy as np
import torch

from ling_edge.engine.cache.memory import Memory
from ling_edge.engine.cache.prefix_cache import Spacing
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.scheduler import Chunk, Scheduler
from ling_edge.engine.sequence import Extras, Sequence
from ling_edge.kernels.interface import PAGE

CHUNK = 100
BLOCKS = 2  # steps in a chunk


def digest(tokens):
    return hash(tuple(tokens)) % 1000


class FakePool:
    """A recurrent state is the digest of its tokens, and their count."""

    architecture = SimpleNamespace(hidden=1)
    mtp = False
    page_bytes = 8 * PAGE
    state_bytes = 8

    def __init__(self, pages, slots, on_host):
        self.pages = pages
        self.slots = slots
        self.on_host = on_host
        self.states = torch.full((slots, 2), torch.nan)
        self.entries = torch.full((pages, PAGE), -1)
        self.page_table = np.zeros((slots, pages), np.int64)

    def map_pages(self, slot, first, pages):
        self.page_table[slot, first : first + len(pages)] = pages

    def empty_page(self):
        return torch.empty(1, PAGE, dtype=torch.int64)

    def read_page(self, page):
        return self.entries[None, page].clone()

    def write_page(self, page, copy):
        self.entries[page] = copy[0]


class FakeRunner:
    """A prefill's step takes a second, and a decode pass a tenth of one."""

    def __init__(self, pages=100, slots=4, on_host=True, budget=10**9):
        self.pool = FakePool(pages, slots, on_host)
        self.memory = Memory(self.pool, Spacing(interval=200, on_path=4))
        self.memory.prefix_cache.budget = budget
        self.scheduler = Scheduler(self.memory, lambda position: CHUNK)
        self.read_tokens = 0
        self.batch_sizes = []
        self.seconds = 0

    def add(self, prompt, limit, **extras):
        extras = Extras(**{"lead": np.inf} | extras)
        sequence = Sequence(np.array(prompt, np.int32), Sampling(), (), limit, extras, exact=False)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Returns whether there was any work."""
        work = self.scheduler.schedule()
        if work is not None:
            seconds = self._prefill(work) if isinstance(work, Chunk) else self._decode(work)
            self.seconds += seconds
            self.scheduler.record(work, seconds)
        self.check_accounts()
        return work is not None

    def finish(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("the sequences never end")

    def check_accounts(self):
        """Every page of the pool is free, idle or used, and only one of those. So is every slot free or used."""
        allocator = self.memory.allocator
        running = self.scheduler.running
        used = {page for sequence in running for page in sequence.pages}
        indices = [*allocator.free, *(page.index for page in (*allocator.idle, *used))]
        assert sorted(indices) == list(range(self.pool.pages))
        assert allocator.used == len(used)
        assert sorted(self.memory.free_slots + [each.slot for each in running]) == list(range(self.pool.slots))

    def _prefill(self, chunk):
        sequence = chunk.sequence
        if chunk.blocks is None:
            self._check_and_write(sequence, chunk.start, chunk.end)
            self.pool.states[sequence.slot] = torch.nan  # as it is between two blocks
            chunk.blocks = iter(range(BLOCKS - 1))
        if next(chunk.blocks, None) is not None:
            return 1
        chunk.states = {mark: self._state(sequence, mark) for mark in chunk.marks if mark < chunk.end}
        self._advance(sequence, chunk.end)
        self.read_tokens += chunk.end - chunk.start
        if chunk.start < chunk.end == len(sequence.prompt):
            sequence.hidden_states = torch.tensor([[float(digest(sequence.prompt))]])
        if chunk.end == len(sequence.tokens):
            sequence.append(int(sequence.hidden_states))
        chunk.done = True
        return 1

    def _decode(self, batch):
        self.batch_sizes.append(len(batch))
        for sequence in batch:
            assert sequence.length == len(sequence.tokens) - 1
            self._check_and_write(sequence, sequence.length, sequence.length + 1)
            self._advance(sequence, sequence.length + 1)
            sequence.append(digest(sequence.tokens))
        return 0.1

    def _check_and_write(self, sequence, start, end):
        positions = np.arange(end)
        rows = self.pool.page_table[sequence.slot, positions // PAGE] * PAGE + positions % PAGE
        entries = self.pool.entries.numpy().reshape(-1)
        assert end <= PAGE * len(sequence.pages)
        assert np.array_equal(entries[rows[:start]], sequence.tokens[:start])
        assert self.pool.states[sequence.slot].tolist() == self._state(sequence, start).tolist()
        entries[rows[start:]] = sequence.tokens[start:end]

    def _advance(self, sequence, length):
        sequence.length = length
        self.pool.states[sequence.slot] = self._state(sequence, length)

    def _state(self, sequence, length):
        return torch.tensor([digest(sequence.tokens[:length]) if length else 0.0, float(length)])
