import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.errors import LingEdgeError


@given(st.floats(0.2, 3), st.floats(0.05, 1), st.integers(0, 60), st.integers(0, 1000))
def test_the_distribution_is_that_of_transformers(temperature, top_p, top_k, seed):
    logits = 2 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    tokens, probabilities = Sampler(Sampling(temperature, top_p, top_k), torch.zeros(50)).candidates(logits)
    scores = logits[None].double()
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    ours = np.bincount(tokens, probabilities, minlength=50)
    np.testing.assert_allclose(ours, scores[0].softmax(0), atol=1e-9)


def test_draws_follow_the_probabilities_and_the_bias():
    sampler = Sampler(Sampling(1.0, 1.0, 0, seed=1), torch.tensor([0, 0, -torch.inf, 0]))
    draws = [sampler.draw(torch.tensor([0.1, 0.6, 9.0, 0.3]).log()) for _ in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.025)
    assert 2 not in draws


def test_nan_scores_are_an_error_rather_than_text():
    with pytest.raises(LingEdgeError, match="NaN"):
        Sampler(Sampling(), torch.zeros(3)).draw(torch.tensor([1, torch.nan, 2]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", float("nan")), ("top_p", 0), ("top_k", -1), ("seed", -1), ("max_tokens", 0)],
)
def test_settings_out_of_range_are_named(name, value):
    with pytest.raises(LingEdgeError, match=name):
        Sampling(**{name: value})
