"""Intervals and paired differences of metrics with partial credit, other ranges and other aggregations."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart import Estimate, InputError, Metric
from eyechart.scoring.metrics.base import align_units, compute_difference, compute_units, compute_value, estimate_metric


class RootMeanSquare(Metric):
    def aggregate_units(self, units):
        return Estimate(self.value_range[1] * float(np.sqrt(np.mean(units["value"].to_numpy() ** 2))))


def make_answers(scores, cluster_size=1, group_count=1):
    index = pl.int_range(len(scores))
    return pl.DataFrame({"score": scores}, {"score": pl.Float64}).with_columns(
        id=index, step=0, cluster=index // cluster_size, tags=pl.format('{{"task":"{}"}}', index % group_count)
    )


def simulate_scores(rng, cluster_count, cluster_size, shift=0.0):
    """Half of each score is shared by its cluster. Without a shift the mean is 0.5 and the mean square 0.275."""
    shared = np.repeat(rng.beta(2, 2, cluster_count), cluster_size)
    return np.clip((shared + rng.beta(2, 2, len(shared))) / 2 + shift, 0, 1)


@pytest.mark.parametrize(
    ("metric", "true_value", "trial_count"),
    [
        (Metric("mean", (0, 2000)), 1000, 300),
        (Metric("tasks", (-1, 1), group_tag="task"), 0, 300),
        (RootMeanSquare("rms", (0, 10)), 10 * 0.275**0.5, 60),
    ],
)
@pytest.mark.slow
def test_interval_covers_the_true_value_with_clustered_scores(metric, true_value, trial_count):
    rng = np.random.default_rng(0)
    intervals = []
    for _ in range(trial_count):
        units = compute_units(metric, make_answers(simulate_scores(rng, 80, 4), 4, group_count=2))
        intervals.append(estimate_metric(metric, units).interval)
    lows, highs = np.array(intervals).T
    assert np.mean((lows < true_value) & (true_value < highs)) >= 0.92
    standard_error = (0.0125 / 80 + 0.0125 / 320) ** 0.5
    assert np.mean(highs - lows) < 1.3 * 2 * 1.96 * standard_error * np.ptp(metric.value_range)


@pytest.mark.parametrize(
    ("metric", "trial_count"),
    [(Metric("mean"), 200), (Metric("tasks", group_tag="task"), 200), (RootMeanSquare("rms"), 100)],
)
@pytest.mark.slow
def test_paired_test_has_few_false_positives_and_detects_a_shift(metric, trial_count):
    rng = np.random.default_rng(1)

    def compute_p_value(shift):
        first, second = (make_answers(simulate_scores(rng, 60, 4, offset), 4, 2) for offset in (shift, 0))
        difference = compute_difference(metric, compute_units(metric, first), compute_units(metric, second))
        low, high = difference.estimate.interval
        assert (difference.p_value < 0.05) == (low > 0 or high < 0)
        return difference.p_value

    assert np.mean([compute_p_value(0) < 0.05 for _ in range(trial_count)]) <= 0.08
    assert compute_p_value(0.15) < 0.001


@pytest.mark.parametrize("metric", [Metric("mean"), Metric("tasks", group_tag="task")])
def test_interval_covers_the_true_value_with_rare_outliers(metric):
    rng = np.random.default_rng(2)
    samples = (np.where(rng.random(32) < 0.05, 0, 0.9) for _ in range(100))
    intervals = [
        estimate_metric(metric, compute_units(metric, make_answers(scores, 1, 2))).interval for scores in samples
    ]
    assert np.mean([low < 85.5 < high for low, high in intervals]) >= 0.93


def test_bootstrap_interval_of_constant_scores_is_as_wide_as_the_exact_one():
    metric = RootMeanSquare("rms")
    estimate = estimate_metric(metric, compute_units(metric, make_answers([0.0] * 60)))
    assert estimate.interval == pytest.approx((0, 100 * (1 - 0.05 ** (1 / 60))))


@settings(max_examples=60)
@given(
    st.lists(st.none() | st.sampled_from([0, 1]) | st.floats(0, 1), min_size=1, max_size=30),
    st.integers(1, 4),
    st.sampled_from([(0, 1), (-1, 1), (1, 5), (0, 2800)]),
)
def test_estimate_is_the_scaled_mean_and_stays_in_range(scores, cluster_size, value_range):
    metric = Metric("metric", value_range)
    units = compute_units(metric, make_answers(scores, cluster_size))
    estimate = estimate_metric(metric, units)
    values = [score for score in scores if score is not None]
    if not values:
        assert estimate == Estimate(None)
        return
    low, high = value_range
    assert estimate.value == pytest.approx(low + (high - low) * np.mean(values), abs=1e-9)
    assert estimate.value == pytest.approx(compute_value(metric, units.drop_nulls()), abs=1e-9)
    limits = [low, estimate.interval[0], estimate.value, estimate.interval[1], high]
    assert np.all(np.diff(limits) >= -1e-9)


def test_unit_of_several_answers_takes_the_lowest_score_or_none():
    answers = make_answers([1, 0.5, 1, 1, 0, None], cluster_size=2)
    assert compute_units(Metric("all", unit_column="cluster"), answers)["value"].to_list() == [0.5, 1, None]


def test_units_align_by_id_in_any_order():
    first = compute_units(Metric("mean"), make_answers([0.1, 0.2, None, 0.4]))
    aligned = align_units([first, first.reverse().head(3)])
    assert [frame["value"].to_list() for frame in aligned] == [[0.2, 0.4], [0.2, 0.4]]


@pytest.mark.parametrize(
    ("value", "message"), [(pl.col("score") * 100, "must be from 0 to 1"), (pl.col("absent"), "ColumnNotFoundError")]
)
def test_invalid_units_are_reported(value, message):
    with pytest.raises(InputError, match=f"the metric custom failed .*{message}"):
        compute_units(Metric("custom", value=value), make_answers([0.5]))
