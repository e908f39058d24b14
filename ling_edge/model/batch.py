"""The rows of a decode pass, which may belong to several sequences of a pool."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge.kernels.interface import DECODE_TOKENS, LatentCache, Run
from ling_edge.model.pool import Pool, upload

_RUN_FIELDS = len(Run._fields)


class Rows(NamedTuple):
    """These are the rows of one sequence in a decode pass. They follow those of the sequence before."""

    slot: int
    position: int  # of the first
    length: int = 1
    kept: int = 1  # how many of them the recurrent state takes in; with 0 they are tentative


class Batch:
    """A batch keeps its tables on the device, so that one recording serves any sequences with that many rows in all."""

    def __init__(self, pool: Pool, size: int) -> None:
        self.pool = pool
        self.size = size
        self.uncommitted: dict[int, Tensor] = {}  # what advances each layer, from the last pass
        self._table = torch.zeros(5 + _RUN_FIELDS, DECODE_TOKENS, dtype=torch.int32, device=pool.states.device)
        self.slots, self.positions, self._mtp_positions = self._table[:3, :size]
        # These two are for the MTP layer. They index the slots' last hidden states, followed by those of the rows.
        self.preceding = self._table[3, :size]  # by row: the token before it
        self.newest = self._table[4, : pool.slots]  # by slot: its last token, once the pass is over
        self.runs = self._table[5:].view(DECODE_TOKENS, _RUN_FIELDS)[:size]

    def arrange(self, sequences: Sequence[Rows], committing: bool = False) -> None:
        """Says whose the rows are. A pass that only commits tentative rows computes just the kept ones."""
        slots: list[int] = []
        positions: list[int] = []
        preceding: list[int] = []
        newest = list(range(DECODE_TOKENS))
        runs: list[int] = []
        for slot, position, length, kept in sequences:
            first = len(slots)
            after_slots = self.pool.slots + first
            slots += [slot] * length
            positions += range(position, position + length)
            preceding += [slot, *range(after_slots, after_slots + length - 1)]
            if kept:
                newest[slot] = after_slots + kept - 1
            if kept or not committing:
                runs += Run(slot, first, kept if committing else length, kept > 0)
        unused = [0] * (DECODE_TOKENS - self.size)
        mtp_positions = [position - 1 for position in positions]
        runs += [0] * (DECODE_TOKENS * _RUN_FIELDS - len(runs))
        table = slots + unused + positions + unused + mtp_positions + unused + preceding + unused + newest + runs
        upload(self._table.view(-1), table)

    def cache(self, layer: int) -> LatentCache:
        return self.pool.cache(layer, self.slots, self.positions, self._mtp_positions)
