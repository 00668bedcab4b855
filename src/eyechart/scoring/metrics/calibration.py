"""Calibration: whether the model is correct as often as its probabilities predict."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from eyechart.dataframes import IS_GRADED, get_option_index
from eyechart.estimates import Estimate, MetricReport, ResultTable
from eyechart.scoring.metrics.accuracy import compute_accuracy_by
from eyechart.stats.intervals import Z

_BIN_COUNT = 10
_DRAW_COUNT = 4000


def compute_calibration_metrics(answers: pl.DataFrame) -> MetricReport:
    """Return `calibration`, from the answers to the original questions. All values are multiplied by 100."""
    probabilities = pl.col("probabilities")
    rows = answers.filter(probabilities.list.len() > 0, IS_GRADED, pl.col("kind").is_in(["choice", "yesno"]))
    if rows.is_empty():
        return MetricReport()
    gold_index = pl.when(kind="yesno").then(pl.col("gold") == "no").otherwise(get_option_index("gold")).cast(pl.Int8)
    confidence = probabilities.list.max()
    rows = rows.select(
        "status",
        "score",
        cluster=pl.col("cluster").rank("dense") - 1,
        confidence=confidence,
        bin=(confidence * _BIN_COUNT).floor().clip(0, _BIN_COUNT - 1).cast(pl.Int64),
        gap=pl.col("score") - confidence,
        brier=(probabilities * probabilities).list.sum() - 2 * probabilities.list.get(gold_index) + 1,
    )
    ece = _estimate_binned_error(rows, "gap", rows["bin"].to_numpy(), max_value=1)
    brier = _estimate_binned_error(rows, "brier", np.zeros(rows.height, np.int64), max_value=2)
    metric: dict[str, Any] = {"ece": ece.value, "ece_interval": ece.interval, "bins": []}
    metric |= {"brier": brier.value, "brier_interval": brier.interval}
    error_table = ResultTable(
        "Calibration", ["", "× 100"], [["Expected calibration error", ece], ["Brier score", brier]]
    )
    bin_table = ResultTable("Accuracy by confidence", ["Mean confidence", "Questions", "Accuracy"], [])
    confidences = dict(rows.group_by("bin").agg(100 * pl.col("confidence").mean().round(12)).iter_rows())
    for (index,), statistics in compute_accuracy_by(rows, "bin").items():
        values = {name: getattr(statistics, name) for name in ("accuracy", "interval", "questions")}
        metric["bins"].append({"confidence": confidences[index], **values})
        bin_table.rows.append([confidences[index], statistics.questions, statistics.estimate])
    return MetricReport(metrics={"calibration": metric}, tables=[error_table, bin_table])


def _estimate_binned_error(rows: pl.DataFrame, column: str, bins: NDArray[np.int64], max_value: float) -> Estimate:
    """Return the sum over bins of the absolute total of `column`, divided by the row count.

    Its error is at most the sum of the bins' absolute errors, so the 95th percentile of that sum bounds it.
    A bootstrap would be wrong: noise alone raises this statistic, so its interval would never reach 0.
    """
    clusters = rows["cluster"].to_numpy().astype(np.int64)
    weights = np.bincount(clusters) / rows.height
    bin_count = int(bins.max()) + 1
    cells = np.bincount(clusters * bin_count + bins, rows[column].to_numpy() / rows.height, len(weights) * bin_count)
    cells = cells.reshape(-1, bin_count)
    totals = cells.sum(axis=0)
    residuals = cells - weights[:, None] * totals
    errors = np.random.default_rng(0).multivariate_normal(np.zeros(bin_count), residuals.T @ residuals, _DRAW_COUNT)
    # This term allows for clusters at the far end of the scale, which a small sample may not contain.
    outlier_term = max_value * Z**2 / (1 / np.sum(weights**2) + Z**2) / 2
    half_width = float(np.hypot(np.quantile(np.abs(errors).sum(axis=1), 0.95), outlier_term))
    value = float(np.abs(totals).sum())
    return Estimate(100 * value, (100 * max(value - half_width, 0), 100 * min(value + half_width, max_value)))
