"""The metrics at the top of the page, the questions that each covers, and the comparison with chance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eyechart.benchmarks.base import ScoredRun
from eyechart.charts import parse_accuracy
from eyechart.estimates import PERCENT_RANGE, Estimate, Interval, Summary
from eyechart.reports.terminal import count_graded, format_metric_name, has_partial_credit
from eyechart.scoring.metrics.base import Metric

_VARIATION_TITLES = {"blind": "Without the images", "circular": "In every rotation", "hint": "With a false hint"}
_COUNT_COLUMNS = ("Questions", "Units")


@dataclass(frozen=True)
class Tile:
    name: str
    estimate: Estimate
    coverage: str  # the questions that the estimate is based on
    value_range: Interval = PERCENT_RANGE

    @property
    def title(self) -> str:
        return format_metric_name(self.name, self.value_range)

    @property
    def unit(self) -> str:
        return "%" if self.value_range == PERCENT_RANGE and self.estimate.value is not None else ""


def get_variation_metric(runs: Sequence[ScoredRun]) -> tuple[str, Interval]:
    """Return the name and range of the primary metric if all `runs` have it under every variation, else accuracy's."""
    name = runs[0].summary.headline
    results = [result for run in runs for result in run.summary.metrics.get("variations", {}).values()]
    if any(run.summary.headline != name for run in runs) or any(name not in result for result in results):
        return "accuracy", PERCENT_RANGE
    return name, runs[0].summary.value_range


def get_variation_estimates(summary: Summary, metric_name: str, value_range: Interval) -> dict[str, Estimate]:
    """Return the metric for `original` and under each variation."""
    estimates = {"original": summary.get_estimate(metric_name, value_range)}
    for name, result in summary.metrics.get("variations", {}).items():
        estimates[name] = parse_accuracy(result if metric_name == "accuracy" else result[metric_name], value_range)
    return estimates


def describe_variation_coverage(summary: Summary, name: str) -> str:
    """Return the questions that a variation's score covers. `name` may be `original`."""
    result = summary.metrics.get("variations", {}).get(name, {})
    coverage = format_coverage(result.get("questions", count_graded(summary)), summary.questions)
    return f"{coverage}, {result['rotated']['questions']:,} rotated" if "rotated" in result else coverage


def build_primary_tile(summary: Summary, metric: Metric) -> Tile:
    title = metric.title or summary.headline.replace("_", " ").capitalize()
    return Tile(title, summary.primary_estimate, _describe_coverage(summary, metric), summary.value_range)


def iter_tiles(run: ScoredRun, metrics: Sequence[Metric]) -> Iterator[Tile]:
    """Yield the secondary metrics of a run whose `metrics` start with the primary one."""
    summary = run.summary
    graded_coverage = format_coverage(count_graded(summary), summary.questions)
    if metrics[0].unit_column != "id":
        yield Tile("Accuracy per question", summary.estimate, graded_coverage)
    metric_name, value_range = get_variation_metric([run])
    estimates = get_variation_estimates(summary, metric_name, value_range)
    for name, title in _VARIATION_TITLES.items():
        result = summary.metrics.get("variations", {}).get(name, {})
        # The questions that were not rotated would dilute the figure.
        if metric_name == "accuracy" and (rotated := result.get("rotated")) and rotated["questions"]:
            coverage = format_coverage(rotated["questions"], summary.questions)
            coverage += f": the rotated ones, which score {rotated['plain']:.1f}% in their original order"
            yield Tile(title, parse_accuracy(rotated), coverage)
        elif result:
            yield Tile(title, estimates[name], describe_variation_coverage(summary, name), value_range)
    for metric in metrics[1:]:
        estimate = summary.get_estimate(metric.name, metric.value_range)
        yield Tile(metric.title or metric.name, estimate, _describe_coverage(summary, metric), metric.value_range)
    titles = {name: title for item in run.benchmarks.values() for name, title in item.report.highlights.items()}
    if metrics[0].is_accuracy and summary.headline == metrics[0].name:
        titles["balanced_accuracy"] = "Class-balanced"
    for name, title in titles.items():
        count = _find_count(summary, summary.get_estimate(name))
        yield Tile(title, summary.get_estimate(name), format_coverage(count, summary.questions) if count else "")


def compare_with_chance(summary: Summary) -> str:
    """Return a sentence on whether the accuracy differs significantly from guessing, or "" without an accuracy."""
    if summary.accuracy is None or summary.interval is None:
        return ""
    chance = summary.get_estimate("chance")
    baseline = "random guessing"
    classes = summary.groups.get("class")
    if classes and summary.groups.get("kind", {}).keys() == {"label"}:
        largest_count = max(map(count_graded, classes.values()))
        chance = Estimate(100 * largest_count / count_graded(summary))
        baseline = "always predicting the most frequent class"
    if chance.value is None or has_partial_credit(summary):
        return "No chance level is defined for these questions."
    chance_low, chance_high = chance.interval or (chance.value, chance.value)
    relation = "not significantly different from"
    if summary.interval[0] > chance.value and summary.accuracy > chance_high:
        relation = "significantly above"
    elif summary.interval[1] < chance.value and summary.accuracy < chance_low:
        relation = "significantly below"
    return (
        f"The accuracy of {summary.accuracy:.1f}% is {relation} chance: "
        f"{baseline} scores {chance.value:.1f}% on the same questions."
    )


def format_coverage(count: int, total: int) -> str:
    return f"all {total:,} questions" if count == total else f"{count:,} of {total:,} questions"


def _describe_coverage(summary: Summary, metric: Metric) -> str:
    coverage = format_coverage(count_graded(summary), summary.questions)
    if metric.unit_column != "id":
        return f"by {metric.unit_column}, from {coverage}"
    count = (
        None if metric.uses_only_scores else _find_count(summary, summary.get_estimate(metric.name, metric.value_range))
    )
    return format_coverage(count, summary.questions) if count else coverage


def _find_count(summary: Summary, estimate: Estimate) -> int | None:
    """Return the number of questions in the table row or the group that has `estimate`: only these record it."""
    for table in summary.tables:
        for column in set(_COUNT_COLUMNS).intersection(table.columns):
            for row in table.rows:
                if estimate in row and isinstance(count := row[table.columns.index(column)], int):
                    return count
    groups = (group for values in summary.groups.values() for group in values.values())
    return next((count_graded(group) for group in groups if group.estimate == estimate), None)
