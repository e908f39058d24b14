"""MLA's rotary positions, and YaRN, which stretches them over a longer context."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

ROPE = 64


class Yarn(NamedTuple):
    """The settings with which YaRN stretches the rotary positions."""

    factor: float
    trained: int  # the context before stretching
    fast_turns: float = 32.0  # a pair that turns more often in that context is left alone
    slow_turns: float = 1.0  # and one that turns less often is slowed by the whole factor
    gain: float | None = None  # on the cosines and sines


def rotation_table(count: int, theta: float, yarn: Yarn | None = None, first: int = 0) -> Tensor:
    """Returns the cosines and sines of `count` positions from `first` on, as [count, 32, 2].

    Angles are float32 products, as in training: exact ones differ at long positions.
    """
    periods = theta ** (torch.arange(0, ROPE, 2, dtype=torch.float32) / ROPE)
    gain = 1.0
    frequencies = 1.0 / periods
    if yarn:
        fast_pair = max(math.floor(_pair_that_turns(yarn.fast_turns, yarn.trained, theta)), 0)
        slow_pair = min(math.ceil(_pair_that_turns(yarn.slow_turns, yarn.trained, theta)), ROPE - 1)
        kept = 1 - ((torch.arange(ROPE // 2) - fast_pair) / max(slow_pair - fast_pair, 1e-3)).clamp(0, 1)
        frequencies = 1.0 / (yarn.factor * periods) * (1 - kept) + frequencies * kept
        gain = yarn.gain or 1 + 0.1 * math.log(yarn.factor)
    angles = torch.arange(first, first + count, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=-1) * gain


def _pair_that_turns(turns: float, context: int, theta: float) -> float:
    """The index, not a whole one, of the pair that turns that many times over the context."""
    return ROPE / 2 * math.log(context / (2 * math.pi * turns), theta)
