"""Earlier states of the model, kept in host memory and found by their tokens, since KDA cannot be rewound.

They form a tree. Each holds the latents of the tokens since its parent, but only while the live caches do not: those
on the path to the live sequence cost nothing more, so one long conversation is never held twice.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.model.state import State

Tokens = NDArray[np.int32]


class Spacing(NamedTuple):
    """How densely snapshots are taken and kept along one sequence."""

    least_gap: int = 16  # tokens between two snapshots: fewer are quicker to read again
    interval: int = 1024  # tokens after which a long prompt gets another, at least
    on_path: int = 10  # the most recurrent states that are kept


@dataclass(eq=False)
class Snapshot:
    """The state of the model after some tokens. It is a node of the prefix cache's tree."""

    tokens: Tokens
    salt: str
    parent: "Snapshot | None"
    recurrent_state: Tensor | None  # None once it is only there for its children's latents
    used: int  # when it was last used, by the cache's clock
    hidden_states: Tensor | None = None  # of its last token, if a prompt ended there
    latents: list[Tensor] | None = None  # by cache

    @property
    def rows(self) -> slice:
        """The rows of the latent caches that it adds to its parent's."""
        start = len(self.parent.tokens) if self.parent else 0
        return slice(start, len(self.tokens))

    def can_start(self, tokens: Tokens) -> bool:
        """Whether a prompt can go on from here. The whole prompt will do only if its hidden states were kept."""
        if self.recurrent_state is None or not begins_with(tokens, self.tokens):
            return False
        return len(self.tokens) < len(tokens) or self.hidden_states is not None


def begins_with(tokens: Tokens, prefix: Tokens) -> bool:
    return np.array_equal(tokens[: len(prefix)], prefix)


def host_like(tensor: Tensor) -> Tensor:
    """Allocates through numpy, which asks for huge pages. Small ones would take longer to fault in than to fill."""
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)


class PrefixCache:
    """A tree of snapshots, from which the live state can be put back to the start of an earlier prompt."""

    def __init__(self, state: State, budget: int, spacing: Spacing) -> None:
        """The newest snapshot is kept even if it alone exceeds the budget, which is in bytes."""
        self._state = state
        self.budget = budget
        self.spacing = spacing
        self._ceiling = math.inf
        self._clock = itertools.count()
        self._token_bytes = sum(cache.entries[0].nbytes for cache in state.caches.values())
        self._all: list[Snapshot] = []  # parents first
        self.tip: Snapshot | None = None  # the longest that the live sequence begins with
        self.salt = ""  # the live sequence's

    @property
    def tip_length(self) -> int:
        return len(self.tip.tokens) if self.tip else 0

    def longest(self, tokens: Tokens, salt: str) -> Snapshot | None:
        found = (each for each in self._all if each.salt == salt and each.can_start(tokens))
        return max(found, key=lambda each: len(each.tokens), default=None)

    def add(self, tokens: Tokens, recurrent_state: Tensor, hidden_states: Tensor | None = None) -> None:
        """Adds a start of the live sequence, beyond the tip. The recurrent state is on the host, and is not copied."""
        added = Snapshot(tokens.copy(), self.salt, self.tip, recurrent_state, next(self._clock), hidden_states)
        self._all = [*self._all, added]
        self.tip = added

    def restore(self, snapshot: Snapshot | None) -> None:
        """Makes a snapshot the live state. None stands for the empty state."""
        state = self._state
        leaving = self._path()
        try:
            self.tip = snapshot
            if snapshot:
                snapshot.used = next(self._clock)
            self.trim()
            path = self._path()
            entries = [cache.entries for cache in state.caches.values()]
            for each in (set(leaving) - set(path)).intersection(self._all):
                each.latents = [host_like(rows[each.rows]).copy_(rows[each.rows]) for rows in entries]
            for each in path:
                if each.latents is not None:
                    for rows, saved in zip(entries, each.latents, strict=True):
                        rows[each.rows] = saved
                    each.latents = None
        except BaseException:  # half of the latents have moved
            self.clear()
            raise
        if snapshot is None:
            state.reset()
        else:
            assert snapshot.recurrent_state is not None
            state.restore(len(snapshot.tokens), snapshot.recurrent_state)

    def limit_growth(self, room: int) -> None:
        """Until the next call, it grows by no more than that many bytes, whatever its budget."""
        self._ceiling = self.size() + room

    def clear(self) -> None:
        self._all = []
        self.tip = None

    def size(self) -> int:
        live = set(self._path())
        moved = sum(each.rows.stop - each.rows.start for each in self._all if each not in live)
        states = sum(each.recurrent_state.nbytes for each in self._all if each.recurrent_state is not None)
        return moved * self._token_bytes + states + sum(each.tokens.nbytes for each in self._all)

    def trim(self) -> None:
        """Drops the least recently used states, and the latents that then lead to none."""
        self._thin_path()
        while True:
            self._prune()
            spare = [each for each in self._all if each.recurrent_state is not None and each is not self.tip]
            if not spare or self.size() <= min(self.budget, self._ceiling):
                return
            min(spare, key=lambda each: each.used).recurrent_state = None

    def _thin_path(self) -> None:
        """Keeps the live sequence's first state, which ends the system message, and thins out the rest with age."""
        kept = [each for each in self._path() if each.recurrent_state is not None]
        while len(kept) > self.spacing.on_path:
            lengths = np.array([len(each.tokens) for each in kept])
            gaps_if_dropped = lengths[2:] - lengths[:-2]
            ages = lengths[-1] - lengths[1:-1]
            dropped = kept.pop(1 + int(np.argmin(gaps_if_dropped / ages)))
            dropped.recurrent_state = None

    def _prune(self) -> None:
        needed: set[Snapshot | None] = set()
        for each in reversed(self._all):
            if each.recurrent_state is not None or each in needed:
                needed |= {each, each.parent}
        self._all = [each for each in self._all if each in needed]

    def _path(self) -> list[Snapshot]:
        path = []
        each = self.tip
        while each:
            path.append(each)
            each = each.parent
        return path[::-1]
