"""95% confidence intervals over sequences. The tokens of one sequence are alike, so they are not counted as samples.

A domain has only a few sequences, where a bootstrap's intervals are much too narrow. These are Student's t around the
jackknife's standard error, which also needs no random numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95

Values = NDArray[np.float64]
Labels = NDArray[np.int64]


class Estimate(NamedTuple):
    """An estimate is a figure with its confidence interval."""

    value: float
    interval: tuple[float, float] | None = None  # None when there was only one sequence

    def map(self, increasing: Callable[[float], float]) -> "Estimate":
        value = float(increasing(self.value))
        if self.interval is None:
            return Estimate(value)
        low, high = self.interval
        return Estimate(value, (float(increasing(low)), float(increasing(high))))

    def clip(self, low: float, high: float = np.inf) -> "Estimate":
        return self.map(lambda value: min(max(value, low), high))


@functools.cache
def student_t(freedom: int) -> float:
    """Returns the two-sided critical value."""
    # With t = sqrt(freedom) tan(angle), the density is cos(angle) ** (freedom - 1).
    edges = np.linspace(0, min(np.pi / 2, 10 / np.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:])))


def ratio(above: Values, below: Values, sequences: Labels, positive: bool = False) -> Estimate:
    """Estimates sum(above) / sum(below), given each token's two values and the number of its sequence.

    A `positive` figure, such as KL, is skewed, so its interval is found for its logarithm.
    """
    groups = np.unique(sequences, return_inverse=True)[1]
    tops, bottoms = np.bincount(groups, above), np.bincount(groups, below)
    value = float(tops.sum() / bottoms.sum())
    count = len(tops)
    others = bottoms.sum() - bottoms
    if not (others > 0).all():
        return Estimate(value)
    left_out = (tops.sum() - tops) / others
    logarithmic = positive and (left_out > 0).all()
    if logarithmic:
        left_out = np.log(left_out)
    reach = student_t(count - 1) * math.sqrt((count - 1) * left_out.var())
    if logarithmic:
        return Estimate(value, (value * math.exp(-reach), value * math.exp(reach)))
    estimate = Estimate(value, (value - reach, value + reach))
    return estimate.clip(0) if positive else estimate


def mean(values: Values, sequences: Labels, positive: bool = False) -> Estimate:
    return ratio(values, np.ones_like(values), sequences, positive)


def quantile(values: Values, sequences: Labels, fraction: float) -> Estimate:
    """Uses Woodruff's method: the fraction of tokens below the quantile is a mean, whose interval maps to values."""
    below = mean((values <= np.quantile(values, fraction)).astype(np.float64), sequences)
    return below.map(lambda level: float(np.quantile(values, np.clip(level - below.value + fraction, 0, 1))))
