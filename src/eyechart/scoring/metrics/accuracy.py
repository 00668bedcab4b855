"""Accuracy, the mean score in percent, with counts by status. Each frame has `cluster`, `status` and `score`."""

from typing import Any

import polars as pl

from eyechart.estimates import AccuracyStatistics
from eyechart.stats.intervals import compute_means

_STATUS_BY_FIELD = {"correct": "correct", "wrong": "wrong", "unreadable": "unreadable", "errors": "error"}


def get_score_values(rows: pl.DataFrame) -> pl.Expr:
    """Return the `score` column as a `value` for `eyechart.stats`: Boolean unless some answer has partial credit."""
    has_partial_credit = rows["score"].is_between(0, 1, closed="none").any()
    return pl.col("score") if has_partial_credit else pl.col("score") == 1


def compute_accuracy_by(rows: pl.DataFrame, *keys: str) -> dict[tuple[Any, ...], AccuracyStatistics]:
    """Return the statistics for each combination of values in the columns `keys`, in sorted order."""
    conditions = {name: pl.col("status") == status for name, status in _STATUS_BY_FIELD.items()}
    means = compute_means(rows.select(*keys, "cluster", "status", value=get_score_values(rows)), keys, **conditions)
    return {
        tuple(row[key] for key in keys): AccuracyStatistics(
            questions=row["count"],
            accuracy=row["mean"],
            interval=None if row["mean"] is None else (row["low"], row["high"]),
            **{name: row[name] for name in _STATUS_BY_FIELD},
        )
        for row in means.iter_rows(named=True)
    }


def compute_accuracy(rows: pl.DataFrame) -> AccuracyStatistics:
    if rows.is_empty():
        return AccuracyStatistics(questions=0, accuracy=None, interval=None, **dict.fromkeys(_STATUS_BY_FIELD, 0))
    return compute_accuracy_by(rows)[()]
