"""The content of a chart, which the report's templates draw."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from eyechart.estimates import PERCENT_RANGE, Estimate, Interval

MAX_CHART_ROWS, MAX_CHART_SERIES = 48, 8
KIND_NAMES = {"choice": "multiple choice", "multiselect": "multi-select", "yesno": "yes or no", "short": "short answer"}

Facet = tuple[str, str]  # a name and a value that filter the gallery, such as ("tag:task", "counting")


@dataclass(frozen=True)
class Chart:
    kind: Literal["bars", "dots", "lines", "heat", "ranked", "top"]  # `ranked` shows both ends of a ranking, `top` one
    title: str
    series: Mapping[str, Mapping[str, Estimate]]  # by the name in the legend, then by label
    note: str = ""
    value_range: Interval = PERCENT_RANGE
    reference: tuple[float, str] | None = None  # the value and caption of a dashed line
    muted: Collection[str] = ()  # labels and series that are drawn in gray
    annotations: Mapping[str, str] = field(default_factory=dict)  # small text beside a label
    color_indices: Mapping[str, int] = field(default_factory=dict)  # for labels that are series in other charts
    digits: int | None = None  # decimal places; by default those of each estimate
    filters: Mapping[str, Sequence[Facet]] = field(default_factory=dict)  # by label: the questions that a click shows

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for estimates in self.series.values() for label in estimates))

    @property
    def is_empty(self) -> bool:
        return all(estimate.value is None for estimates in self.series.values() for estimate in estimates.values())

    @property
    def max_value_length(self) -> int:
        return max(len(self.format_value(item)) for estimates in self.series.values() for item in estimates.values())

    def format_value(self, estimate: Estimate) -> str:
        digits = (estimate.digits or 1) if self.digits is None else self.digits
        return "–" if estimate.value is None else f"{estimate.value:{'+' if self.kind == 'dots' else ''}.{digits}f}"

    def get_position(self, value: float) -> float:
        """Return the position of `value` on the axis, in percent."""
        low, high = self.value_range
        return round(min(max(100 * (value - low) / (high - low), 0), 100), 2)


def parse_accuracy(entry: Mapping[str, Any], value_range: Interval = PERCENT_RANGE) -> Estimate:
    """Return the `accuracy` and `interval` of a nested entry of a summary's `metrics`."""
    interval = entry.get("interval")
    return Estimate.from_range(entry.get("accuracy"), interval and (interval[0], interval[1]), value_range)
