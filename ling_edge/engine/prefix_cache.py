"""Earlier states of the model, kept in host memory and found by their tokens, since KDA cannot be rewound.

They form a tree. Each holds the latents of the tokens since its parent, but only while the live caches do not: those
on the path to the live sequence cost nothing more, so one long conversation is never held twice.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.model.state import State

Tokens = NDArray[np.int32]
_ON_PATH = 10  # states kept along one sequence


@dataclass(eq=False)
class Snapshot:
    tokens: Tokens
    parent: "Snapshot | None"
    recurrent_state: Tensor | None  # None once it is only there for its children's latents
    used: int
    hidden_states: Tensor | None = None  # of its last token, if a prompt ended there
    latents: list[Tensor] | None = None  # by cache

    @property
    def rows(self) -> slice:
        return slice(len(self.parent.tokens) if self.parent else 0, len(self.tokens))


def begins_with(tokens: Tokens, prefix: Tokens) -> bool:
    return np.array_equal(tokens[: len(prefix)], prefix)


def host_like(tensor: Tensor) -> Tensor:
    """Through numpy, which asks for huge pages. Small ones would take longer to fault in than to fill."""
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)


class PrefixCache:
    def __init__(self, state: State, budget: int) -> None:
        """The newest is kept even if it alone exceeds the budget, which is in bytes."""
        self._state = state
        self.budget = budget
        self._clock = itertools.count()
        self._token_bytes = sum(cache.entries[0].nbytes for cache in state.caches.values())
        self._all: list[Snapshot] = []  # parents first
        self.tip: Snapshot | None = None  # the longest that the live sequence begins with

    @property
    def tip_length(self) -> int:
        return len(self.tip.tokens) if self.tip else 0

    def longest(self, tokens: Tokens) -> Snapshot | None:
        usable = (each for each in self._all if len(each.tokens) < len(tokens) + (each.hidden_states is not None))
        found = (each for each in usable if each.recurrent_state is not None and begins_with(tokens, each.tokens))
        return max(found, key=lambda each: len(each.tokens), default=None)

    def add(self, tokens: Tokens, recurrent_state: Tensor, hidden_states: Tensor | None = None) -> None:
        """For the start of the live sequence, beyond the tip. `carried` is on the host, and is not copied."""
        added = Snapshot(tokens.copy(), self.tip, recurrent_state, next(self._clock), hidden_states)
        self._all = [*self._all, added]
        self.tip = added

    def restore(self, snapshot: Snapshot | None) -> None:
        """Makes it the live state, or with None the empty one."""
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
                for rows, saved in zip(entries, each.latents or (), strict=False):
                    rows[each.rows] = saved
                each.latents = None
        except BaseException:  # half of the latents have moved
            self.clear()
            raise
        if snapshot is None:
            state.reset()
        else:
            assert snapshot.recurrent_state is not None
            state.position.fill_(len(snapshot.tokens))
            state.recurrent_state.copy_(snapshot.recurrent_state)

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
        # Along the live sequence the first is kept, which ends the system message. The rest thin out towards it.
        while len(kept := [each for each in self._path() if each.recurrent_state is not None]) > _ON_PATH:
            lengths = np.array([len(each.tokens) for each in kept])
            kept[1 + np.argmin((lengths[2:] - lengths[:-2]) / (lengths[-1] - lengths[1:-1]))].recurrent_state = None
        while True:
            self._prune()
            spare = [each for each in self._all if each.recurrent_state is not None and each is not self.tip]
            if not spare or self.size() <= self.budget:
                return
            min(spare, key=lambda each: each.used).recurrent_state = None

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
