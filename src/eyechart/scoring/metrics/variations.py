"""Each metric under each variation, paired with its value on the same original questions."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from eyechart.dataframes import BASE_ID, HAS_OPTIONS, IS_ORIGINAL
from eyechart.errors import format_list
from eyechart.estimates import Cell, Estimate, MetricReport, ResultTable, format_p_value
from eyechart.scoring.metrics.base import (
    ACCURACY,
    CHAIN_ACCURACY,
    Metric,
    align_units,
    compute_difference,
    compute_units,
    estimate_metric,
)

_MAX_LISTED_IDS = 1000
_STRUCTURE_COLUMNS = ("id", "cluster", "chain", "step", "tags")  # a varied answer takes these from its original


def drop_repeated_rotations(answers: pl.DataFrame) -> pl.DataFrame:
    """Remove the rows in which a chain's step repeats an option order, only to be a later step's history."""
    steps = answers.filter(pl.col("chain").is_not_null())
    if not (steps["rotation"] > 0).any():
        return answers
    arrangement = pl.struct(BASE_ID, "variant", "gold", pl.col("options", "images").list.join("\n"))
    repeated_ids = steps.sort("rotation").filter(~arrangement.is_first_distinct())["id"]
    return answers.filter(~pl.col("id").is_in(repeated_ids.implode()))


def iter_variations(answers: pl.DataFrame, columns: Sequence[str]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each variation's name, and for the `id` of each original question these `columns` of its varied answer.

    Under `circular`, that is the answer to the question's worst rotation.
    """
    # An unscored rotation ranks below a wrong one: counting a question only when it fails would lower the score.
    rank = pl.when(status="error").then(-2).otherwise(pl.col("score").fill_null(-1))
    rows = answers.select(*dict.fromkeys(("variant", "rotation", *columns)), id=BASE_ID, rank=rank)
    for (variant,), variant_rows in rows.partition_by("variant", as_dict=True).items():
        if variant:
            yield variant, variant_rows.filter(rotation=0).select("id", *columns)
        if (variant_rows["rotation"] > 0).any():
            worst_rows = variant_rows.sort("rank", maintain_order=True).unique("id", keep="first")
            yield f"{variant}+circular" if variant else "circular", worst_rows.select("id", *columns)


def compute_variation_metrics(
    answers: pl.DataFrame, metrics: Sequence[Metric] = (), *, is_circular: bool = False
) -> MetricReport:
    """Return `variations`, with accuracy, chain accuracy and `metrics` under each variation in `answers`.

    `is_circular` says that rotations were requested, which the answers cannot show if no question has any.
    """
    report = MetricReport()
    if answers.select(IS_ORIGINAL.all()).item() and not is_circular:
        return report
    metrics_by_key = {"questions": ACCURACY}
    if answers["chain"].is_not_null().any():
        metrics_by_key["chains"] = CHAIN_ACCURACY
    metrics_by_key |= {metric.name: metric for metric in metrics if not metric.is_accuracy}
    columns = ["status", "score", "kind"]
    if not all(metric.uses_only_scores for metric in metrics):
        columns = [name for name in answers.columns if name not in _STRUCTURE_COLUMNS]
    originals = answers.filter(IS_ORIGINAL).select(*_STRUCTURE_COLUMNS, *columns)
    answers = drop_repeated_rotations(answers)
    is_rotated = pl.col("id").is_in(answers.filter(pl.col("rotation") > 0, variant="")["base"].implode())

    variations: dict[str, dict[str, Any]] = {}
    table_rows: dict[str, list[list[Cell]]] = {key: [] for key in metrics_by_key}
    for name, varied_columns in iter_variations(answers, columns):
        varied = (
            originals.select(_STRUCTURE_COLUMNS).with_row_index().join(varied_columns, on="id", maintain_order="left")
        )
        paired_originals = originals[varied.drop_in_place("index")]
        for key, metric in metrics_by_key.items():
            result, cells = _compare_variation(name, metric, paired_originals, varied)
            variations.setdefault(name, {}).update(result if key == "questions" else {key: result})
            table_rows[key].append([name, *cells])
        if name.endswith("circular") and not varied.select(is_rotated.all()).item():
            rotated_pairs = (paired_originals.filter(is_rotated), varied.filter(is_rotated))
            variations[name]["rotated"], cells = _compare_variation(name, ACCURACY, *rotated_pairs)
            table_rows["questions"].append([f"{name}, rotated questions only", *cells])
        if name == "hint" and varied.height < originals.height:
            omitted_count = originals.height - varied.height
            report.notes.append(f"No hint for {omitted_count:,} questions, which have no known wrong answer.")
    if variations:
        report.metrics["variations"] = variations
        report.tables += [_build_table(key, metrics_by_key[key], rows) for key, rows in table_rows.items()]
    if is_circular or "circular" in variations:
        _report_unrotated(originals.filter(~is_rotated, HAS_OPTIONS)["id"], "circular" in variations, report)
    return report


def _compare_variation(
    name: str, metric: Metric, originals: pl.DataFrame, varied: pl.DataFrame
) -> tuple[dict[str, Any], list[Cell]]:
    """Return the entry in summary.json and the table cells, from answers whose rows correspond."""
    all_units = compute_units(metric, originals)
    original_units, varied_units = align_units([all_units, compute_units(metric, varied)])
    if original_units["group"].n_unique() < all_units["group"].n_unique():  # the other groups make another metric
        original_units, varied_units = original_units.clear(), varied_units.clear()
    original_estimate = estimate_metric(metric, original_units)
    varied_estimate = estimate_metric(metric, varied_units)
    difference, p_value, _ = compute_difference(metric, varied_units, original_units)
    if difference.interval and name == "circular" and metric.uses_only_scores:
        # The original answer is one of the rotations, so the worst one cannot be better.
        difference = Estimate(
            difference.value, (difference.interval[0], min(difference.interval[1], 0.0)), difference.digits
        )
    has_error = (originals["status"] == "error") | (varied["status"] == "error")
    incomplete_count = originals[metric.unit_column].filter(has_error).drop_nulls().n_unique()
    result = {
        "accuracy": varied_estimate.value,
        "interval": varied_estimate.interval,
        "plain": original_estimate.value,
        "plain_interval": original_estimate.interval,
        "difference": difference.value,
        "difference_interval": difference.interval,
        "p_value": p_value,
        "questions": original_units.height,
        "incomplete": incomplete_count,
    }
    estimates = (original_estimate, varied_estimate, difference)
    return result, [original_units.height, *estimates, format_p_value(p_value), incomplete_count]


def _build_table(key: str, metric: Metric, rows: list[list[Cell]]) -> ResultTable:
    title = {"questions": "Variations", "chains": "Variations: full chains"}.get(key, f"Variations: {key}")
    unit_name = "Questions" if metric.unit_column == "id" else f"{metric.unit_column.capitalize()}s"
    columns = ["Variation", unit_name, "Original", "Varied", "Difference", "p"]
    if any(row[-1] for row in rows):
        note = "An incomplete pair lacks a score, and counts on neither side."
        return ResultTable(title, [*columns, "Incomplete"], rows, note)
    return ResultTable(title, columns, [row[:-1] for row in rows])


def _report_unrotated(ids: pl.Series, has_rotations: bool, report: MetricReport) -> None:
    if len(ids):
        report.metrics["unrotated"] = {"questions": len(ids), "ids": ids.head(_MAX_LISTED_IDS).to_list()}
        examples = format_list(ids.to_list(), 5)
        report.notes.append(f"Choice questions that were not rotated, and count as written: {len(ids):,} ({examples}).")
    elif not has_rotations:
        report.notes.append("--circular changes nothing here: no question has options.")
