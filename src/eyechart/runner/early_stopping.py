"""`--margin`: grow a random sample in rounds until the primary metric's interval is narrow enough."""

import math
from collections.abc import Iterator

import polars as pl

from eyechart.dataframes import IS_ORIGINAL, get_schema
from eyechart.errors import SettingError
from eyechart.estimates import Estimate
from eyechart.scoring.clusters import compute_content_clusters
from eyechart.scoring.metrics.base import Metric, compute_units, estimate_metric
from eyechart.stats.intervals import correct_for_population
from eyechart.types import Answer

FIRST_ROUND_SIZE = 32  # clusters; with fewer, their variance is too uncertain to stop on
_MIN_GROWTH_FACTOR, _MAX_GROWTH_FACTOR = 1.03, 2.0


class EarlyStoppingRule:
    """Stops once `metric`, over all of `questions`, is known within ±`margin`."""

    def __init__(self, margin: float, metric: Metric, questions: pl.DataFrame) -> None:
        if questions["gold"].null_count() == questions.height:
            raise SettingError("--margin needs a score to measure, and no question has a gold answer")
        max_margin = (metric.value_range[1] - metric.value_range[0]) / 2
        if margin > max_margin:
            raise SettingError(
                f"--margin must be at most {max_margin:g}, half the range of {metric.name}, not {margin:g}"
            )
        self._margin = margin
        self._metric = metric
        self._cluster_count = questions["cluster"].n_unique()
        null_columns = {
            name: pl.lit(None, dtype) for name, dtype in get_schema(Answer).items() if name not in questions
        }
        self._group_count = compute_units(metric, questions.with_columns(**null_columns))["group"].n_unique()
        self._estimate = Estimate(None)

    def iter_rounds(self, max_size: int) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each round in the order of the clusters. Call `update_estimate` after each."""
        start, end = 0, min(FIRST_ROUND_SIZE, max_size)
        while start < end:
            yield start, end
            start, end = end, min(self._compute_next_size(end), max_size)

    def update_estimate(self, answers: pl.DataFrame) -> Estimate:
        """Estimate the full run's metric from all answers so far."""
        originals = answers.filter(IS_ORIGINAL)
        units = compute_units(self._metric, originals.with_columns(compute_content_clusters(originals)))
        has_all_groups = units["group"].n_unique() >= self._group_count
        estimate = estimate_metric(self._metric, units) if has_all_groups else Estimate(None)
        self._estimate = correct_for_population(estimate, answers["cluster"].n_unique() / self._cluster_count)
        return self._estimate

    def _compute_next_size(self, size: int) -> int:
        excess_factor = self._estimate.half_width / self._margin
        if excess_factor <= 1 or size >= self._cluster_count:
            return size
        # An interval shrinks with the square root of the size, but near the ends of the range with the size itself.
        # Assuming the faster rate takes a few more rounds and does not overshoot.
        uncorrected_size = size / (1 - size / self._cluster_count) * min(excess_factor, _MAX_GROWTH_FACTOR)
        return math.ceil(
            max(uncorrected_size / (1 + uncorrected_size / self._cluster_count), size * _MIN_GROWTH_FACTOR)
        )
