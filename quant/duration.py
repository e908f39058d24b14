"""Estimates how long a conversion takes on a CPU, from a few rates that are fitted to docs/performance.md."""

import math
from typing import NamedTuple

import torch

from ling_edge.format.architecture import Architecture
from ling_edge.format.tensors import Kind, Stored, stored_tensors
from ling_edge.quant.calibration.text import token_budget
from ling_edge.quant.recipe import Recipe

# These are seconds on two Zen 3 cores, for each weight that is rounded.
_NEAREST = 3e-9  # also for codes that carry over. It is a guess, and matters only where all else is quick.
_SEARCH = 29e-9
_TRELLIS = 330e-9
_GPTQ = 70e-9  # which calibration adds to a search or a trellis
_FORWARD = 12e-12  # for each weight and each calibration token that it multiplies

_MEASURED_CORES = 2
_AVX512_SPEEDUP = 1.7  # of Zen 5 over Zen 3
_CORE_EXPONENT = 0.75  # four times the cores are taken to be 2.8 times as fast, which has not been measured


class Cpu(NamedTuple):
    """This is what the estimate knows of a processor."""

    cores: int
    has_avx512: bool

    @classmethod
    def installed(cls) -> "Cpu":
        from ling_edge.kernels.cpu.execution.scheduler import THREADS  # it imports Numba

        return cls(THREADS, torch.backends.cpu.get_cpu_capability() == "AVX512")

    @property
    def speedup(self) -> float:
        """Its speed over that of the two Zen 3 cores."""
        return math.pow(self.cores / _MEASURED_CORES, _CORE_EXPONENT) * (_AVX512_SPEEDUP if self.has_avx512 else 1)


def conversion_seconds(recipe: Recipe, architecture: Architecture, cpu: Cpu) -> float:
    """Returns the time for the whole model, without its download."""
    tokens = token_budget(architecture.experts) if recipe.calibrates else 0
    seconds = 0.0
    for stored in stored_tensors(architecture):
        weights = sum(map(math.prod, stored.parts.values()))
        seconds += weights * _rounding_seconds(stored, recipe)
        if stored.layer is not None and stored.layer < architecture.layers:
            share = architecture.experts_per_token / architecture.experts if stored.kind is Kind.EXPERTS else 1
            seconds += weights * share * tokens * _FORWARD
    return seconds / cpu.speedup


def describe_duration(seconds: float) -> str:
    """Rounds coarsely, so that an estimate does not look exact."""
    minutes = seconds / 60
    if minutes < 1.5:
        return "a minute or so"
    if minutes < 10:
        return f"about {minutes:.0f} minutes"
    if minutes < 100:
        return f"about {5 * round(minutes / 5)} minutes"
    return f"about {minutes / 60:.0f} hours"


def _rounding_seconds(stored: Stored, recipe: Recipe) -> float:
    scheme = recipe.scheme(stored)
    if scheme is None or scheme.bits >= 8 or recipe.keeps_codes(scheme):
        return _NEAREST
    search = _TRELLIS if scheme.trellis else _SEARCH
    return search + _GPTQ if recipe.method == "calibrated" else search
