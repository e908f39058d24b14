"""Decides before each pass whether to guess further tokens, from what guesses have gained and cost so far.

A guess is accepted only if it is the very token that is then drawn, so guessing never changes a reply.
"""

from array import array
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from ling_edge.kernels.interface import DECODE_TOKENS

# The sizes of drafts. They are few, since each needs its own recorded pass.
_LOOKUP_COUNTS = (1, 3, DECODE_TOKENS - 1)
_MTP_COUNTS = (1, 3)
# What is assumed until it is measured: the odds by the length of a match and for the MTP layer, and, in plain
# steps, the cost of checking one more token and of the MTP layer's guess at it.
_LOOKUP_ODDS = (0.1, 0.2, 0.3, 0.45, 0.55, 0.65, 0.7, 0.8)
_MTP_ODDS = 0.75
_CHECK_COST = 0.25
_GUESS_COST = 0.08
_DEEPER = 0.85  # the odds of an MTP guess over those of the one before it
_PLAIN_STEP_EVERY = 64  # after this many drafts, a plain step is timed again
_LEAST_GAIN = 1.05
_FADING = 0.997  # of a measurement with each token, so that what stopped paying is tried again


class Draft(NamedTuple):
    """A guess at the next tokens, which one pass checks. A size of 0 stands for a plain step."""

    size: int = 0
    tokens: tuple[int, ...] = ()  # empty where the MTP layer is to guess them

    @property
    def kind(self) -> tuple[int, bool]:
        return self.size, bool(self.tokens)


@dataclass
class _Estimate:
    """A mean in which the prior counts as `weight` samples and old samples fade."""

    prior: float
    weight: float
    total: float = 0.0
    samples: float = 0.0

    @property
    def value(self) -> float:
        return (self.total + self.weight * self.prior) / (self.samples + self.weight)

    def add(self, sample: float) -> None:
        self.fade(0.97)
        self.total += sample
        self.samples += 1

    def fade(self, factor: float) -> None:
        self.total *= factor
        self.samples *= factor


def look_up(tokens: array) -> tuple[int, tuple[int, ...]]:
    """How many of the last tokens have occurred together before, and what followed them most recently."""
    text = np.frombuffer(tokens, np.int32)
    length = 0
    found = longer = np.flatnonzero(text[:-1] == text[-1])
    while len(longer) and length < len(_LOOKUP_ODDS):
        found = longer
        length += 1
        longer = found[(found >= length) & (text[found - length] == text[-1 - length])]
    following = tokens[found[-1] + 1 : found[-1] + DECODE_TOKENS] if length else ()
    return length, tuple(islice(cycle(following), DECODE_TOKENS - 1))  # a match that reaches the end repeats itself


class Drafter:
    """The policy of speculative decoding. It drafts by prompt lookup or with the MTP layer, whichever pays more."""

    def __init__(self, mtp: bool) -> None:
        self._lookup_odds = [_Estimate(odds, 2) for odds in _LOOKUP_ODDS]
        self._mtp_odds = [_Estimate(_MTP_ODDS * _DEEPER**depth, 6) for depth in range(max(_MTP_COUNTS))]
        self._costs = {(count, True): _Estimate(1 + count * _CHECK_COST, 0.25) for count in _LOOKUP_COUNTS}
        if mtp:
            for count in _MTP_COUNTS:
                self._costs[count, False] = _Estimate(1 + count * (_CHECK_COST + _GUESS_COST), 0.25)
        self._step_seconds = 0.0
        self._drafts_left = 0
        self._match: tuple[int, tuple[int, ...]] = 0, ()

    def start(self, tokens: array) -> None:
        self._match = look_up(tokens)

    def observe(self, tokens: array) -> None:
        """Takes note of a new token. A lookup is judged whether or not it was used, which costs nothing."""
        length, following = self._match
        if length:
            self._lookup_odds[length - 1].add(following[0] == tokens[-1])
        for estimate in (*self._lookup_odds, *self._mtp_odds, *self._costs.values()):
            estimate.fade(_FADING)
        self.start(tokens)

    def propose(self, most: int) -> Draft:
        """The draft of up to `most` tokens that promises the most tokens a second."""
        length, following = self._match
        best = Draft()
        best_gain = _LEAST_GAIN
        for (count, looked_up), cost in self._costs.items():
            if count <= most and self._drafts_left and (length or not looked_up):
                gain = self._expected_tokens(count, looked_up) / cost.value
                if gain > best_gain:
                    best = Draft(count, following[:count] if looked_up else ())
                    best_gain = gain
        return best

    def _expected_tokens(self, count: int, looked_up: bool) -> float:
        """A pass always yields one token, and each guess adds one if it and all before it are right."""
        if looked_up:
            length, _ = self._match
            odds = [self._lookup_odds[min(length + more, len(_LOOKUP_ODDS)) - 1] for more in range(count)]
        else:
            odds = self._mtp_odds[:count]
        return 1 + sum(accumulate((each.value for each in odds), mul))

    def judge(self, draft: Draft, accepted: int) -> None:
        """Takes note of how many of a draft's tokens were right. `observe` has done that for a lookup."""
        if not draft.tokens:
            for depth in range(min(accepted + 1, draft.size)):
                self._mtp_odds[depth].add(depth < accepted)
        for before, deeper in pairwise(self._mtp_odds):
            deeper.prior = _DEEPER * before.value

    def time(self, draft: Draft, seconds: float) -> None:
        """Records a pass's time, capped at a few times the estimate, since other programs can hold up any pass."""
        if not draft.size:
            before = self._step_seconds or seconds
            self._step_seconds = 0.7 * before + 0.3 * min(seconds, 2 * before)
            self._drafts_left = _PLAIN_STEP_EVERY
        else:
            cost = self._costs[draft.kind]
            self._drafts_left = max(self._drafts_left - 1, 0)
            cost.add(min(max(seconds / self._step_seconds, 1), 3 * cost.value))
