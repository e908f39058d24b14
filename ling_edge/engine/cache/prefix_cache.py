"""Earlier states of the model, found by their tokens, since KDA cannot be rewound."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ling_edge.engine.cache.pages import Page, PageAllocator
from ling_edge.engine.sequence import Sequence, Tokens
from ling_edge.model.pool import Pool

SNAPSHOT_BYTES = 500_000_000
MOST_SNAPSHOTS = 256  # since every request looks through them all


class Spacing(NamedTuple):
    """How densely snapshots are taken and kept along one sequence."""

    least_gap: int = 16  # tokens between two snapshots: fewer are quicker to read again
    interval: int = 1024  # tokens after which a long prompt gets another, at least
    on_path: int = 10  # the most that are kept
    least_shared: int = 128  # tokens of a common prefix for which one prompt waits for another


@dataclass(eq=False)
class Snapshot:
    """A snapshot is the state of the model after some tokens."""

    tokens: Tokens
    salt: str
    recurrent_state: Tensor  # on the host
    pages: list[Page]  # the last may go on with other tokens, so whoever resumes takes a copy of that one
    hidden_states: Tensor | None = None  # of its last token, if a prompt ended there
    had_cpu_share: bool = False
    reply_length: int = 0  # how many of its tokens were generated

    def begins(self, tokens: Tokens, salt: str, with_reply: bool = True) -> bool:
        length = len(self.tokens) - (0 if with_reply else self.reply_length)
        may_match = salt == self.salt and length <= len(tokens) and tokens[length - 1] == self.tokens[length - 1]
        return may_match and np.array_equal(tokens[:length], self.tokens[:length])


class PrefixCache:
    """The cache keeps snapshots within a budget of RAM, in bytes. The newest is kept even if it alone exceeds that."""

    def __init__(self, pool: Pool, allocator: PageAllocator, spacing: Spacing) -> None:
        self._pool = pool
        self._allocator = allocator
        self.spacing = spacing
        self.budget: float = SNAPSHOT_BYTES
        self.snapshots: list[Snapshot] = []  # least recently used first

    def longest(self, sequence: Sequence) -> Snapshot | None:
        for snapshot in reversed(self._path(sequence.text(), sequence.extras.cache_salt)):
            too_rough = sequence.exact and snapshot.had_cpu_share
            if not too_rough and sequence.can_resume(len(snapshot.tokens), snapshot.hidden_states is not None):
                return snapshot
        return None

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self.snapshots:
            self.snapshots.remove(snapshot)
            self.snapshots.append(snapshot)

    def add(self, snapshot: Snapshot) -> None:
        """Adds a snapshot, in the place of any that has the same tokens."""
        self._allocator.keep(snapshot.pages)
        path = self._path(snapshot.tokens, snapshot.salt)
        if path and len(path[-1].tokens) == len(snapshot.tokens):
            self._drop(path.pop())
        if snapshot.hidden_states is not None:
            self._drop_replaced_replies(snapshot, path)
        self.snapshots.append(snapshot)
        self._thin([*path, snapshot])

    def size(self) -> int:
        """Returns the bytes of RAM that count against the budget.

        The pages of the longest snapshot on a CPU do not, since the context has that much RAM in any case.
        """
        pages = self._allocator.swapped
        if self._pool.on_host:
            longest = max((len(each.pages) for each in self.snapshots), default=0)
            pages += max(len(self._allocator.idle) - longest, 0)
        own = sum(each.recurrent_state.nbytes + each.tokens.nbytes for each in self.snapshots)
        return own + pages * self._pool.page_bytes

    def trim(self, ceiling: float = math.inf) -> None:
        while len(self.snapshots) > MOST_SNAPSHOTS:
            self._drop(self.snapshots[0])
        while len(self.snapshots) > 1 and self.size() > min(self.budget, ceiling):
            self._drop(self.snapshots[0])

    def evict(self) -> None:
        """Drops the least recently used of the snapshots that have an idle page."""
        self._drop(next(each for each in self.snapshots if each.pages[-1].users == 0))

    def discard(self, sequence: Sequence) -> None:
        """Drops every snapshot that the sequence begins with."""
        for snapshot in self._path(sequence.text(), sequence.extras.cache_salt):
            self._drop(snapshot)

    def clear(self) -> None:
        while self.snapshots:
            self._drop(self.snapshots[0])

    def _path(self, tokens: Tokens, salt: str) -> list[Snapshot]:
        """Returns the snapshots that those tokens begin with, shortest first."""
        return sorted((each for each in self.snapshots if each.begins(tokens, salt)), key=lambda each: len(each.tokens))

    def _drop_replaced_replies(self, prompt: Snapshot, path: list[Snapshot]) -> None:
        """Where a conversation has gone on with another text in the place of a reply, that reply will not return."""
        for each in list(self.snapshots):
            if each not in path and each.begins(prompt.tokens[:-1], prompt.salt, with_reply=False):
                self._drop(each)

    def _thin(self, path: list[Snapshot]) -> None:
        """Keeps a path's first snapshot, which ends the system message, and thins out the rest with age."""
        while len(path) > self.spacing.on_path:
            lengths = np.array([len(each.tokens) for each in path])
            gaps_if_dropped = lengths[2:] - lengths[:-2]
            ages = lengths[-1] - lengths[1:-1]
            self._drop(path.pop(1 + int(np.argmin(gaps_if_dropped / ages))))

    def _drop(self, snapshot: Snapshot) -> None:
        self.snapshots.remove(snapshot)
        self._allocator.forget(snapshot.pages)
