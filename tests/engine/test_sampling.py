"""The sampling options, and the draws that follow from them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.reference import candidates, draw
from tests.support.backends import make_backend, moved


def sampler(settings, vocabulary, draws=1):
    return Sampler(settings, torch.zeros(vocabulary), (), draws)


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
    draws = [int(draw(logits, biased.buffers, index)) for index in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.025)
    assert 2 not in draws


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=20)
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
    made.buffers.bias[allowed:] = -torch.inf
    if fault is not None:
        logits[-200] = fault
    arguments = logits, made.buffers, 2
    assert backend.draw(*(moved(each, backend.device) for each in arguments)).tolist() == draw(*arguments).tolist()


def positive(most):
    """Draws the extremes often."""
    return st.sampled_from([5e-324, 1e-40, most]) | st.floats(0, most, exclude_min=True)


ACCEPTED = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 10**400]) | positive(1.7e308),
    top_p=positive(1),
    top_k=st.sampled_from([0, 1, 20, 33, 10**400]),
    seed=st.sampled_from([0, True, 10**400]),
    presence_penalty=st.floats(-2, 2),
    frequency_penalty=st.floats(-2, 2),
    logit_bias=st.dictionaries(st.integers(0, 99) | st.booleans(), st.sampled_from([-100, 100.0])),
    repetition_penalty=st.just(1) | positive(10),
    min_p=st.just(0) | positive(1),
)


@settings(max_examples=200)
@given(ACCEPTED)
def test_every_accepted_setting_draws_an_allowed_token(sampling):
    backend = make_backend("cpu")
    made = Sampler(sampling, torch.where(torch.arange(100) < 90, 0, -torch.inf), range(0, 100, 7), 3)
    logits = 30 * torch.randn(100, generator=torch.Generator().manual_seed(0))
    for position in range(3):
        reshaped = made.reshaped(logits)
        token = int(backend.draw(reshaped, made.buffers, position))
        assert 0 <= token < 90
        assert token == draw(reshaped, made.buffers, position)
        made.accept(token)


def test_a_grammar_that_allows_no_token_is_not_blamed_on_the_model(miniature):
    class OnlyPadding:
        def forbidden(self):
            return miniature.engine.bias.isfinite().cpu()

    miniature.engine.bias[9] = -torch.inf
    with pytest.raises(LingEdgeError, match="schema allows no token"):
        list(miniature.engine.generate([1], Sampling(), (), Usage(), extras=Extras(guide=OnlyPadding())))


@pytest.mark.parametrize(("score", "temperature"), [(torch.nan, 0), (torch.inf, 1)])
def test_scores_that_are_not_finite_are_an_error_rather_than_text(miniature, score, temperature):
    miniature.engine.bias[7] = score
    with pytest.raises(LingEdgeError, match="NaN"):
        miniature.chat("Hello", temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_k", -1),
        ("seed", -1),
        ("max_tokens", 0),
        ("temperature", float("inf")),
        ("temperature", None),
        ("min_p", float("nan")),
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("logit_bias", {1: float("-inf")}),
        ("logit_bias", {1: float("nan")}),
    ],
)
def test_settings_out_of_range_are_named(name, value):
    with pytest.raises(LingEdgeError, match=name):
        Sampling(**{name: value})
