"""The metrics of a linear probe or a zero-shot classifier.

An answer's `extra` has `head` (a description), `rank` (of the first true class; null if the head has no such class),
`scores` (of each class, in a multi-label dataset) and `protocol` (if it is the paper protocol).
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from eyechart.benchmarks.base import Benchmark, ReportSpec
from eyechart.dataframes import IS_GRADED, add_tag_columns
from eyechart.estimates import Cell, Estimate, MetricReport, ResultTable
from eyechart.scoring.metrics.accuracy import compute_accuracy_by, get_score_values
from eyechart.scoring.metrics.base import Metric
from eyechart.stats.bootstrap import RESAMPLE_COUNT
from eyechart.stats.intervals import Z, estimate_mean, estimate_mean_of_groups

_Array = NDArray[Any]
_PAPER_NOTE = (
    "Paper protocol: the best head was selected on the test set, so the paper_ figures are optimistic "
    "and compare only with figures selected in the same way."
)
_MAX_CONFUSED_PAIRS = 50
_EXTRA_TYPE = pl.Struct({"head": pl.String, "rank": pl.Int64, "value": pl.Float64})


def get_metric_prefix(answers: pl.DataFrame) -> str:
    """Metrics of the paper protocol have their own names, so that they are never compared with the standard ones."""
    return "paper_" if answers["extra"].str.contains('"protocol":"paper"', literal=True).any() else ""


def estimate_top_k(rows: pl.DataFrame, k: int) -> Estimate:
    """Return the percentage of rows with a true class in the first `k` ranks."""
    return estimate_mean(rows, (pl.col("rank") <= k).fill_null(False))


def analyze_rankings(
    title: str,
    answers: pl.DataFrame,
    compute_estimates: Callable[[pl.DataFrame], dict[str, Estimate]],
    unranked_note: str,
) -> MetricReport:
    """Return the estimates overall and by dataset, each class's accuracy and the most confused classes.

    `compute_estimates` receives graded rows with the scalar members of `extra` as columns. `unranked_note`
    describes the test images without a rank.
    """
    report = MetricReport()
    rows = add_tag_columns(answers.filter(IS_GRADED), "dataset")
    if rows.is_empty():
        return report
    rows = rows.with_columns(pl.col("extra").str.json_decode(_EXTRA_TYPE).struct.unnest())
    prefix = get_metric_prefix(rows)
    estimates_by_suffix = {"": compute_estimates(rows)}
    if rows["tag:dataset"].n_unique() > 1:
        for (dataset,), dataset_rows in rows.group_by("tag:dataset", maintain_order=True):
            estimates_by_suffix[f"/{dataset}"] = compute_estimates(dataset_rows)
    for suffix, estimates in estimates_by_suffix.items():
        for name, estimate in estimates.items():
            report.add_estimate(prefix + name + suffix, estimate)
    table = ResultTable(title, ["", *(suffix[1:] or "all" for suffix in estimates_by_suffix)], [])
    for name in estimates_by_suffix[""]:
        table.rows.append([prefix + name, *(estimates.get(name) for estimates in estimates_by_suffix.values())])
    report.tables += [table, *_build_class_tables(rows)]
    report.notes += rows["head"].drop_nulls().unique().to_list()
    if prefix:
        report.notes.append(_PAPER_NOTE)
    if count := rows["rank"].null_count():
        report.notes.append(f"{count:,} test images {unranked_note}; they count as misses.")
    return report


def _build_class_tables(rows: pl.DataFrame) -> list[ResultTable]:
    classes = sorted(
        compute_accuracy_by(_explode_classes(rows), "class").items(), key=lambda item: item[1].accuracy or 0
    )
    class_rows: list[list[Cell]] = [[name, item.estimate, item.questions] for (name,), item in classes]
    confusions = rows.filter(status="wrong").group_by("gold", "prediction").len()
    confusions = confusions.sort("len", "gold", "prediction", descending=[True, False, False]).head(_MAX_CONFUSED_PAIRS)
    tables = [
        ResultTable("Classes, the weakest first", ["Class", "Top-1 accuracy", "Images"], class_rows),
        ResultTable("Confused classes", ["True class", "Predicted", "Images"], list(map(list, confusions.iter_rows()))),
    ]
    return [table for table in tables if table.rows]


def _explode_classes(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each true class of each image."""
    true_classes = pl.col("accepted").alias("class")
    return rows.select("cluster", "status", "score", true_classes, value=get_score_values(rows)).explode("class")


def _compute_estimates(rows: pl.DataFrame) -> dict[str, Estimate]:
    estimates = {
        "top1": estimate_mean(rows, get_score_values(rows)),
        "top5": estimate_top_k(rows, 5),
        "mean_class_accuracy": estimate_mean_of_groups(_explode_classes(rows), "class"),
    }
    multi_label_rows = rows.filter(pl.col("extra").str.contains('"scores":{', literal=True))
    return estimates | (_compute_multi_label_estimates(multi_label_rows) if multi_label_rows.height else {})


class _ClassScores(msgspec.Struct):
    scores: dict[str, float]


def _compute_multi_label_estimates(rows: pl.DataFrame) -> dict[str, Estimate]:
    """Return means over the classes with both positive and negative images, and one AUROC over all the scores."""
    decode = msgspec.json.Decoder(_ClassScores).decode
    names = list(decode(rows["extra"][0]).scores)
    scores = np.fromiter(([*decode(text).scores.values()] for text in rows["extra"]), (np.float64, len(names)))
    labels = np.array([rows["accepted"].list.contains(name).to_numpy() for name in names]).T
    class_indices = np.flatnonzero(labels.any(axis=0) & ~labels.all(axis=0))
    if not len(class_indices):
        return {}
    class_curves = [_make_curve(scores[:, index], labels[:, index]) for index in class_indices]
    pooled_curve = _make_curve(scores.ravel(), labels.ravel())

    def compute_areas(weights: _Array) -> _Array:
        class_means = np.mean([curve(weights) for curve in class_curves], axis=0)
        return np.append(class_means, pooled_curve(weights.repeat(len(names)))[1])

    # The Bayesian bootstrap reweights images instead of resampling them, so that no rare class drops out.
    rng = np.random.default_rng(0)
    half_widths = Z * np.std([compute_areas(rng.exponential(size=len(scores))) for _ in range(RESAMPLE_COUNT)], axis=0)
    values = compute_areas(np.ones(len(scores)))
    return {
        name: Estimate(100 * value, (100 * max(value - half_width, 0), 100 * min(value + half_width, 1)))
        for name, value, half_width in zip(
            ("map", "auroc", "micro_auroc"), values.tolist(), half_widths.tolist(), strict=True
        )
    }


def _make_curve(scores: _Array, labels: _Array) -> Callable[[_Array], tuple[float, float]]:
    """Return a function from the images' weights to average precision and AUROC. Equal scores tie."""
    _, ranks = np.unique(-scores, return_inverse=True)

    def compute_areas(weights: _Array) -> tuple[float, float]:
        positives, negatives = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * ~labels)
        true_positives, false_positives = positives.cumsum(), negatives.cumsum()
        average_precision = np.sum(positives * true_positives / (true_positives + false_positives)) / true_positives[-1]
        auroc = np.sum(negatives * (true_positives - positives / 2)) / (true_positives[-1] * false_positives[-1])
        return float(average_precision), float(auroc)

    return compute_areas


def _select_primary_metric(answers: pl.DataFrame) -> Metric:
    prefix = get_metric_prefix(answers)
    return Metric(f"{prefix}top1", title="" if prefix else "Top-1 accuracy")


def _analyze_answers(answers: pl.DataFrame) -> MetricReport:
    return analyze_rankings("Probe", answers, _compute_estimates, "are of classes that train lacks")


PROBE = Benchmark(
    name="probe",
    title="Probe",
    primary_metric=_select_primary_metric,
    analyze_answers=_analyze_answers,
    report=ReportSpec(highlights={"top5": "Top-5"}),
)
