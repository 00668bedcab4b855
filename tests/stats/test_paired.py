"""Intervals and p-values of paired differences over clustered rows."""

import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2
from simulated_answers import draw_correlated_uniforms

from eyechart.estimates import Estimate
from eyechart.stats.paired import compute_paired_difference


def make_pairs(gain_count, loss_count, tie_count, copy_count=1):
    """Return a cluster for each outcome, with `copy_count` identical rows. In a gain, only `first` is correct."""
    outcomes = [(True, False)] * gain_count + [(False, True)] * loss_count + [(True, True)] * tie_count
    rows = [(cluster, *pair) for cluster, pair in enumerate(outcomes) for _ in range(copy_count)]
    return pl.DataFrame(rows, {"cluster": pl.Int64, "first": pl.Boolean, "second": pl.Boolean}, orient="row")


def test_independent_pairs_match_mcnemar_test():
    difference = compute_paired_difference(make_pairs(30, 12, 158))
    assert difference.estimate.value == pytest.approx(9)
    assert difference.p_value == pytest.approx(chi2.sf((30 - 12 - 1) ** 2 / 42, 1))
    assert difference.pair_count == 200


def test_significance_of_few_discordant_pairs_matches_exact_test():
    assert compute_paired_difference(make_pairs(5, 0, 500)).p_value > 0.05
    assert compute_paired_difference(make_pairs(6, 0, 500)).p_value < 0.05


def test_interval_has_positive_width_without_discordant_pairs():
    estimate, p_value, _ = compute_paired_difference(make_pairs(0, 0, 100))
    assert (estimate.value, p_value) == (0, 1)
    low, high = estimate.interval
    assert low == -high
    assert 3 < high < 6


def test_duplicate_rows_in_cluster_do_not_narrow_interval():
    original = compute_paired_difference(make_pairs(9, 3, 40))
    duplicated = compute_paired_difference(make_pairs(9, 3, 40, copy_count=20))
    assert duplicated.estimate.interval == pytest.approx(original.estimate.interval)


def test_difference_is_undefined_without_pairs():
    assert compute_paired_difference(make_pairs(0, 0, 0)) == (Estimate(None), None, 0)


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans(), st.booleans()), min_size=1, max_size=80))
def test_interval_agrees_with_p_value_and_is_antisymmetric(rows):
    pairs = pl.DataFrame(rows, ["cluster", "first", "second"], orient="row")
    estimate, p_value, _ = compute_paired_difference(pairs)
    low, high = estimate.interval
    assert -100 <= low <= estimate.value <= high <= 100
    assert (p_value < 0.05) == (low > 0 or high < 0)
    swapped = compute_paired_difference(pairs.rename({"first": "second", "second": "first"}))
    assert swapped.estimate.interval == pytest.approx((-high, -low))


@pytest.mark.parametrize(
    ("cluster_count", "cluster_size", "gain_rate", "loss_rate", "shared_probability"),
    [(3, 20, 0.2, 0.2, 0.5), (20, 20, 0.1, 0.02, 0.8), (50, 5, 0.02, 0, 0.9), (300, 5, 0.15, 0.1, 0.6)],
)
@pytest.mark.slow
def test_interval_coverage_of_binary_values(cluster_count, cluster_size, gain_rate, loss_rate, shared_probability):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(cluster_count), cluster_size)
    is_covered = []
    for _ in range(1000):
        uniforms = draw_correlated_uniforms(rng, clusters, shared_probability)
        pairs = pl.DataFrame({"cluster": clusters, "first": uniforms < gain_rate, "second": uniforms > 1 - loss_rate})
        low, high = compute_paired_difference(pairs).estimate.interval
        is_covered.append(low <= 100 * (gain_rate - loss_rate) <= high)
    assert np.mean(is_covered) >= 0.93


def test_interval_coverage_and_width_of_continuous_values():
    rng = np.random.default_rng(0)
    is_covered, widths = [], []
    for _ in range(300):
        changes = 0.05 + rng.normal(0, 0.1, 60).repeat(5) + rng.normal(0, 0.05, 300)
        pairs = pl.DataFrame({"first": 0.5 + changes, "second": 0.5, "cluster": np.arange(300) // 5})
        low, high = compute_paired_difference(pairs).estimate.interval
        is_covered.append(low <= 5 <= high)
        widths.append(high - low)
    assert np.mean(is_covered) >= 0.94
    standard_error = 100 * math.sqrt(0.1**2 / 60 + 0.05**2 / 300)
    assert np.mean(widths) < 1.3 * 2 * 1.96 * standard_error
