import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH, SamplingBuffers

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda value: 0 <= value < math.inf, "0 or more"),
    "top_p": (Real, lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (Integral, lambda value: value >= 0, "a whole number, or 0 for no limit"),
    "seed": (Integral, lambda value: value >= 0, "a whole number from 0 up"),
    "max_tokens": (Integral, lambda value: value >= 1, "a whole number from 1 up"),
    "presence_penalty": (Real, lambda value: -2 <= value <= 2, "from -2 to 2"),
    "frequency_penalty": (Real, lambda value: -2 <= value <= 2, "from -2 to 2"),
    "repetition_penalty": (Real, lambda value: 0 < value <= 10, "above 0 and at most 10"),
    "min_p": (Real, lambda value: 0 <= value <= 1, "from 0 to 1"),
    "logit_bias": (
        Mapping,
        lambda value: all(
            isinstance(k, Integral) and isinstance(v, int | float) and abs(v) <= 100 for k, v in value.items()
        ),
        "a dict from token ids to numbers from -100 to 100",
    ),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6  # 0 is greedy
    top_p: float = 0.95
    top_k: int = 20  # 0 keeps every token
    seed: int | None = None
    max_tokens: int = 32768  # Ling can loop without ever ending its turn
    presence_penalty: float = 0.0  # taken from the score of each token that the reply already has
    frequency_penalty: float = 0.0  # likewise, for each time that it has it
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # divides the positive scores, and multiplies the others, of all tokens so far
    min_p: float = 0.0  # of the likeliest token's probability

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


class Guide(Protocol):
    """Holds a reply to a grammar."""

    def forbidden(self) -> Tensor:
        """bool [vocabulary], on the host."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """Keeps a generation's settings and random numbers in the buffers that the backend draws from."""

    def __init__(self, vocabulary: int, context: int, device: torch.device) -> None:
        self.bias = torch.zeros(vocabulary, device=device)  # under that of every generation
        settings, uniforms = (torch.zeros(size, dtype=torch.float64, device=device) for size in (3, context + 1))
        self.buffers = SamplingBuffers(self.bias.clone(), settings, uniforms, 0)
        self.prepare(Sampling(), (), 0)

    def check(self, settings: Sampling) -> None:
        if not all(0 <= token < len(self.bias) for token in settings.logit_bias):
            raise LingEdgeError(f"The token ids in logit_bias must lie between 0 and {len(self.bias) - 1}.")

    def prepare(self, settings: Sampling, prompt: Sequence[int], count: int, guide: Guide | None = None) -> None:
        """For `count` draws, after the prompt."""
        self.check(settings)
        top_k = min(settings.top_k or len(self.bias), len(self.bias)) if settings.temperature else 1
        # Each width needs its own graphs, so there are few.
        width = next((width for width in (LEAST_DRAW_WIDTH, 128, 1024) if top_k <= width), len(self.bias))
        self.buffers = buffers = self.buffers._replace(width=min(width, len(self.bias)))
        buffers.settings.copy_(
            torch.from_numpy(np.array([settings.temperature or 1, settings.top_p, top_k], np.float64))
        )
        buffers.uniforms[len(prompt) : len(prompt) + count] = torch.from_numpy(
            np.random.default_rng(settings.seed).random(count)
        )
        self._settings, self._guide, self._drawn = settings, guide, set[int]()
        self.reshapes = settings.repetition_penalty != 1 or settings.min_p > 0  # whether a bias is not enough
        self.steered = bool(guide or settings.presence_penalty or settings.frequency_penalty or self.reshapes)
        if self.reshapes:
            self._seen = torch.zeros_like(self.bias, dtype=torch.bool)
            self._seen[list(prompt)] = True
        self._unmasked = self.bias.clone()
        self._unmasked[list(settings.logit_bias)] += self.bias.new_tensor(list(settings.logit_bias.values()))
        self._mask()

    def reshaped(self, logits: Tensor) -> Tensor:
        if not self.reshapes:
            return logits
        settings = self._settings
        penalty = self._settings.repetition_penalty
        logits = torch.where(self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        if not settings.min_p:
            return logits
        scores = logits + self.buffers.bias
        return logits.masked_fill(scores < scores.max() + settings.temperature * math.log(settings.min_p), -torch.inf)

    def accept(self, token: int) -> None:
        if self.reshapes:
            self._seen[token] = True
        if self.steered:
            settings = self._settings
            self._unmasked[token] -= settings.frequency_penalty + settings.presence_penalty * (token not in self._drawn)
            if self._guide:
                self._guide.accept(token)
            self._drawn.add(token)
            self._mask()

    def _mask(self) -> None:
        self.buffers.bias.copy_(self._unmasked)
        if self._guide:
            self.buffers.bias.masked_fill_(self._guide.forbidden().to(self.bias.device), -torch.inf)
