"""The results of an evaluation: Estimate, ResultTable and Summary. Field names are the keys of summary.json."""

import math
from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType

Interval = tuple[float, float]
PERCENT_RANGE: Interval = (0.0, 100.0)


class Estimate(Struct, frozen=True):
    """A value with its 95% interval. Unless a metric states another range, it is a percentage."""

    value: float | None
    interval: Interval | None = None
    digits: int | UnsetType = UNSET  # decimal places to display, if more than one

    @classmethod
    def from_range(cls, value: float | None, interval: Interval | None, value_range: Interval) -> Self:
        """Return an estimate that is displayed to at least a thousandth of `value_range`."""
        digits = math.ceil(math.log10(1000 / (value_range[1] - value_range[0])))
        return cls(value, interval, digits if digits > 1 else UNSET)

    @property
    def half_width(self) -> float:
        """The distance from the value to the farther end of the interval."""
        if self.value is None or self.interval is None:
            return math.inf
        return max(self.value - self.interval[0], self.interval[1] - self.value)


Cell = str | int | float | Estimate | None


def format_p_value(p_value: float | None) -> str | None:
    """Return a text cell, because numeric cells are displayed with too few decimal places."""
    if p_value is None:
        return None
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


class ResultTable(Struct):
    """The content of a table, which the terminal and the report both render."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str = ""


class AccuracyStatistics(Struct, kw_only=True):
    """Counts by status. `accuracy` is the mean score of the correct, wrong and unreadable answers, in percent."""

    questions: int
    correct: int
    wrong: int
    unreadable: int
    errors: int
    accuracy: float | None
    interval: Interval | None

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.accuracy, self.interval)


class MetricReport(Struct):
    """What one analysis adds to a summary."""

    metrics: dict[str, Any] = {}
    intervals: dict[str, Interval] = {}  # of the metrics with the same names
    tables: list[ResultTable] = []
    notes: list[str] = []

    def add_estimate(self, name: str, estimate: Estimate) -> None:
        self.metrics[name] = estimate.value
        if estimate.interval is not None:
            self.intervals[name] = estimate.interval


class SamplingInfo(Struct, kw_only=True):
    """Describes a run that evaluated a random sample of its benchmark."""

    clusters: int  # the sample size; a cluster is usually an image
    of: int  # the population size
    seed: int
    margin: float | None = None  # as requested, in points of the primary metric
    interval: Interval | None = None  # the 95% interval of the full run's primary metric


class Summary(AccuracyStatistics, kw_only=True):
    """summary.json. The counts are of the original questions; variations are among the metrics."""

    model: str
    complete: bool
    sample: SamplingInfo | None = None
    ungraded: int  # answered, but without a gold answer
    cut: int  # truncated by the token limit
    input_tokens: int
    output_tokens: int
    cost: float | None = None
    currency: str | None = None
    # Of the last command that called the model: distinct replies received, and read from the reply store.
    new_replies: int | None = None
    reused_replies: int | None = None
    headline: str = "accuracy"  # the name of the primary metric
    value_range: Interval = PERCENT_RANGE  # of the primary metric
    groups: dict[str, dict[str, AccuracyStatistics]] = {}
    metrics: dict[str, Any] = {}
    intervals: dict[str, Interval] = {}
    tables: list[ResultTable] = []
    notes: list[str] = []

    @property
    def primary_estimate(self) -> Estimate:
        return self.get_estimate(self.headline, self.value_range)

    def get_estimate(self, metric_name: str, value_range: Interval = PERCENT_RANGE) -> Estimate:
        if metric_name == "accuracy":
            return self.estimate
        return Estimate.from_range(self.metrics.get(metric_name), self.intervals.get(metric_name), value_range)
