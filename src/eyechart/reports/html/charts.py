"""The charts for the runs of one benchmark. A builder yields no chart, or an empty one, where it does not apply."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import polars as pl

from eyechart.benchmarks.base import Benchmarks, ScoredRun
from eyechart.benchmarks.reporting import get_series_name
from eyechart.charts import KIND_NAMES, MAX_CHART_ROWS, MAX_CHART_SERIES, Chart, Facet, parse_accuracy
from eyechart.comparison.results import Comparison
from eyechart.dataframes import IS_ORIGINAL
from eyechart.estimates import PERCENT_RANGE, Estimate, Summary, format_p_value
from eyechart.reports.comparison import get_display_names
from eyechart.reports.html.facets import NO_FAILURE, get_facet_name, select_confusions
from eyechart.reports.html.highlights import (
    describe_variation_coverage,
    format_coverage,
    get_variation_estimates,
    get_variation_metric,
)
from eyechart.reports.terminal import MAX_GROUP_VALUES, count_graded, format_metric_name, has_partial_credit
from eyechart.scoring.metrics.accuracy import compute_accuracy_by
from eyechart.scoring.metrics.chains import BREAKDOWN_TAGS
from eyechart.types import TAXONOMIC_RANKS

Runs = Sequence[ScoredRun]
Estimates = Mapping[str, Estimate]  # by label

_MAX_CHARTS = 16
_MAX_CONFUSIONS = 20_000
_SEVERITY_PATTERN = re.compile(r"(\w+)=(\d+(?:\.\d+)?)")


def build_charts(runs: Runs, is_comparison: bool) -> list[Chart]:
    """Return the charts. `is_comparison` says that the page has several runs, if not necessarily of this benchmark."""
    runs = runs[:MAX_CHART_SERIES]
    charts = list(_chart_chains(runs, is_comparison))
    for name, benchmark in collect_benchmarks(runs).items():
        charts += benchmark.report.build_charts([run for run in runs if name in run.benchmarks])
    charts += [*_chart_variations(runs), *_chart_bias(runs, is_comparison), *_chart_robustness(runs)]
    charts += [*_chart_groups(runs), *_chart_classes(runs), *_chart_confusions(runs, is_comparison)]
    return [chart for chart in charts if not chart.is_empty][:_MAX_CHARTS]


def collect_benchmarks(runs: Runs) -> Benchmarks:
    return {name: benchmark for run in runs for name, benchmark in run.benchmarks.items()}


def build_comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    names = get_display_names(comparison)
    for number, group in enumerate(comparison.benchmarks, start=1):
        rows = {names[row.run]: row for row in comparison.leaderboard if row.benchmark == number}
        top_row = next(iter(rows.values()))
        title = "Leaderboard" if len(comparison.benchmarks) == 1 else f"Benchmark {number}"
        yield Chart(
            "bars",
            f"{title}: {format_metric_name(top_row.headline, top_row.value_range)}",
            {"": {name: Estimate.from_range(row.score, row.interval, row.value_range) for name, row in rows.items()}},
            "Each run on all its questions.",
            top_row.value_range,
            annotations={name: f"{row.questions:,} questions" for name, row in rows.items()},
            color_indices={names[keyed.run.name]: index for index, keyed in enumerate(group)},
            filters={name: [(f"run:{row.run}", "correct")] for name, row in rows.items()},
        )
    has_two_runs = len(names) == 2
    headlines = {row.run: row.headline for row in comparison.leaderboard}
    differences = [pair for pair in comparison.differences if has_two_runs or pair.measure == headlines[pair.first]]
    for value_range in dict.fromkeys(pair.value_range for pair in differences):  # each range needs its own axis
        pairs = {
            pair.measure if has_two_runs else f"{names[pair.first]} − {names[pair.second]}": pair
            for pair in differences
            if pair.value_range == value_range
        }
        step = (value_range[1] - value_range[0]) / 20
        limit = step * math.ceil(max(abs(end) for pair in pairs.values() for end in pair.interval) / step + 0.01)
        unit = "percentage points" if value_range == PERCENT_RANGE else format_metric_name("points", value_range)
        estimates = {
            name: Estimate.from_range(pair.difference, pair.interval, value_range) for name, pair in pairs.items()
        }
        yield Chart(
            "dots",
            f"{names[differences[0].first]} − {names[differences[0].second]}" if has_two_runs else "Paired differences",
            {"": estimates},
            f"In {unit}, on the same questions. Gray: not significant after Holm's correction.",
            (-limit, limit),
            reference=(0, ""),
            muted={name for name, pair in pairs.items() if not pair.better},
            annotations={name: f"Holm p {format_p_value(pair.adjusted_p_value)}" for name, pair in pairs.items()},
        )
    if len(names) > 2:  # for two runs, the gallery has a button for each side
        yield _chart_disagreements(comparison)


def _chart_disagreements(comparison: Comparison) -> Chart:
    counts = {}
    filters = {}
    for pair in comparison.disagreements:
        sides = ((pair.first, pair.second, pair.only_first_right), (pair.second, pair.first, pair.only_second_right))
        for winner, loser, count in sides:
            label = f"{winner} correct, {loser} not"
            counts[label] = Estimate(count)
            filters[label] = [(f"run:{winner}", "correct"), (f"run:{loser}", "wrong"), (f"run:{loser}", "unreadable")]
    max_count = max([1, *(estimate.value or 0 for estimate in counts.values())])
    return Chart("bars", "Disagreements by pair", {"": counts}, "Questions.", (0, max_count), digits=0, filters=filters)


def _get_common_text(texts: Iterable[str]) -> str:
    """Return the text that all runs share, or "" if they differ."""
    distinct_texts = set(texts)
    return distinct_texts.pop() if len(distinct_texts) == 1 else ""


def _build_series(runs: Runs, get_estimates: Callable[[Summary], Estimates]) -> dict[str, Estimates]:
    return {get_series_name(runs, run): get_estimates(run.summary) for run in runs}


def _chart_chains(runs: Runs, is_comparison: bool) -> Iterator[Chart]:
    def get_level_name(level: str) -> str:
        names = (benchmark.report.level_names.get(level) for benchmark in collect_benchmarks(runs).values())
        return next(filter(None, names), "").capitalize() or f"Level {level}"

    def get_level_accuracies(summary: Summary) -> Estimates:
        levels = summary.metrics.get("first_failing_level", ())
        estimates = {get_level_name(level): summary.get_estimate(f"level_{level}_accuracy") for level in levels}
        return estimates | {"Full chain": summary.get_estimate("chain_accuracy")}

    def get_failure_rates(summary: Summary) -> Estimates:
        counts = summary.metrics.get("first_failing_level", {})
        accuracy = summary.metrics.get("chain_accuracy")
        if accuracy is None or has_partial_credit(summary):
            return {}
        weight = (100 - accuracy) / (sum(counts.values()) or 1)
        rates = {get_level_name(level): Estimate(weight * count) for level, count in counts.items()}
        return rates | {"Never": Estimate(accuracy)}

    def get_group_accuracies(tag: str, summary: Summary) -> Estimates:
        groups = summary.metrics.get(f"chains_by_{tag}", {})
        return {name: parse_accuracy(group["chains"]) for name, group in groups.items() if len(groups) > 1}

    coverage = _get_common_text(f"Of {run.summary.metrics.get('chains', 0):,} chains. " for run in runs)
    note = f"{coverage}A full chain is correct at every level."
    yield Chart("lines", "Accuracy by level", _build_series(runs, get_level_accuracies), note)
    facet_name = get_facet_name("first failing level", runs[0], is_comparison)
    levels = {get_level_name(level): level for level in runs[0].summary.metrics.get("first_failing_level", ())}
    filters = {label: [(facet_name, level)] for label, level in (levels | {"Never": NO_FAILURE}).items()}
    muted = {"Never"} if len(runs) == 1 else set()
    series = _build_series(runs, get_failure_rates)
    yield Chart("bars", "First failing level", series, coverage or "Of the chains.", muted=muted, filters=filters)
    for tag in BREAKDOWN_TAGS:
        series = _build_series(runs, partial(get_group_accuracies, tag))
        filters = {value: [(f"tag:{tag}", value)] for estimates in series.values() for value in estimates}
        yield Chart("bars", f"Full chains by {tag}", series, filters=filters)


def _chart_variations(runs: Runs) -> Iterator[Chart]:
    metric_name, value_range = get_variation_metric(runs)
    series: dict[str, dict[str, Estimate]] = {}
    coverages: dict[str, list[str]] = {}
    filters: dict[str, list[Facet]] = {}
    for run in runs:
        bars = series[get_series_name(runs, run)] = {}
        for name, estimate in get_variation_estimates(run.summary, metric_name, value_range).items():
            if _SEVERITY_PATTERN.match(name):
                continue
            bars[name] = estimate
            coverages.setdefault(name, []).append(describe_variation_coverage(run.summary, name))
            filters[name] = [(f"variation:{name}", "correct")]
            rotated = run.summary.metrics.get("variations", {}).get(name, {}).get("rotated")
            if rotated and metric_name == "accuracy":
                label = f"{name}, rotated only"
                bars[label] = parse_accuracy(rotated)
                coverages.setdefault(label, []).append(f"{rotated['questions']:,} questions")
                filters[label] = [*filters[name], ("rotated", "yes")]
    chance = runs[0].summary.metrics.get("chance") if metric_name == "accuracy" else None
    if len(filters) > 1:
        yield Chart(
            "bars",
            f"Variations: {format_metric_name(metric_name, value_range)}",
            series,
            "Blind: without the images. Circular: the worst rotation of the options.",
            value_range,
            reference=(chance, "chance, original questions") if chance else None,
            annotations={label: _get_common_text(texts) for label, texts in coverages.items()},
            filters=filters,
        )


def _chart_robustness(runs: Runs) -> Iterator[Chart]:
    metric_name, value_range = get_variation_metric(runs)
    series_by_kind: dict[str, dict[str, dict[str, Estimate]]] = {}
    coverages: dict[str, list[str]] = {}
    for run in runs:
        estimates = get_variation_estimates(run.summary, metric_name, value_range)
        matches = filter(None, map(_SEVERITY_PATTERN.fullmatch, estimates))
        # The value of `jpeg` is a quality, so a lower one is more severe.
        for match in sorted(matches, key=lambda match: -float(match[2]) if match[1] == "jpeg" else float(match[2])):
            series = series_by_kind.setdefault(match[1], {})
            curve = series.setdefault(get_series_name(runs, run), {"none": estimates["original"]})
            curve[match[2]] = estimates[match[0]]
            coverages.setdefault(match[1], []).append(describe_variation_coverage(run.summary, match[0]))
    for kind, series in series_by_kind.items():
        coverage = _get_common_text(coverages[kind]) or "the questions with a score"
        note = f"The {format_metric_name(metric_name, value_range)} by increasing severity, on {coverage}."
        filters = {label: [(f"variation:{kind}={label}", "correct")] for curve in series.values() for label in curve}
        filters["none"] = [("variation:original", "correct")]
        yield Chart("lines", f"Robustness: {kind}", series, note, value_range, filters=filters)


def _chart_groups(runs: Runs) -> Iterator[Chart]:
    charted_tags = {"level", *BREAKDOWN_TAGS} if "chains" in runs[0].summary.metrics else set()
    charted_tags.update(*(benchmark.report.charted_tags for benchmark in runs[0].benchmarks.values()))
    for tag, groups in runs[0].summary.groups.items():
        if tag in charted_tags or not 1 < len(groups) <= MAX_GROUP_VALUES:
            continue
        values = sorted(groups, key=lambda value: (*TAXONOMIC_RANKS, value).index(value)) if tag == "level" else groups
        labels = {value: KIND_NAMES.get(value, value) if tag == "kind" else value for value in values}
        series = {}
        for run in runs:
            if run_groups := run.summary.groups.get(tag):
                estimates = {
                    label: run_groups[value].estimate for value, label in labels.items() if value in run_groups
                }
                series[get_series_name(runs, run)] = estimates
        sizes = {}
        for value, label in labels.items():
            value_groups = filter(None, (run.summary.groups.get(tag, {}).get(value) for run in runs))
            sizes[label] = "n = " + " / ".join(dict.fromkeys(f"{count_graded(group):,}" for group in value_groups))
        filters = {label: [(f"tag:{tag}", value)] for value, label in labels.items()}
        title = f"Accuracy by {tag}" if tag in ("kind", "file") else f"Accuracy by tag: {tag.removeprefix('tag:')}"
        yield Chart("bars", title, series, annotations=sizes, filters=filters)


def _chart_classes(runs: Runs) -> Iterator[Chart]:
    if len(runs) > 1:
        return
    groups_by_tag = dict(runs[0].summary.groups)
    if "class" not in groups_by_tag and "label" in groups_by_tag.get("kind", ()):
        rows = runs[0].answers.lazy().filter(IS_ORIGINAL).select("gold", "status", "score", "cluster")
        classes = compute_accuracy_by(rows.drop_nulls("gold").collect(), "gold")
        groups_by_tag["class"] = {name: group for (name,), group in classes.items()}
    for tag, groups in groups_by_tag.items():
        ranking = [(name, group) for name, group in groups.items() if group.accuracy is not None]
        # If each group has one question, the chart would only repeat the gallery.
        if len(ranking) > MAX_GROUP_VALUES and sum(group.questions for _, group in ranking) > len(ranking):
            ranking.sort(key=lambda item: (-(item[1].accuracy or 0), item[1].wrong - item[1].correct, item[0]))
            estimates = {name: group.estimate for name, group in ranking}
            sizes = {name: f"n = {count_graded(group):,}" for name, group in ranking}
            filters = {name: [(f"tag:{tag}", name)] for name, _ in ranking}
            coverage = format_coverage(sum(map(count_graded, groups.values())), runs[0].summary.questions)
            note = f"All {len(ranking):,} from best to worst, on {coverage}. Small groups differ by chance alone."
            yield Chart("ranked", f"Ranked by {tag}", {"": estimates}, note, annotations=sizes, filters=filters)


def _chart_confusions(runs: Runs, is_comparison: bool) -> Iterator[Chart]:
    for run in runs if len(runs) <= 2 else ():
        pairs = select_confusions(run.answers).group_by("confusion").len().filter(pl.col("len") > 1).collect()
        if pairs.is_empty():
            continue
        note = (
            f"The gold answer, the prediction and the number of questions, for the {pairs.height:,} pairs that recur."
        )
        pairs = pairs.filter(pl.col("len").rank("min", descending=True) <= _MAX_CONFUSIONS)  # cuts no tie
        rows = pairs.sort("len", "confusion", descending=[True, False]).rows()
        title = ": ".join(filter(None, ("Most confused", get_series_name(runs, run))))
        counts = {label: Estimate(count) for label, count in rows}
        filters = {label: [(get_facet_name("confusion", run, is_comparison), label)] for label in counts}
        yield Chart("top", title, {"": counts}, note, (0, rows[0][1]), digits=0, filters=filters)


def _chart_bias(runs: Runs, is_comparison: bool) -> Iterator[Chart]:
    def get_rates(run: ScoredRun, key: str) -> Estimates:
        positions = run.summary.metrics.get("positions", {})
        return {letter: Estimate(entry[key], entry["intervals"][key]) for letter, entry in positions.items()}

    if circular_runs := [run for run in runs if "circular" in run.summary.metrics.get("variations", ())]:
        chosen = {get_series_name(runs, run) or "chosen": get_rates(run, "chosen") for run in circular_runs}
        gold = {"holds the gold": get_rates(circular_runs[0], "gold")}
        note = "How often each option position was chosen, over all rotations of the multiple-choice questions."
        name = get_facet_name("chosen position", circular_runs[0], is_comparison)
        filters = {letter: [(name, letter)] for letter in gold["holds the gold"]}
        yield Chart("bars", "Position bias", chosen | gold, note, muted=gold, filters=filters)
    for run in runs:
        bins = [entry for entry in (run.summary.metrics.get("calibration") or {}).get("bins", ()) if entry["questions"]]
        bins_by_label = {f"{entry['confidence']:.0f}": entry for entry in bins[:MAX_CHART_ROWS]}
        series = {
            "accuracy": {label: parse_accuracy(entry) for label, entry in bins_by_label.items()},
            "confidence": {label: Estimate(entry["confidence"]) for label, entry in bins_by_label.items()},
        }
        title = ": ".join(filter(None, ("Calibration", get_series_name(runs, run))))
        yield Chart("lines", title, series, "By the model's confidence. The lines coincide if it is calibrated.")
