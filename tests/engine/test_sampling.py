import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.reference import candidates, draw
from tests.support.backends import make_backend, moved


def sampler(settings, vocabulary, draws=1):
    made = Sampler(vocabulary, draws, torch.device("cpu"))
    made.prepare(settings, (), draws)
    return made


@given(st.floats(0.2, 3), st.floats(0.05, 1), st.integers(0, 60), st.integers(0, 1000))
def test_the_distribution_is_that_of_transformers(temperature, top_p, top_k, seed):
    logits = 2 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    tokens, weights = candidates(logits, sampler(Sampling(temperature, top_p, top_k), 50).buffers)
    scores = logits[None].double()
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    ours = np.bincount(tokens, weights / weights.sum(), minlength=50)
    np.testing.assert_allclose(ours, scores[0].softmax(0), atol=1e-9)


def test_draws_follow_the_probabilities_and_the_bias():
    biased = sampler(Sampling(1.0, 1.0, 0, seed=1), 4, 4000)
    logits = torch.tensor([0.1, 0.6, 9.0, 0.3]).log()
    biased.buffers.bias[2] = -torch.inf
    draws = [int(draw(logits, biased.buffers, position)) for position in torch.arange(4000)[:, None]]
    assert np.bincount(draws) / 4000 == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.025)
    assert 2 not in draws


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=30)
@given(
    st.sampled_from([0, 0.3, 1, 4]),
    st.sampled_from([0.1, 0.95, 1]),
    st.sampled_from([1, 20, 32, 0]),
    st.sampled_from([None, None, None, torch.nan, -torch.nan, torch.inf]),
    st.sampled_from([3, 4500]),
    st.integers(0, 1000),
)
@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_the_kernel_draws_what_its_twin_does(name, temperature, top_p, top_k, fault, allowed, seed):
    torch.manual_seed(seed)
    backend = make_backend(name)
    made = sampler(Sampling(temperature, top_p, top_k, seed), 4600, 3)
    logits = torch.randn(4600) - seed % 7
    position = torch.tensor([2], dtype=torch.int32)
    made.buffers.bias[allowed:] = -torch.inf
    logits[-200] = logits[-200] if fault is None else fault
    arguments = logits, made.buffers, position
    assert backend.draw(*(moved(each, backend.device) for each in arguments)).tolist() == draw(*arguments).tolist()


@pytest.mark.parametrize("score", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_scores_that_are_not_finite_are_an_error_rather_than_text(miniature, score, temperature):
    miniature.engine.sampler.bias[7] = score
    with pytest.raises(LingEdgeError, match="NaN"):
        miniature.chat("Hello", temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", float("nan")), ("top_p", 0), ("top_k", -1), ("seed", -1), ("max_tokens", 0)],
)
def test_settings_out_of_range_are_named(name, value):
    with pytest.raises(LingEdgeError, match=name):
        Sampling(**{name: value})
