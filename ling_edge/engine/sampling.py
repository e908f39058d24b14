"""The sampling options, and the sampler that applies them to one generation."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, make_dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, Protocol, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH, SamplingBuffers

_LARGEST_FACTOR = 1e20


class _Range(NamedTuple):
    kind: type
    holds: Callable[[Any], bool]
    description: str


def _are_biases(biases: Mapping[Any, Any]) -> bool:
    are_numbers = all(isinstance(token, Integral) and isinstance(bias, Real) for token, bias in biases.items())
    return are_numbers and all(abs(bias) <= 100 for bias in biases.values())


_NOT_NEGATIVE = _Range(Real, lambda value: 0 <= value < math.inf, "0 or more")
_FRACTION = _Range(Real, lambda value: 0 <= value <= 1, "from 0 to 1")
_POSITIVE_FRACTION = _Range(Real, lambda value: 0 < value <= 1, "above 0 and at most 1")
_PENALTY = _Range(Real, lambda value: -2 <= value <= 2, "from -2 to 2")
_DIVISOR = _Range(Real, lambda value: 0 < value <= 10, "above 0 and at most 10")
_WHOLE = _Range(Integral, lambda value: value >= 0, "a whole number from 0 up")
_COUNT = _Range(Integral, lambda value: value >= 1, "a whole number from 1 up")
_COUNT_OR_ALL = _WHOLE._replace(description="a whole number, or 0 for no limit")
_BIASES = _Range(Mapping, _are_biases, "a dict from token ids to numbers from -100 to 100")


class Options(TypedDict, total=False):
    """These are the sampling options, each with its default and its range. One that is None counts as left out.

    The Python API's keywords, the server's fields and the fields of `Sampling` all come from this list.
    """

    temperature: Annotated[float | None, 0.6, _NOT_NEGATIVE]  # 0 is greedy
    top_p: Annotated[float | None, 0.95, _POSITIVE_FRACTION]
    top_k: Annotated[int | None, 20, _COUNT_OR_ALL]
    seed: Annotated[int | None, None, _WHOLE]
    max_tokens: Annotated[int | None, 32768, _COUNT]  # Ling can loop without ever ending its turn
    presence_penalty: Annotated[float | None, 0.0, _PENALTY]  # taken once from the score of each token in the reply
    frequency_penalty: Annotated[float | None, 0.0, _PENALTY]  # taken for each time that the token is in the reply
    logit_bias: Annotated[Mapping[int, float] | None, {}, _BIASES]
    # Divides the positive scores, and multiplies the others, of all tokens in the prompt and the reply.
    repetition_penalty: Annotated[float | None, 1.0, _DIVISOR]
    min_p: Annotated[float | None, 0.0, _FRACTION]  # a fraction of the likeliest token's probability


class _Option(NamedTuple):
    kind: Any
    default: Any
    allowed: _Range


_OPTIONS = {name: _Option(*get_args(hint)) for name, hint in Options.__annotations__.items()}
OPTION_TYPES = {name: option.kind for name, option in _OPTIONS.items()}
_FIELDS = [(name, Any, field(default_factory=partial(copy, option.default))) for name, option in _OPTIONS.items()]
_SamplingFields: Any = make_dataclass("SamplingFields", _FIELDS, frozen=True)


@dataclass(frozen=True)
class Sampling(_SamplingFields):
    """These are the checked settings of one generation, with a field for each of the `Options`."""

    def __post_init__(self) -> None:
        for name, (_, default, allowed) in _OPTIONS.items():
            value = getattr(self, name)
            if value is None and default is None:
                continue
            if not (isinstance(value, allowed.kind) and allowed.holds(value)):
                raise LingEdgeError(f"{name} is {reprlib.repr(value)}, and must be {allowed.description}.")

    def updated(self, **options: Any) -> "Sampling":
        """Returns a copy that has those of the options that are not None."""
        if unknown := options.keys() - OPTION_TYPES.keys():
            raise LingEdgeError(f"There is no option {min(unknown)}. The options are {', '.join(OPTION_TYPES)}.")
        return replace(self, **{name: value for name, value in options.items() if value is not None})


def _moderate(factor: float) -> float:
    """Clamps a positive factor to where float32 scores cannot overflow. Beyond that, it changes no draw."""
    return float(min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR))


class Guide(Protocol):
    """A guide holds a reply to a grammar, by forbidding the tokens that would leave it."""

    def forbidden(self) -> Tensor | None:
        """Returns bool [vocabulary] on the host, or None if any token will do. A mask never changes once returned."""

    def accept(self, token: int) -> None:
        """Moves past a token that was drawn."""


class Sampler:
    """A sampler keeps one generation's settings and random numbers in the buffers that the backend draws from.

    It replaces its bias rather than changing it, so generations with no bias of their own share one tensor.
    """

    def __init__(
        self, settings: Sampling, bias: Tensor, prompt: Iterable[int], count: int, guide: Guide | None = None
    ) -> None:
        """Prepares `count` draws after the prompt. `bias` [vocabulary] is the model's, on its device."""
        self._settings = settings
        self._guide = guide
        self._drawn = set[int]()
        self._penalizes = bool(settings.presence_penalty or settings.frequency_penalty)
        self.reshapes = settings.repetition_penalty != 1 or settings.min_p > 0  # whether a bias is not enough
        self.steered = bool(guide or self._penalizes or self.reshapes)  # whether a token can change the next draw
        if self.reshapes:
            self._seen = torch.zeros_like(bias, dtype=torch.bool)
            self._seen[list(map(int, prompt))] = True
        self._unmasked = bias
        if settings.logit_bias:
            self._unmasked = bias.clone()
            biases = bias.new_tensor(list(map(float, settings.logit_bias.values())))
            self._unmasked[list(map(int, settings.logit_bias))] += biases
        vocabulary = len(bias)
        self.top_k = min(settings.top_k or vocabulary, vocabulary) if settings.temperature else 1
        temperature = _moderate(settings.temperature) if settings.temperature else 1.0
        values = bias.new_tensor([temperature, _moderate(settings.top_p), self.top_k], dtype=torch.float64)
        uniforms = torch.from_numpy(np.random.default_rng(settings.seed).random(count)).to(bias.device)
        self.buffers = SamplingBuffers(bias, values, uniforms, min(max(self.top_k, LEAST_DRAW_WIDTH), vocabulary))
        self._forbidden = guide.forbidden() if guide else None
        self._mask()

    def reshaped(self, logits: Tensor) -> Tensor:
        """Returns the logits after the repetition penalty and min-p."""
        if not self.reshapes:
            return logits
        settings = self._settings
        penalty = _moderate(settings.repetition_penalty)
        penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(self._seen, penalized, logits)
        if not settings.min_p:
            return logits
        scores = logits + self.buffers.bias
        least = scores.max() + _moderate(settings.temperature) * math.log(_moderate(settings.min_p))
        return logits.masked_fill(scores < least, -torch.inf)

    def accept(self, token: int) -> None:
        """Updates the penalties and the grammar's mask for a token that was drawn."""
        if self.reshapes:
            self._seen[token] = True
        if self._penalizes:
            penalty = self._settings.frequency_penalty
            if token not in self._drawn:
                penalty += self._settings.presence_penalty
            self._unmasked = self._unmasked.clone()
            self._unmasked[token] -= float(penalty)
            self._drawn.add(token)
        forbidden_before = self._forbidden
        if self._guide:
            self._guide.accept(token)
            self._forbidden = self._guide.forbidden()
        if self._penalizes or self._forbidden is not forbidden_before:
            self._mask()

    def check_mask(self) -> None:
        """Raises if a draw has failed only because the guide left it no token."""
        if self._forbidden is not None and self.buffers.bias.max() == -torch.inf:
            raise LingEdgeError("The schema allows no token at this point of the reply. Simplify it.")

    def _mask(self) -> None:
        bias = self._unmasked
        if self._forbidden is not None:
            bias = bias.masked_fill(self._forbidden.to(bias.device, non_blocking=True), -torch.inf)
        self.buffers = self.buffers._replace(bias=bias)
