"""F1 and the proportion of "yes", which reveal a bias toward one answer."""

import polars as pl

from eyechart.dataframes import IS_GRADED
from eyechart.estimates import Estimate, MetricReport, ResultTable
from eyechart.stats.intervals import estimate_mean


def compute_yes_no_metrics(answers: pl.DataFrame) -> MetricReport:
    rows = answers.select("cluster", "status", "kind", "prediction", "gold").filter(IS_GRADED, kind="yesno")
    if rows.is_empty():
        return MetricReport()
    predicts_yes, gold_is_yes = pl.col("prediction").eq_missing("yes"), pl.col("gold") == "yes"
    overlap = estimate_mean(rows.filter(predicts_yes | gold_is_yes), predicts_yes & gold_is_yes)
    report = MetricReport(tables=[ResultTable("Yes/no questions", ["", "%"], [])])
    for name, title, estimate in (
        ("f1", "F1", _convert_to_f1(overlap)),
        ("precision", "Precision", estimate_mean(rows.filter(predicts_yes), gold_is_yes)),
        ("recall", "Recall", estimate_mean(rows.filter(gold_is_yes), predicts_yes)),
        ("yes_share", "Predicted yes", estimate_mean(rows, predicts_yes)),
        ("gold_yes_share", "Gold is yes", estimate_mean(rows, gold_is_yes)),
    ):
        report.add_estimate(name, estimate)
        report.tables[0].rows.append([title, estimate])
    return report


def _convert_to_f1(jaccard_index: Estimate) -> Estimate:
    """F1 is an increasing function of the Jaccard index of predicted and gold "yes", so the interval carries over."""
    if jaccard_index.value is None or jaccard_index.interval is None:
        return jaccard_index
    value, low, high = (200 * limit / (100 + limit) for limit in (jaccard_index.value, *jaccard_index.interval))
    return Estimate(value, (low, high))
