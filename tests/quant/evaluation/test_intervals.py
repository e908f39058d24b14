"""Confidence intervals, against their textbook forms and their coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.quant.evaluation.intervals import Estimate, mean, quantile, ratio, student_t

SEQUENCES = st.lists(st.lists(st.floats(0.01, 10), min_size=1, max_size=9), min_size=2, max_size=8)


def flat(sequences):
    return np.concatenate(sequences), np.repeat(np.arange(len(sequences)), [len(values) for values in sequences])


def test_critical_values_match_the_tables():
    found = [student_t(freedom) for freedom in (1, 2, 3, 10, 30, 10**6)]
    assert found == pytest.approx([12.7062, 4.3027, 3.1824, 2.2281, 2.0423, 1.9600], abs=1e-4)


def test_equal_sequences_give_the_textbook_interval():
    estimate = mean(*flat([[0.0, 2], [2, 2], [1, 5], [6, 6]]))
    reach = 3.1824 * np.std([1, 2, 3, 6], ddof=1) / 2
    assert [estimate.value, *estimate.interval] == pytest.approx([3, 3 - reach, 3 + reach], abs=1e-3)


@given(SEQUENCES, st.booleans())
def test_the_interval_is_that_of_leaving_each_sequence_out(sequences, positive):
    values, labels = flat(sequences)
    count = len(sequences)
    scale = np.log if positive else np.asarray
    left_out = scale([values[labels != number].mean() for number in range(count)])
    reach = student_t(count - 1) * np.sqrt((count - 1) / count * ((left_out - left_out.mean()) ** 2).sum())
    centre = scale(values.mean())
    assert scale(mean(values, labels, positive).interval) == pytest.approx([centre - reach, centre + reach], abs=1e-6)


@given(SEQUENCES, st.sampled_from([0.5, 0.9, 0.99]))
def test_a_quantile_lies_in_its_interval(sequences, fraction):
    values, labels = flat(sequences)
    value, (low, high) = quantile(values, labels, fraction)
    assert value == pytest.approx(np.percentile(values, 100 * fraction))
    assert values.min() <= low <= value <= high <= values.max()


def test_one_sequence_claims_no_interval():
    values, labels = flat([[1.0, 2, 6]])
    assert (mean(values, labels), quantile(values, labels, 0.5)) == (Estimate(3), Estimate(2))


def test_no_error_at_all_has_an_interval_of_zero():
    assert mean(*flat([[0.0], [0.0]]), positive=True) == Estimate(0, (0, 0))


def test_pairing_cancels_what_sequences_share():
    values, labels = flat([[1.0], [10], [100]])
    assert ratio(0.9 * values, values, labels, positive=True).interval == pytest.approx((0.9, 0.9))


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_intervals_cover_the_truth_when_tokens_are_skewed_and_alike(count):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(count), 256)
    spread = np.hypot(0.4, 1.2)
    truths = [np.exp(spread**2 / 2), 1, np.exp(2.3263 * spread)]
    hits = []
    for _ in range(300):
        values = np.exp(random.normal(0, 0.4, count)[labels] + random.normal(0, 1.2, len(labels)))
        found = mean(values, labels, positive=True), quantile(values, labels, 0.5), quantile(values, labels, 0.99)
        hits.append([low <= truth <= high for (_, (low, high)), truth in zip(found, truths, strict=True)])
    assert np.mean(hits, axis=0) == pytest.approx(0.95, abs=0.07)
