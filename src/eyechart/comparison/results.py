"""The leaderboard, the paired differences and the ranks across datasets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import polars as pl
from msgspec import Struct

from eyechart.benchmarks.base import ScoredRun
from eyechart.comparison.metrics import KeyedUnits, compute_keyed_units
from eyechart.comparison.pairing import KeyedRun, compute_pairing_keys, group_by_shared_questions
from eyechart.comparison.warnings import find_setting_differences, iter_pair_warnings, iter_run_warnings
from eyechart.dataframes import add_tag_columns
from eyechart.errors import format_list
from eyechart.estimates import Interval
from eyechart.scoring.metrics.base import ACCURACY, Metric, align_units, compute_difference, compute_value
from eyechart.stats.multiple_comparisons import SIGNIFICANCE_LEVEL, Ranking, adjust_p_values, rank_models


class LeaderboardRow(Struct, kw_only=True):
    run: str
    model: str
    benchmark: int  # from 1; runs that share questions have the same number
    rank: int | None = None  # by `shared_score`
    headline: str
    score: float | None  # on the whole run
    interval: Interval | None
    shared_score: float | None = None  # on the questions that all of the benchmark's runs answered
    questions: int
    unreadable: int
    errors: int
    complete: bool
    sample: bool
    value_range: Interval


class PairwiseDifference(Struct, kw_only=True):
    """The first run minus the second, on the units that both answered."""

    first: str
    second: str
    measure: str  # the name of the metric, or of the variation for accuracy under it
    pairs: int
    first_score: float
    second_score: float
    difference: float
    interval: Interval
    p_value: float
    adjusted_p_value: float = 1.0  # by Holm's method, over all differences of the comparison
    better: str | None = None  # set if the adjusted p-value is below 0.05
    value_range: Interval  # of the metric


class Disagreement(Struct):
    first: str
    second: str
    only_first_right: int
    only_second_right: int
    rows: pl.DataFrame  # `first` and `second`: the row indices in the two runs' answers


class Comparison(Struct):
    benchmarks: list[list[KeyedRun]]
    leaderboard: list[LeaderboardRow] = []
    differences: list[PairwiseDifference] = []
    disagreements: list[Disagreement] = []
    ranking: Ranking | None = None
    settings: dict[str, dict[str, Any]] = {}  # those that differ, with each run's value
    notes: list[str] = []


def compare_runs(runs: Sequence[ScoredRun]) -> Comparison:
    keyed_runs = compute_pairing_keys(runs)
    comparison = Comparison(group_by_shared_questions(keyed_runs))
    comparison.notes += [note for run in keyed_runs for note in iter_run_warnings(run)]
    dataset_scores: dict[str, dict[str, float]] = {}
    for number, group in enumerate(comparison.benchmarks, start=1):
        dataset_scores |= _compare_group(comparison, group, number)
    adjusted_p_values = adjust_p_values([difference.p_value for difference in comparison.differences])
    for difference, adjusted_p_value in zip(comparison.differences, adjusted_p_values, strict=True):
        difference.adjusted_p_value = adjusted_p_value
        if adjusted_p_value < SIGNIFICANCE_LEVEL:
            difference.better = difference.first if difference.difference > 0 else difference.second
    comparison.ranking = rank_models(dataset_scores)
    ranked_models = set(comparison.ranking.mean_ranks if comparison.ranking else ())
    unranked_models = sorted({model for scores in dataset_scores.values() for model in scores} - ranked_models)
    if len(dataset_scores) > 1 and unranked_models:
        names = format_list(unranked_models)
        comparison.notes.append(f"Not ranked across datasets, which takes exactly one run on each: {names}.")
    return comparison


def _compare_group(comparison: Comparison, group: Sequence[KeyedRun], number: int) -> dict[str, dict[str, float]]:
    """Add the results of one benchmark's runs to `comparison`, and return their scores by dataset."""
    runs = [keyed_run.run for keyed_run in group]
    units_by_run = [compute_keyed_units(keyed_run) for keyed_run in group]
    common_names = [name for name in units_by_run[0] if all(name in units for units in units_by_run)]
    headlines = {run.summary.headline for run in runs}
    headline = next((name for name in common_names if headlines == {name}), ACCURACY.name)
    metric = units_by_run[0][headline].metric
    shared_units = align_units([units[headline].units for units in units_by_run], "key")
    comparison.leaderboard += _build_leaderboard(runs, number, metric, shared_units)
    for first, second in combinations(range(len(group)), 2):
        comparison.notes += iter_pair_warnings(group[first], group[second])
        names = (runs[first].name, runs[second].name)
        comparison.differences += _iter_differences(*names, units_by_run[first], units_by_run[second])
        comparison.disagreements.append(_find_disagreement(group[first], group[second]))
    for name, values in find_setting_differences(runs).items():
        comparison.settings.setdefault(name, {}).update(values)
    if len(group) == 1:
        comparison.notes.append(f"{runs[0].name} shares no question with another run.")
        return {}
    if other_names := sorted({name for units in units_by_run for name in units} - {*common_names}):
        comparison.notes.append(f"Compared only between the runs that have them: {format_list(other_names)}.")
    return _compute_dataset_scores(runs, metric, shared_units, number if len(comparison.benchmarks) > 1 else None)


def _compute_rounded_value(metric: Metric, units: pl.DataFrame) -> float | None:
    """Rounding makes equal counts tie, whatever the order of summation."""
    value = compute_value(metric, units)
    return None if value is None else round(value, 10)


def _build_leaderboard(
    runs: Sequence[ScoredRun], number: int, metric: Metric, shared_units: Sequence[pl.DataFrame]
) -> list[LeaderboardRow]:
    """Ranks use the shared units, so that a run on easier questions does not come first for that."""
    shared_scores = [_compute_rounded_value(metric, units) for units in shared_units]
    valid_scores = [score for score in shared_scores if score is not None]
    rows = []
    for run, shared_score in zip(runs, shared_scores, strict=True):
        estimate = run.summary.get_estimate(metric.name)
        row = LeaderboardRow(
            run=run.name,
            model=run.summary.model,
            benchmark=number,
            rank=None if shared_score is None else 1 + sum(score > shared_score for score in valid_scores),
            headline=metric.name,
            score=estimate.value,
            interval=estimate.interval,
            shared_score=shared_score,
            questions=run.summary.questions,
            unreadable=run.summary.unreadable,
            errors=run.summary.errors,
            complete=run.summary.complete,
            sample=run.is_sample,
            value_range=metric.value_range,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: row.rank or len(runs))


def _iter_differences(
    first_name: str, second_name: str, first: Mapping[str, KeyedUnits], second: Mapping[str, KeyedUnits]
) -> Iterator[PairwiseDifference]:
    names = [name for name in first if name in second]
    if names[0] != ACCURACY.name and first[names[0]].metric.is_accuracy:
        names.remove(ACCURACY.name)
    for name in names:
        metric = first[name].metric
        first_units, second_units = align_units([first[name].units, second[name].units], "key")
        estimate, p_value, pair_count = compute_difference(metric, first_units, second_units)
        first_score, second_score = (_compute_rounded_value(metric, units) for units in (first_units, second_units))
        if estimate.value is None or estimate.interval is None or p_value is None:
            continue
        yield PairwiseDifference(
            first=first_name,
            second=second_name,
            measure=name,
            pairs=pair_count,
            first_score=first_score or 0.0,
            second_score=second_score or 0.0,
            difference=estimate.value,
            interval=estimate.interval,
            p_value=p_value,
            value_range=metric.value_range,
        )


def _find_disagreement(first: KeyedRun, second: KeyedRun) -> Disagreement:
    rows = (
        first.rows.select("key", "is_correct", first="row")
        .join(second.rows.select("key", "is_correct", second="row"), on="key")
        .filter(pl.col("is_correct") != pl.col("is_correct_right"))
        .sort("first")
    )
    win_count = int(rows["is_correct"].sum())
    indices = rows.select("first", "second")
    return Disagreement(first.run.name, second.run.name, win_count, rows.height - win_count, indices)


def _compute_dataset_scores(
    runs: Sequence[ScoredRun], metric: Metric, shared_units: Sequence[pl.DataFrame], number: int | None
) -> dict[str, dict[str, float]]:
    """Across benchmarks, which have a `number`, a model is identified by its name. Within one, each run counts."""
    model_counts = Counter(run.summary.model for run in runs)
    tags = add_tag_columns(runs[0].answers.select("tags")[shared_units[0]["row"]], "dataset")
    scores: dict[str, dict[str, float]] = {}
    for run, units in zip(runs, shared_units, strict=True):
        name = run.summary.model if number and model_counts[run.summary.model] == 1 else run.name
        datasets = units.with_columns(tags["tag:dataset"].fill_null("")).partition_by("tag:dataset", as_dict=True)
        for (dataset,), dataset_units in sorted(datasets.items()):
            label = ": ".join(filter(None, [f"benchmark {number}" if number else "", dataset])) or "(none)"
            value = _compute_rounded_value(metric, dataset_units)
            if value is not None:
                scores.setdefault(label, {})[name] = value
    return scores
