"""The cluster bootstrap, for statistics that are not means."""

from collections.abc import Callable

import numpy as np
import polars as pl

from eyechart.stats.paired import compute_t_test

RESAMPLE_COUNT = 200  # enough for a standard error


def bootstrap_clusters(
    clusters: pl.Series, value: float, compute_statistic: Callable[[pl.Series], float | None]
) -> tuple[tuple[float, float], float]:
    """Return the 95% interval of a statistic and the p-value of its being 0, from its variance over resamples.

    Args:
        clusters: The cluster of each row.
        value: The statistic of all rows, scaled to a range of width 1.
        compute_statistic: The statistic of the rows with the given indices, or None if it is undefined for them.
    """
    rows = pl.DataFrame({"cluster": clusters}).with_row_index()
    indices_by_cluster = rows.group_by("cluster", maintain_order=True).agg("index")["index"]
    count = len(indices_by_cluster)
    rng = np.random.default_rng(0)
    resamples = (indices_by_cluster.gather(rng.integers(count, size=count)).explode() for _ in range(RESAMPLE_COUNT))
    values = [result for result in map(compute_statistic, resamples) if result is not None]
    weights = indices_by_cluster.list.len().to_numpy() / rows.height
    cluster_count = 1 / float(np.sum(weights**2)) if len(values) >= RESAMPLE_COUNT / 2 else 1
    return compute_t_test(value, float(np.var(values or [0])), cluster_count)
