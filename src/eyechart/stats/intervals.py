"""Means in percent, with 95% intervals that treat the rows of one cluster as correlated.

Each frame has the columns `cluster` and `value`. A value is Boolean or from 0 to 1, and a null one is ignored.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from scipy.special import betaincinv, ndtri, stdtrit

from eyechart.estimates import Estimate

Z = float(ndtri(0.975))
MIN_CLUSTER_COUNT = 1.5  # below this effective count, the variance between clusters cannot be estimated


def compute_means(rows: pl.DataFrame, keys: Sequence[str] = (), **conditions: pl.Expr) -> pl.DataFrame:
    """Return `keys`, `count`, `mean`, `low` and `high` for each value of `keys`, and a count for each condition."""
    is_binary = rows["value"].dtype == pl.Boolean
    size, total = pl.col("size"), pl.col("total")
    mean = total.sum() / size.sum()
    # Sums of integers are exact in any order. Other values are summed in row order, for reproducible digits.
    totals = (
        rows.lazy()
        .group_by(*keys, "cluster", maintain_order=not is_binary)
        .agg(
            count=pl.len(),
            size=pl.col("value").count().cast(pl.Float64),
            total=pl.col("value").sum().cast(pl.Float64),
            **{name: condition.sum() for name, condition in conditions.items()},
        )
        .group_by(keys or pl.lit(0).alias("all"))
        .agg(
            pl.col("count", "size", "total", *conditions).sum(),
            squared_sizes=(size**2).sum(),
            squared_residuals=(total**2).sum() - 2 * mean * (total * size).sum() + mean**2 * (size**2).sum(),
        )
        .sort(keys or "all")
        .collect(engine="auto" if is_binary else "in-memory")
    )
    sizes = totals["size"].to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        means = totals["total"].to_numpy() / sizes
        cluster_counts = sizes**2 / totals["squared_sizes"].to_numpy()
        effective_sizes = compute_effective_size(
            means * (1 - means),
            totals["squared_residuals"].to_numpy() / sizes**2,
            cluster_counts,
            max_size=sizes if is_binary else math.inf,
        )
        lows, highs = compute_wilson_interval(means, effective_sizes)
        if not is_binary:
            lows, highs = allow_for_unseen_outliers(means, lows, highs, cluster_counts)
    return totals.select(*keys, "count", *conditions).with_columns(
        pl.Series(name, 100 * values).fill_nan(None)
        for name, values in {"mean": means, "low": lows, "high": highs}.items()
    )


def estimate_mean(rows: pl.DataFrame, value: pl.Expr | str = "value") -> Estimate:
    """Return the mean of the expression `value`. For a condition, that is the percentage of rows that meet it."""
    rows = rows.select("cluster", value=value)
    if not rows["value"].count():
        return Estimate(None)
    mean, low, high = compute_means(rows).select("mean", "low", "high").row(0)
    return Estimate(mean, (low, high))


def estimate_mean_of_groups(rows: pl.DataFrame, key: str) -> Estimate:
    """Return the unweighted mean of the means for each value of `key`. A cluster may span groups.

    If a group has no value there is no estimate, since the mean of the other groups is a different metric.
    """
    group_count = rows[key].n_unique()
    rows = rows.drop_nulls("value")
    if rows.is_empty() or rows[key].n_unique() < group_count:
        return Estimate(None)
    mean, clusters = aggregate_clusters(rows, key)
    cluster_count = 1 / np.sum(clusters["weight"].to_numpy() ** 2)
    variance = mean * (1 - mean)
    size = compute_effective_size(
        variance,
        np.sum(clusters["residual"].to_numpy() ** 2),
        cluster_count,
        min_variance=variance * clusters["squared_weights"].to_numpy().sum()
        if rows["value"].dtype == pl.Boolean
        else 0,
    )
    low, high = compute_wilson_interval(mean, size)
    if rows["value"].dtype != pl.Boolean:
        low, high = allow_for_unseen_outliers(mean, low, high, cluster_count)
    return Estimate(100 * mean, (100 * float(low), 100 * float(high)))


def aggregate_clusters(rows: pl.DataFrame, key: str) -> tuple[float, pl.DataFrame]:
    """Return the mean of the groups' means, and each cluster's `weight`, `squared_weights` and `residual`."""
    value, weight = pl.col("value").cast(pl.Float64), pl.col("weight")
    group_means = rows.lazy().group_by(key).agg(value.mean()).collect(engine="in-memory")["value"]
    mean = math.fsum(group_means) / len(group_means)
    # Residuals are taken from the overall mean, since a tiny group's own mean would hide its variance.
    clusters = (
        rows.select("cluster", value, weight=1 / (len(group_means) * pl.len().over(key).cast(pl.Float64)))
        .group_by("cluster", maintain_order=True)
        .agg(weight.sum(), squared_weights=(weight**2).sum(), residual=(weight * (value - mean)).sum())
    )
    return mean, clusters


def compute_cluster_variance(squared_residuals: Any, cluster_count: Any) -> Any:
    """Return the variance of a mean of values from 0 to 1, from the sum of its clusters' squared weighted residuals.

    The second term allows for one more outlying cluster, which a small sample may not contain.
    """
    return squared_residuals * cluster_count / (cluster_count - 1) + (0.5 / cluster_count) ** 2


def compute_effective_size(
    unit_variance: Any, squared_residuals: Any, cluster_count: Any, *, min_variance: Any = 0, max_size: Any = math.inf
) -> Any:
    """Return how many independent rows would be as precise as the clusters (Korn and Graubard, 1998).

    Each argument is a NumPy number or array. The result is at least `cluster_count`, as if each cluster's rows
    were identical. That is also assumed where the data cannot tell: at 0%, at 100% and with one cluster.

    Args:
        unit_variance: The variance of one independent row.
        squared_residuals: As for `compute_cluster_variance`.
        cluster_count: The effective number of clusters: the reciprocal of the sum of their squared weights.
        min_variance: A lower bound of the variance of the mean.
        max_size: An upper bound of the result.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        variance = np.maximum(compute_cluster_variance(squared_residuals, cluster_count), min_variance)
        size = unit_variance / variance * (Z / stdtrit(cluster_count - 1, 0.975)) ** 2
    is_unknown = np.isnan(size) | (cluster_count < MIN_CLUSTER_COUNT)
    return np.clip(np.where(is_unknown, cluster_count, size), cluster_count, max_size)


def compute_wilson_interval(proportion: Any, size: Any) -> tuple[Any, Any]:
    """Return Wilson's interval, widened on either side to the exact one-sided 95% limit.

    Within a few questions of 0% or 100%, the coverage of Wilson's interval alone is as low as 84%.
    """

    def compute_lower_limit(proportion: Any) -> Any:
        half_width = Z * np.sqrt(proportion * (1 - proportion) / size + Z**2 / (4 * size**2))
        wilson_limit = (proportion + Z**2 / (2 * size) - half_width) / (1 + Z**2 / size)
        exact_limit = betaincinv(proportion * size, (1 - proportion) * size + 1, 0.05)
        return np.where(proportion == 0, 0, np.minimum(wilson_limit, exact_limit))

    return compute_lower_limit(proportion), 1 - compute_lower_limit(1 - proportion)


def allow_for_unseen_outliers(value: Any, low: Any, high: Any, cluster_count: Any) -> tuple[Any, Any]:
    """Widen the interval of a value from 0 to 1, whose observed variance is too small if outliers are rare.

    A sample of `cluster_count` misses, with probability 0.05, a proportion of clusters that may be at 0 or at 1.
    """
    proportion = 1 - 0.05 ** (1 / cluster_count)
    return np.minimum(low, value * (1 - proportion)), np.maximum(high, value + (1 - value) * proportion)


def correct_for_population(estimate: Estimate, sampled_proportion: float) -> Estimate:
    """Apply the finite-population correction, for a sample of this proportion of all clusters."""
    if estimate.value is None or estimate.interval is None:
        return estimate
    factor = (1 - sampled_proportion) ** 0.5
    low, high = (estimate.value + (limit - estimate.value) * factor for limit in estimate.interval)
    return msgspec.structs.replace(estimate, interval=(low, high))
