"""The estimate of a conversion's time, against the measurements that it was fitted to."""

import pytest

from ling_edge.format.architecture import Architecture
from ling_edge.quant.duration import Cpu, conversion_seconds, describe_duration
from ling_edge.quant.recipe import Recipe, experts_of
from tools.configs import build_config

ZEN_3 = Cpu(cores=2, has_avx512=False)
ZEN_5 = Cpu(cores=2, has_avx512=True)


@pytest.mark.parametrize(
    ("recipe", "cpu", "measured"),
    [
        (Recipe(), ZEN_3, 25 * 60),
        (Recipe(), ZEN_5, 890),
        (Recipe(method="fast"), ZEN_3, 207),
        (Recipe(method="fast"), ZEN_5, 123),
        (Recipe(experts_of(3)), ZEN_3, 61 * 60),
    ],
)
def test_the_estimate_for_tiny_agrees_with_the_manual(recipe, cpu, measured):
    tiny = Architecture.from_config(build_config("tiny"))
    assert conversion_seconds(recipe, tiny, cpu) == pytest.approx(measured, rel=0.1)


def test_durations_are_rounded_coarsely():
    described = [describe_duration(seconds) for seconds in (2, 207, 1473, 27453)]
    assert described == ["a minute or so", "about 3 minutes", "about 25 minutes", "about 8 hours"]
