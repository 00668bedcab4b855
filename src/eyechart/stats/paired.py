"""Paired differences in points, with 95% intervals that treat the pairs of one cluster as correlated.

Each frame has the columns `cluster`, `first` and `second`. The values are Boolean or from 0 to 1, and never null.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import bisect
from scipy.special import ndtr, stdtr, stdtrit

from eyechart.estimates import Estimate
from eyechart.stats.intervals import (
    MIN_CLUSTER_COUNT,
    Z,
    aggregate_clusters,
    compute_cluster_variance,
    compute_effective_size,
)

_CHANGE = pl.col("first").cast(pl.Float64) - pl.col("second").cast(pl.Float64)


class Difference(NamedTuple):
    estimate: Estimate
    p_value: float | None  # two-sided; below 0.05 exactly when the interval excludes 0
    pair_count: int


NO_DIFFERENCE = Difference(Estimate(None), None, 0)


def compute_paired_difference(pairs: pl.DataFrame) -> Difference:
    """Return the mean of `first` minus that of `second`. With a `group` column, each group has equal weight."""
    if pairs.is_empty():
        return NO_DIFFERENCE
    is_binary = pairs["first"].dtype == pairs["second"].dtype == pl.Boolean
    if "group" not in pairs.columns or pairs["group"].n_unique() == 1:
        return _compute_tango_interval(pairs) if is_binary else _compute_t_interval(pairs.with_columns(group=0))
    if is_binary and pairs.select("cluster", "group").n_unique() == pairs["cluster"].n_unique():
        return _combine_independent_groups(list(map(_compute_tango_interval, pairs.partition_by("group"))))
    return _compute_t_interval(pairs)


def _compute_tango_interval(pairs: pl.DataFrame) -> Difference:
    """Tango's (1998) score interval with a continuity correction, on the effective number of pairs.

    Where each pair is its own cluster, the p-value is that of McNemar's corrected test.
    """
    # Sums in another order would differ in their last digits.
    clusters = pairs.group_by("cluster", maintain_order=True).agg(
        sizes=pl.len().cast(pl.Float64), gains=_CHANGE.clip(0).sum(), losses=(-_CHANGE).clip(0).sum()
    )
    sizes, gains, losses = (clusters[name].to_numpy() for name in ("sizes", "gains", "losses"))
    gain = float(gains.sum()) / pairs.height
    loss = float(losses.sum()) / pairs.height
    residuals = (gains - losses - (gain - loss) * sizes) / pairs.height
    variance = gain + loss - (gain - loss) ** 2
    cluster_count = 1 / np.sum((sizes / pairs.height) ** 2)
    size = float(
        compute_effective_size(variance, np.sum(residuals**2), cluster_count, min_variance=variance / pairs.height)
    )
    interval = (0 - 100 * _find_upper_limit(loss, gain, size), 100 * _find_upper_limit(gain, loss, size))
    p_value = 2 * float(ndtr(-_compute_score_statistic(0, gain, loss, size)))
    return Difference(Estimate(100 * (gain - loss), interval), p_value, pairs.height)


def _compute_score_statistic(hypothesis: float, gain: float, loss: float, size: float) -> float:
    """Return the distance between the hypothesized difference and the observed one, in standard errors."""
    excess = abs(gain - loss - hypothesis) - 1 / size
    if excess <= 0:
        return 0.0
    # The maximum-likelihood proportion of losses under the hypothesis is the root of a quadratic.
    linear_term = (2 - gain + loss) * hypothesis - gain - loss
    discriminant = linear_term**2 + 8 * loss * hypothesis * (1 - hypothesis)
    fitted_loss = (math.sqrt(max(discriminant, 0)) - linear_term) / 4
    variance = (2 * fitted_loss + hypothesis * (1 - hypothesis)) / size
    return excess / math.sqrt(variance) if variance > 0 else math.inf


def _find_upper_limit(gain: float, loss: float, size: float) -> float:
    def compute_excess(hypothesis: float) -> float:
        return min(_compute_score_statistic(hypothesis, gain, loss, size) - Z, 1)

    return 1.0 if compute_excess(1) <= 0 else float(bisect(compute_excess, gain - loss, 1))


def _combine_independent_groups(differences: list[Difference]) -> Difference:
    """Average by recovering variances from each side of the intervals (Zou and Donner, 2008)."""
    estimates = [difference.estimate for difference in differences]
    limits = [(item.value, *item.interval) for item in estimates if item.value is not None and item.interval]
    mean = math.fsum(value for value, _, _ in limits) / len(limits)
    lower_width = math.hypot(*(value - low for value, low, _ in limits)) / len(limits)
    upper_width = math.hypot(*(high - value for value, _, high in limits)) / len(limits)
    p_value = 2 * float(ndtr(-Z * abs(mean) / (lower_width if mean > 0 else upper_width)))
    pair_count = sum(difference.pair_count for difference in differences)
    return Difference(Estimate(mean, (mean - lower_width, mean + upper_width)), p_value, pair_count)


def _compute_t_interval(pairs: pl.DataFrame) -> Difference:
    mean, clusters = aggregate_clusters(pairs.select("cluster", "group", value=_CHANGE), "group")
    cluster_count = 1 / float(np.sum(clusters["weight"].to_numpy() ** 2))
    squared_residuals = float(np.sum(clusters["residual"].to_numpy() ** 2))
    (low, high), p_value = compute_t_test(mean, squared_residuals, cluster_count)
    return Difference(Estimate(100 * mean, (100 * max(low, -1), 100 * min(high, 1))), p_value, pairs.height)


def compute_t_test(value: float, squared_residuals: float, cluster_count: float) -> tuple[tuple[float, float], float]:
    """Return the interval of `value` and the p-value of its being 0. The arguments are `compute_cluster_variance`'s."""
    if cluster_count < MIN_CLUSTER_COUNT:
        return (-math.inf, math.inf), 1.0
    standard_error = math.sqrt(compute_cluster_variance(squared_residuals, cluster_count))
    half_width = float(stdtrit(cluster_count - 1, 0.975)) * standard_error
    p_value = 2 * float(stdtr(cluster_count - 1, -abs(value) / standard_error))
    return (value - half_width, value + half_width), p_value
