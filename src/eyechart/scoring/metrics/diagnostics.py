"""Context for a score: chance-level accuracy, class-balanced accuracy and position bias."""

import math

import polars as pl

from eyechart.dataframes import HAS_OPTIONS, IS_GRADED, add_tag_columns, get_option_text
from eyechart.estimates import Cell, Estimate, MetricReport, ResultTable
from eyechart.scoring.metrics.accuracy import compute_accuracy_by, get_score_values
from eyechart.stats.intervals import Z, estimate_mean, estimate_mean_of_groups
from eyechart.types import LETTERS


def compute_baseline_metrics(answers: pl.DataFrame) -> MetricReport:
    """Return `chance` and `balanced_accuracy`, where they apply, from the answers to the original questions."""
    graded_answers = answers.filter(IS_GRADED)
    report = MetricReport()
    table_rows: list[list[Cell]] = []
    if chance := _estimate_chance(graded_answers):
        report.add_estimate("chance", chance)
        table_rows.append(["Random guessing", graded_answers.height, chance])
    class_rows = _assign_classes(graded_answers)
    if class_rows.height:
        balanced_accuracy = estimate_mean_of_groups(class_rows, "class")
        report.add_estimate("balanced_accuracy", balanced_accuracy)
        table_rows.append([f"Mean of {class_rows['class'].n_unique():,} classes", class_rows.height, balanced_accuracy])
        if class_rows.height < graded_answers.height:
            table_rows.append(["The same questions, pooled", class_rows.height, estimate_mean(class_rows)])
    if table_rows:
        report.tables.append(ResultTable("Chance and class balance", ["", "Questions", "Accuracy"], table_rows))
    return report


def _estimate_chance(answers: pl.DataFrame) -> Estimate | None:
    """The interval holds 95% of the scores of a random guesser, which never guesses a short answer."""
    option_count = pl.col("options").list.len().clip(1)
    outcome_count = pl.when(kind="choice").then(option_count).when(kind="multiselect").then(2.0**option_count - 1)
    probability = 1 / outcome_count.when(kind="yesno").then(2)
    probabilities = answers.select(probability).to_series().drop_nulls().to_numpy()
    if not len(probabilities):
        return None
    mean = float(probabilities.sum()) / answers.height
    half_width = Z * math.sqrt((probabilities * (1 - probabilities)).sum()) / answers.height
    return Estimate(100 * mean, (100 * max(mean - half_width, 0), 100 * min(mean + half_width, 1)))


def _assign_classes(answers: pl.DataFrame) -> pl.DataFrame:
    """Return the rows that have a `class`: their tag or, if no row has one, a gold text that recurs like a class."""
    rows = add_tag_columns(answers, "class")
    is_tagged = rows["tag:class"].null_count() < rows.height
    name = pl.col("tag:class")
    if not is_tagged:
        is_mixed_yes_no = (pl.col("kind") == "yesno") & (pl.col("kind") != "yesno").any()
        name = (
            pl.when(kind="choice")
            .then(get_option_text("gold"))
            .when(~is_mixed_yes_no, ~HAS_OPTIONS)
            .then("gold")
            .str.to_lowercase()
        )
    rows = rows.select("cluster", (pl.col("vocabulary") + "/" + name).alias("class"), value=get_score_values(rows))
    rows = rows.drop_nulls("class")
    class_count = rows["class"].n_unique()
    return rows if class_count > 1 and (is_tagged or rows["cluster"].n_unique() >= 2 * class_count) else rows.clear()


def compute_position_metrics(answers: pl.DataFrame) -> MetricReport:
    """Return `positions`, from the original answers and their rotations. Only rotations make positions comparable."""
    rows = answers.filter(IS_GRADED, variant="", kind="choice")
    if rows.is_empty():
        return MetricReport()
    max_option_count = rows.select(pl.col("options").list.len().max()).item()
    has_rotations = (rows["rotation"] > 0).any()
    rows = rows.select("status", "score", "gold", "prediction", pl.col("cluster").rank("dense"))
    accuracies = {gold: statistics.estimate for (gold,), statistics in compute_accuracy_by(rows, "gold").items()}
    note = "Over all rotations. Without a bias, each position is chosen as often as it holds the gold."
    table = ResultTable("Positions", ["Position", "Chosen", "Holds the gold", "Accuracy when it does"], [], note)
    positions = {}
    for letter in LETTERS[:max_option_count]:
        estimates = {
            "chosen": estimate_mean(rows, pl.col("prediction").eq_missing(letter)),
            "gold": estimate_mean(rows, pl.col("gold").eq_missing(letter)),
            "accuracy": accuracies.get(letter, Estimate(None)),
        }
        intervals = {name: estimate.interval for name, estimate in estimates.items()}
        positions[letter] = {name: estimate.value for name, estimate in estimates.items()} | {"intervals": intervals}
        table.rows.append([letter, *estimates.values()])
    return MetricReport(metrics={"positions": positions}, tables=[table] if has_rotations else [])
