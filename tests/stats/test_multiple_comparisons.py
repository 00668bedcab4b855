"""Holm's correction, and Friedman's and Nemenyi's tests of ranks."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eyechart.stats.multiple_comparisons import adjust_p_values, rank_models


def test_holm_matches_worked_example():
    assert adjust_p_values([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.lists(st.floats(0, 1), max_size=12))
def test_holm_is_monotonic_and_between_unadjusted_and_bonferroni(p_values):
    pairs = sorted(zip(p_values, adjust_p_values(p_values), strict=True))
    assert all(p_value <= adjusted <= min(1, p_value * len(pairs)) for p_value, adjusted in pairs)
    assert [adjusted for _, adjusted in pairs] == sorted(adjusted for _, adjusted in pairs)


def make_scores(rows):
    """Return scores by dataset and model, from a row for each dataset. The models are named a, b, c, ..."""
    return {f"set {index}": dict(zip("abcdefgh", row, strict=False)) for index, row in enumerate(rows)}


@pytest.mark.parametrize("seed", range(4))
def test_friedman_matches_scipy_with_ties(seed):
    scores = np.random.default_rng(seed).integers(0, 4, (9, 3 + seed))
    ranking = rank_models(make_scores(scores.tolist()))
    expected = stats.friedmanchisquare(*scores.T)
    assert (ranking.statistic, ranking.p_value) == pytest.approx((expected.statistic, expected.pvalue))


def test_nemenyi_critical_difference_for_four_models_and_fourteen_datasets():
    ranking = rank_models(make_scores([[4, 3, 2, 1]] * 14))
    assert ranking.mean_ranks == {"a": 1, "b": 2, "c": 3, "d": 4}
    assert ranking.critical_difference == pytest.approx(2.569 * math.sqrt(4 * 5 / (6 * 14)), abs=1e-3)
    assert {pair.better + pair.worse for pair in ranking.pairs if pair.significant} == {"ac", "ad", "bd"}


def test_two_models_use_sign_test():
    assert rank_models(make_scores([[2, 1]] * 4)).p_value == pytest.approx(0.125)
    assert rank_models(make_scores([[2, 1]] * 7)).pairs[0].significant


def test_equal_models_have_p_value_one():
    assert rank_models(make_scores([[1, 1, 1]] * 5)).p_value == 1


def test_single_dataset_has_no_ranking():
    assert rank_models(make_scores([[2, 1]])) is None
