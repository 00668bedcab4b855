"""Accuracy by task and language, and the gap between the languages on the same questions."""

from typing import Any

import polars as pl
from msgspec import to_builtins

from eyechart.benchmarks.heritage.questions import LANGUAGES
from eyechart.dataframes import IS_GRADED, add_tag_columns
from eyechart.estimates import Cell, MetricReport, ResultTable, format_p_value
from eyechart.scoring.metrics.accuracy import compute_accuracy_by, get_score_values
from eyechart.stats.paired import compute_paired_difference

_GAP_NOTE = "The gap is Chinese minus English, in points, over the questions answered in both."


def analyze_answers(answers: pl.DataFrame) -> MetricReport:
    rows = add_tag_columns(answers.select("id", "status", "score", "cluster", "tags"), "task", "lang")
    rows = rows.rename({"tag:task": "task", "tag:lang": "lang"})
    languages = [language for language in LANGUAGES if language in rows["lang"]]
    is_paired = len(languages) == len(LANGUAGES)
    tasks = rows.sort("task").group_by("task", maintain_order=True)
    results_by_task = {task: _compare_languages(task_rows, is_paired) for (task,), task_rows in tasks}
    overall = _compare_languages(rows, is_paired)

    report = MetricReport(metrics={"languages_by_task": to_builtins(results_by_task)})
    table = ResultTable("Task by language", ["Task", *languages], [])
    report.tables.append(table)
    for language in languages:
        report.add_estimate(f"accuracy_{language}", overall[language])
    if is_paired:
        report.add_estimate("language_gap", overall["gap"])
        report.metrics |= {"language_gap_p": overall["p_value"], "language_pairs": overall["pairs"]}
        table.columns += ["Gap", "p", "Pairs"]
        table.note = _GAP_NOTE
    for name, results in (*results_by_task.items(), ("All", overall)):
        gap: list[Cell] = [results["gap"], format_p_value(results["p_value"]), results["pairs"]] if is_paired else []
        table.rows.append([name, *map(results.get, languages), *gap])
    return report


def _compare_languages(rows: pl.DataFrame, is_paired: bool) -> dict[str, Any]:
    accuracies = compute_accuracy_by(rows, "lang")
    results: dict[str, Any] = {language: statistics.estimate for (language,), statistics in accuracies.items()}
    if is_paired:
        chinese, english = (
            rows.filter(IS_GRADED, lang=language).select(
                pl.col("id").str.strip_suffix(language), "cluster", get_score_values(rows).alias(side)
            )
            for language, side in zip(LANGUAGES, ("first", "second"), strict=True)
        )
        gap = compute_paired_difference(chinese.join(english, on="id", maintain_order="left"))
        results |= {"gap": gap.estimate, "p_value": gap.p_value, "pairs": gap.pair_count}
    return results
