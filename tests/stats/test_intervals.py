"""Confidence intervals of a mean, and of a mean of group means, over clustered rows."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from simulated_answers import draw_correlated_uniforms, simulate_correctness

from eyechart.estimates import Estimate
from eyechart.stats.intervals import compute_means, estimate_mean, estimate_mean_of_groups


def make_rows(groups, clusters, values):
    return pl.DataFrame({"group": groups, "cluster": clusters, "value": values})


@pytest.mark.parametrize(
    "cluster_sizes", [[1], [1] * 10, [1] * 120, [4] * 3, [10] * 5, [4] * 30, [1, 2, 12, 1, 4] * 20]
)
def test_interval_coverage_at_extreme_accuracies_and_with_few_clusters(cluster_sizes):
    rng = np.random.default_rng(0)
    all_cluster_sizes = cluster_sizes * 400  # one copy for each trial
    clusters = np.repeat(np.arange(len(all_cluster_sizes)), all_cluster_sizes)
    rows = pl.DataFrame({"cluster": clusters, "trial": clusters // len(cluster_sizes)})
    coverages = []
    for accuracy in (0, 0.02, 0.5, 0.85, 0.98, 0.9985, 1):
        for correlation in (0.3, 1):
            is_correct = simulate_correctness(rng, accuracy, correlation, all_cluster_sizes)
            means = compute_means(rows.with_columns(value=is_correct), ["trial"])
            coverages.append(((means["low"] <= 100 * accuracy) & (means["high"] >= 100 * accuracy)).mean())
    assert min(coverages) >= 0.9
    assert np.mean(coverages) >= 0.95


@pytest.mark.parametrize("correct_count", [0, 30, 100])
def test_independent_rows_have_wilson_interval(correct_count):
    rows = pl.DataFrame({"cluster": range(100), "value": np.arange(100) < correct_count})
    expected = 100 * np.array(binomtest(correct_count, 100).proportion_ci(method="wilson"))
    assert estimate_mean(rows).interval == pytest.approx(expected)


def test_groups_have_equal_weight_regardless_of_size():
    rows = make_rows(["a"] * 90 + ["b"] * 10, range(100), [True] * 90 + [False] * 10)
    assert estimate_mean_of_groups(rows, "group").value == 50


@pytest.mark.parametrize("correct_count", [0, 13, 40])
def test_single_group_has_interval_of_ungrouped_mean(correct_count):
    rows = make_rows(["a"] * 40, range(40), np.arange(40) < correct_count)
    assert estimate_mean_of_groups(rows, "group").interval == pytest.approx(estimate_mean(rows).interval)


def test_mean_of_groups_is_undefined_if_a_group_has_no_values():
    rows = make_rows(["a", "b", "b"], [1, 2, 3], [True, None, False])
    assert estimate_mean_of_groups(rows, "group").value == 50
    assert estimate_mean_of_groups(rows.head(2), "group") == Estimate(None)


@pytest.mark.parametrize(
    ("group_sizes", "accuracies", "has_shared_clusters"),
    [
        ((400, 350, 300), (0.5, 0.5, 0.4), False),
        ((2, 3, 200), (0.5, 0.9, 0.2), False),
        ((60,) * 4, (0.95, 0.9, 0.6, 0.8), True),
    ],
)
@pytest.mark.slow
def test_interval_coverage_of_mean_of_groups(group_sizes, accuracies, has_shared_clusters):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    if has_shared_clusters:
        clusters = np.concatenate([np.arange(size) for size in group_sizes])
    else:
        clusters = np.arange(len(groups))
    is_covered = []
    for _ in range(1000):
        is_correct = draw_correlated_uniforms(rng, clusters, 0.8) < np.array(accuracies)[groups]
        low, high = estimate_mean_of_groups(make_rows(groups, clusters, is_correct), "group").interval
        is_covered.append(low <= 100 * np.mean(accuracies) <= high)
    assert np.mean(is_covered) >= 0.93
