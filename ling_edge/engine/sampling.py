import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.errors import LingEdgeError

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
    """Only the top-k candidates leave the device, so a token costs one small transfer."""

    def __init__(self, settings: Sampling, bias: Tensor) -> None:
        """`bias` [vocabulary] is added to the logits; minus infinity forbids a token."""
        self.settings, self.bias = settings, bias
        self._random = np.random.default_rng(settings.seed)

    def candidates(self, logits: Tensor) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The tokens that may be drawn, likeliest first, and their probabilities."""
        settings = self.settings
        count = min(settings.top_k or len(logits), len(logits)) if settings.temperature else 1
        best = (logits + self.bias).topk(count)
        tokens, scores = best.indices.cpu().numpy(), best.values.cpu().numpy().astype(np.float64)
        if not math.isfinite(scores[0]):  # topk ranks NaN first
            raise LingEdgeError("The model's scores are NaN or infinite, so its files are damaged. Quantize again.")
        weights = np.exp((scores - scores[0]) / (settings.temperature or 1))
        total = weights.cumsum()
        kept = int(np.searchsorted(total, settings.top_p * total[-1])) + 1
        return tokens[:kept], weights[:kept] / total[kept - 1]

    def draw(self, logits: Tensor) -> int:
        tokens, probabilities = self.candidates(logits)
        place = np.searchsorted(probabilities.cumsum()[:-1], self._random.random(), side="right")
        return int(tokens[place])
