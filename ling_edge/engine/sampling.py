import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH, Draw

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda value: 0 <= value < math.inf, "0 or more"),
    "top_p": (Real, lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (Integral, lambda value: value >= 0, "a whole number, or 0 for no limit"),
    "seed": (Integral, lambda value: value >= 0, "a whole number from 0 up"),
    "max_tokens": (Integral, lambda value: value >= 1, "a whole number from 1 up"),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6  # 0 is greedy
    top_p: float = 0.95
    top_k: int = 20  # 0 keeps every token
    seed: int | None = None
    max_tokens: int = 32768  # Ling can loop without ever ending its turn

    def __post_init__(self) -> None:
        for name, (kind, in_range, wanted) in _RULES.items():
            value = getattr(self, name)
            if not ((isinstance(value, kind) and in_range(value)) or (name == "seed" and value is None)):
                raise LingEdgeError(f"{name} is {value!r}, and must be {wanted}.")

    def updated(self, **options: Any) -> "Sampling":
        """With the options that are not None."""
        if unknown := options.keys() - _RULES.keys():
            raise LingEdgeError(f"There is no option {min(unknown)}. The options are {', '.join(_RULES)}.")
        return replace(self, **{name: value for name, value in options.items() if value is not None})


class Sampler:
    """Keeps a generation's settings and random numbers in the buffers that the backend draws from."""

    def __init__(self, vocabulary: int, context: int, device: torch.device) -> None:
        self.bias = torch.zeros(vocabulary, device=device)
        settings, uniforms = (torch.zeros(size, dtype=torch.float64, device=device) for size in (3, context + 1))
        self.how = Draw(self.bias, settings, uniforms, 0)
        self.prepare(Sampling(), 0, 0)

    def prepare(self, settings: Sampling, position: int, count: int) -> None:
        """For `count` draws, from the token at `position` on."""
        top_k = min(settings.top_k or len(self.bias), len(self.bias)) if settings.temperature else 1
        width = max(LEAST_DRAW_WIDTH, 1 << (int(top_k) - 1).bit_length())  # each needs its own graph, so there are few
        self.how = how = self.how._replace(width=min(width, len(self.bias)))
        how.settings.copy_(torch.from_numpy(np.array([settings.temperature or 1, settings.top_p, top_k], np.float64)))
        how.uniforms[position : position + count] = torch.from_numpy(np.random.default_rng(settings.seed).random(count))
