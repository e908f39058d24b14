"""Chooses the share of the misses that the CPU computes, from the times of whole passes on this machine.

Timing the CPU and the link apart would miss how they slow each other, and what else the machine is running.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

# An expert that the CPU computes stays uncached, so with a share of 1 the cache would never follow the text.
SHARES = (0.0, 0.25, 0.5, 0.75)
_LEAST_TRIALS = 4  # of a share, before it can be the best
_EAGER_TRIALS = 16  # until then a share is tried often
_EAGER_GAP = 6  # passes
_SETTLED_GAP = 32
_MEMORY = 32  # trials
_PASSES_PER_LOST_PASS = 200  # a slower share is tried so seldom that it costs one part in this many
_LEAST_GAIN = 1.01
_UPSET = 2.5  # a trial so many times quicker than the best shows that the machine has changed, and all starts again


@dataclass
class _Candidate:
    share: float
    cost: float = 1.0  # a pass's time with it, in a unit that all candidates have in common
    trials: int = 0
    last_tried: int = 0


class _Contest:
    """Finds the quickest share for one kind of pass. It runs the best so far, and another now and then."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._candidates = {share: _Candidate(share) for share in SHARES}
        self.best = self._candidates[0.0]
        self.best.trials = _LEAST_TRIALS
        self._unit = 0.0  # in seconds; it follows the misses of the last few passes
        self._passes = 0

    def choose(self) -> float:
        self._passes += 1
        chosen = self.best
        if self._unit and self.best.last_tried == self._passes - 1:  # so that the unit is fresh
            overdue = max(self._candidates.values(), key=self._overdue)
            if self._overdue(overdue) >= 0:
                chosen = overdue
        chosen.last_tried = self._passes
        return chosen.share

    def _overdue(self, candidate: _Candidate) -> float:
        gap = _EAGER_GAP if candidate.trials < _EAGER_TRIALS else _SETTLED_GAP
        loss = max(candidate.cost / self.best.cost - 1, 0)
        trust = min(candidate.trials / _EAGER_TRIALS + loss / 4, 1)  # a few noisy trials must not rule a share out
        return self._passes - candidate.last_tried - gap - _PASSES_PER_LOST_PASS * loss * trust

    def time(self, share: float, seconds: float) -> None:
        candidate = self._candidates[share]
        if candidate is self.best:
            # Other programs can hold up any pass, so one long pass counts for little.
            unit = seconds / candidate.cost
            before = min(self._unit or unit, 4 * unit)
            self._unit = 0.75 * before + 0.25 * min(unit, 3 * before)
            return
        if not self._unit:
            return
        cost = min(seconds / self._unit, 3 * candidate.cost)
        if cost * _UPSET < min(candidate.cost, self.best.cost):
            self._start()
            return
        candidate.trials += 1
        candidate.cost += (cost - candidate.cost) / min(candidate.trials, _MEMORY)
        if candidate.trials >= _LEAST_TRIALS and candidate.cost * _LEAST_GAIN < self.best.cost:
            self.best = candidate


class CpuShare:
    """Gives each pass its share. A kind of pass is anything by which their times differ, such as their length."""

    def __init__(self) -> None:
        self.possible = False  # whether this machine has a worker that computes rightly
        self.allowed = False  # by every sequence of the next pass
        self.fixed: float | None = None  # in place of the measured best
        self.used = False  # whether any pass has had a share since this was cleared
        self._contests: defaultdict[Hashable, _Contest] = defaultdict(_Contest)

    def choose(self, kind: Hashable) -> float:
        if not (self.possible and self.allowed):
            return 0.0
        share = self._contests[kind].choose() if self.fixed is None else self.fixed
        self.used |= share > 0
        return share

    def time(self, kind: Hashable, share: float, seconds: float) -> None:
        if self.possible and self.allowed and self.fixed is None:
            self._contests[kind].time(share, seconds)

    def best(self, kind: Hashable) -> float:
        return self._contests[kind].best.share
