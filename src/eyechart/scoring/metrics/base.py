"""Metric: from scored answers to units, and from units to an Estimate.

Intervals, `--margin`, variations and `compare` use only the functions here, so they work for every metric.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from eyechart.dataframes import add_tag_columns
from eyechart.errors import InputError
from eyechart.estimates import PERCENT_RANGE, Estimate, Interval
from eyechart.scoring.metrics.accuracy import get_score_values
from eyechart.scoring.user_code import convert_struct, translate_errors
from eyechart.stats.bootstrap import bootstrap_clusters
from eyechart.stats.intervals import allow_for_unseen_outliers, estimate_mean, estimate_mean_of_groups
from eyechart.stats.paired import NO_DIFFERENCE, Difference, compute_paired_difference

_RANGE_TOLERANCE = 1e-6  # a fraction of the range, for rounding errors


@dataclass(frozen=True, eq=False)
class Metric:
    """A mean of the units' values, scaled to `value_range`; higher is better. Subclasses may override either method.

    Attributes:
        name: The key in the summary's `metrics`.
        value_range: The values that correspond to unit values of 0 and 1.
        title: The name in the report, if not `name`.
        value: An expression over the answers' columns that is Boolean or from 0 to 1. Default: the score.
        unit_column: The column of the answers that identifies a unit: `id`, `chain` or `cluster`. A unit of several
            answers takes their lowest value.
        group_tag: A tag whose groups have equal weight, such as `task`.
    """

    name: str
    value_range: Interval = PERCENT_RANGE
    title: str = ""
    value: pl.Expr | None = None
    unit_column: str = "id"
    group_tag: str | None = None

    def __post_init__(self) -> None:
        if not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise InputError(f"the value_range of {self.name} must be finite and increasing, not {self.value_range}")

    @property
    def uses_only_scores(self) -> bool:
        return type(self) is Metric and self.value is None

    @property
    def is_accuracy(self) -> bool:
        """Whether this is `accuracy`, possibly under another name."""
        is_per_question = self.unit_column == "id" and self.group_tag is None
        return self.uses_only_scores and is_per_question and self.value_range == PERCENT_RANGE

    @property
    def is_builtin_accuracy(self) -> bool:
        return self.name == "accuracy" and self.is_accuracy

    def compute_units(self, answers: pl.DataFrame) -> pl.DataFrame:
        """Return a row for each unit: `id` (its `unit_column`), `cluster`, `group` and `value`, null if unscored."""
        group = pl.lit("")
        if self.group_tag:
            answers = add_tag_columns(answers, self.group_tag)
            group = pl.col(f"tag:{self.group_tag}").fill_null("")
        value = (
            get_score_values(answers) if self.value is None else pl.when(pl.col("score").is_not_null()).then(self.value)
        )
        if self.unit_column == "id":
            return answers.select("id", "cluster", group=group, value=value)
        rows = answers.select("cluster", "step", id=self.unit_column, group=group, value=value).drop_nulls("id")
        lowest_value = pl.when(pl.col("value").null_count() == 0).then(pl.col("value").min())
        units = rows.sort("step", maintain_order=True).group_by("id", maintain_order=True)
        return units.agg(pl.col("cluster", "group").first(), value=lowest_value)

    def aggregate_units(self, units: pl.DataFrame) -> Estimate:
        """Return the metric of units that all have a value. An override may leave the interval to the bootstrap."""
        estimate = estimate_mean_of_groups(units, "group") if units["group"].n_unique() > 1 else estimate_mean(units)
        return _scale_percentage(estimate, self.value_range, offset=self.value_range[0])


ACCURACY = Metric("accuracy")
CHAIN_ACCURACY = Metric("chain_accuracy", unit_column="chain")


def compute_units(metric: Metric, answers: pl.DataFrame) -> pl.DataFrame:
    """Return the metric's units, after validating them. Raises InputError."""
    with translate_errors(f"the metric {metric.name}"):
        units = metric.compute_units(answers)
        values = units.select("id", "cluster", "group", "value")["value"]
        if _is_mean(metric) and values.dtype != pl.Boolean and not values.is_between(0, 1).all():
            raise ValueError("each unit's value must be from 0 to 1, which value_range then scales")
    return units


def estimate_metric(metric: Metric, units: pl.DataFrame) -> Estimate:
    """Return the metric with its interval. There is none if a group has no scored unit."""
    scored_units = units.drop_nulls("value")
    if scored_units.is_empty() or scored_units["group"].n_unique() < units["group"].n_unique():
        return Estimate(None)
    estimate = _aggregate_units(metric, scored_units)
    value, interval = estimate.value, estimate.interval
    if value is not None and interval is None:
        interval, _ = _bootstrap_metric(metric, value, scored_units)
    return Estimate.from_range(value, interval, metric.value_range)


def compute_value(metric: Metric, units: pl.DataFrame) -> float | None:
    """Return the metric of scored units, without its interval."""
    if _is_mean(metric):
        low, high = metric.value_range
        means = units.group_by("group").agg(pl.col("value").mean())["value"]
        return low + (high - low) * math.fsum(means) / len(means) if len(means) else None
    return _aggregate_units(metric, units).value if units.height else None


def align_units(frames: Sequence[pl.DataFrame], key: str = "id") -> list[pl.DataFrame]:
    """Return the units whose `key` has a value in every frame, in the order of the first frame."""
    if all(frame[key].equals(frames[0][key]) for frame in frames[1:]):
        is_scored = pl.select(pl.all_horizontal(frame["value"].is_not_null() for frame in frames)).to_series()
        return [frame.filter(is_scored) for frame in frames]
    indices, *others = (
        frame.select(key, "value").with_row_index(str(index)).drop_nulls("value").drop("value")
        for index, frame in enumerate(frames)
    )
    for other in others:
        indices = indices.join(other, on=key, maintain_order="left")
    return [frame[indices[str(index)]] for index, frame in enumerate(frames)]


def compute_difference(metric: Metric, first: pl.DataFrame, second: pl.DataFrame) -> Difference:
    """Return the metric of `first` minus that of `second`, for units from `align_units`."""
    if _is_mean(metric):
        pairs = first.select("cluster", "group", first="value", second=second["value"])
        difference = compute_paired_difference(pairs)
        return difference._replace(estimate=_scale_percentage(difference.estimate, metric.value_range))
    value = _subtract_values(metric, first, second)
    if value is None:
        return NO_DIFFERENCE
    interval, p_value = _bootstrap_metric(metric, value, first, second)
    return Difference(Estimate.from_range(value, interval, metric.value_range), p_value, first.height)


def _aggregate_units(metric: Metric, units: pl.DataFrame) -> Estimate:
    """Call `aggregate_units` and validate its result. NaN means that the metric is undefined for these units."""
    if _is_mean(metric):
        return metric.aggregate_units(units)
    with translate_errors(f"the metric {metric.name}"):
        estimate = convert_struct(metric.aggregate_units(units), Estimate)
        if estimate.value is None or math.isnan(estimate.value):
            return Estimate(None)
        low, high = metric.value_range
        tolerance = _RANGE_TOLERANCE * (high - low)
        if not low - tolerance <= estimate.value <= high + tolerance:
            raise ValueError(f"aggregate_units gave {estimate.value:g}, outside the value_range {low:g} to {high:g}")
    return estimate


def _is_mean(metric: Metric) -> bool:
    return type(metric).aggregate_units is Metric.aggregate_units


def _scale_percentage(estimate: Estimate, value_range: Interval, offset: float = 0) -> Estimate:
    if estimate.value is None or estimate.interval is None:
        return estimate
    factor = (value_range[1] - value_range[0]) / 100
    value, low, high = (offset + factor * percentage for percentage in (estimate.value, *estimate.interval))
    return Estimate.from_range(value, (low, high), value_range)


def _subtract_values(metric: Metric, first: pl.DataFrame, second: pl.DataFrame) -> float | None:
    first_value, second_value = compute_value(metric, first), compute_value(metric, second)
    return None if first_value is None or second_value is None else first_value - second_value


def _bootstrap_metric(
    metric: Metric, value: float, units: pl.DataFrame, baseline: pl.DataFrame | None = None
) -> tuple[Interval, float]:
    """Return the interval and p-value of `value`: the metric of `units`, minus that of `baseline` if there is one."""
    width = metric.value_range[1] - metric.value_range[0]

    def compute_statistic(indices: pl.Series) -> float | None:
        if baseline is None:
            result = compute_value(metric, units[indices])
        else:
            result = _subtract_values(metric, units[indices], baseline[indices])
        return None if result is None else result / width

    (low, high), p_value = bootstrap_clusters(units["cluster"], value / width, compute_statistic)
    min_value, max_value = metric.value_range if baseline is None else (-width, width)
    if baseline is None:
        offset = min_value / width
        limits = allow_for_unseen_outliers(
            value / width - offset, low - offset, high - offset, units["cluster"].n_unique()
        )
        low, high = (float(limit) + offset for limit in limits)
    return (max(low * width, min_value), min(high * width, max_value)), p_value
