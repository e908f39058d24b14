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

_COUNTS = (1, 3, DECODE_TOKENS - 1)  # the sizes of drafts, which are few so that the cost of each is soon known
# What is assumed until it is measured: the odds by the length of a match and for the MTP layer, and, in plain
# steps, the cost of checking one more token and of the MTP layer's guess at it.
_LOOKUP_ODDS = (0.1, 0.2, 0.3, 0.45, 0.55, 0.65, 0.7, 0.8)
_MTP_ODDS = 0.75
_CHECK_COST = 0.25
_GUESS_COST = 0.08
_DEEPER = 0.85  # the odds of an MTP guess over those of the one before it
_PLAIN_STEP_EVERY = 64  # after this many drafts, a plain step is timed again
_LEAST_GAIN = 1.05
_FADING = 0.997  # of a measurement with each pass, so that what stopped paying is tried again


class Match(NamedTuple):
    """A match says how many of a text's last tokens have occurred together before, and what followed them last."""

    length: int = 0
    following: tuple[int, ...] = ()


class Draft(NamedTuple):
    """A guess at the next tokens, which one pass checks. A size of 0 stands for a plain step."""

    size: int = 0
    tokens: tuple[int, ...] = ()  # empty where the MTP layer is to guess them
    gain: float = 1.0  # the speed that it promises, over a plain step's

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


def look_up(tokens: array) -> Match:
    text = np.frombuffer(tokens, np.int32)
    length = 0
    found = longer = np.flatnonzero(text[:-1] == text[-1])
    while len(longer) and length < len(_LOOKUP_ODDS):
        found = longer
        length += 1
        longer = found[(found >= length) & (text[found - length] == text[-1 - length])]
    following = tokens[found[-1] + 1 : found[-1] + DECODE_TOKENS] if length else ()
    return Match(length, tuple(islice(cycle(following), DECODE_TOKENS - 1)))  # one that reaches the end repeats itself


class _Costs:
    """These are the times of the passes over one number of sequences, with each kind of draft, in plain steps."""

    def __init__(self, sequences: int, mtp: bool) -> None:
        plain = 1 + (sequences - 1) * _CHECK_COST
        self.by_kind = {(count, True): _Estimate(1 + count * _CHECK_COST / plain, 0.25) for count in _COUNTS}
        if mtp:
            for count in _COUNTS:
                self.by_kind[count, False] = _Estimate(1 + count * (_CHECK_COST + _GUESS_COST) / plain, 0.25)
        self.step_seconds = 0.0
        self.drafts_left = 0


class Drafter:
    """The policy of speculative decoding. It drafts by prompt lookup or with the MTP layer, whichever pays more."""

    def __init__(self, mtp: bool) -> None:
        self._lookup_odds = [_Estimate(odds, 2) for odds in _LOOKUP_ODDS]
        self._mtp_odds = [_Estimate(_MTP_ODDS * _DEEPER**depth, 6) for depth in range(max(_COUNTS))]
        self._costs = {sequences: _Costs(sequences, mtp) for sequences in range(1, DECODE_TOKENS + 1)}

    def observe(self, match: Match, tokens: array) -> Match:
        """Takes note of a sequence's new token, and returns its next match. The last is judged, used or not."""
        if match.length:
            self._lookup_odds[match.length - 1].add(match.following[0] == tokens[-1])
        return look_up(tokens)

    def propose(self, match: Match, most: int, sequences: int) -> Draft:
        """Returns the draft of up to `most` tokens that promises a pass over that many sequences the most a second."""
        costs = self._costs[sequences]
        best = Draft(gain=_LEAST_GAIN)
        for (count, looked_up), cost in costs.by_kind.items():
            if count <= most and costs.drafts_left and (match.length or not looked_up):
                gain = (1 + self._expected_guesses(match, count, looked_up) / sequences) / cost.value
                if gain > best.gain:
                    best = Draft(count, match.following[:count] if looked_up else (), gain)
        return best

    def _expected_guesses(self, match: Match, count: int, looked_up: bool) -> float:
        """A guess adds a token if it and all before it are right."""
        if looked_up:
            odds = [self._lookup_odds[min(match.length + more, len(_LOOKUP_ODDS)) - 1] for more in range(count)]
        else:
            odds = self._mtp_odds[:count]
        return sum(accumulate((each.value for each in odds), mul))

    def judge(self, draft: Draft, accepted: int) -> None:
        """Takes note of how many of a draft's tokens were right. `observe` has done that for a lookup."""
        if not draft.tokens:
            for depth in range(min(accepted + 1, draft.size)):
                self._mtp_odds[depth].add(depth < accepted)
        for before, deeper in pairwise(self._mtp_odds):
            deeper.prior = _DEEPER * before.value

    def time(self, draft: Draft, sequences: int, seconds: float) -> None:
        """Records a pass's time, capped at a few times the estimate, since other programs can hold up any pass."""
        costs = self._costs[sequences]
        for estimate in (*self._lookup_odds, *self._mtp_odds, *costs.by_kind.values()):
            estimate.fade(_FADING)
        if not draft.size:
            before = costs.step_seconds or seconds
            costs.step_seconds = 0.7 * before + 0.3 * min(seconds, 2 * before)
            costs.drafts_left = _PLAIN_STEP_EVERY
        else:
            cost = costs.by_kind[draft.kind]
            costs.drafts_left = max(costs.drafts_left - 1, 0)
            cost.add(min(max(seconds / costs.step_seconds, 1), 3 * cost.value))
