"""HVCU-Bench's score: the unweighted mean over tasks of full-chain accuracy."""

import polars as pl

from eyechart.benchmarks.hvcu.questions import TASKS
from eyechart.estimates import MetricReport, ResultTable
from eyechart.scoring.metrics.base import Metric, estimate_metric

SCORE = Metric("score", title="HVCU-Bench score", unit_column="chain", group_tag="task")


def analyze_answers(answers: pl.DataFrame) -> MetricReport:
    units = SCORE.compute_units(answers)
    score = estimate_metric(SCORE, units)
    task_count = units["group"].n_unique()
    note = "The unweighted mean over tasks of full-chain accuracy."
    report = MetricReport(tables=[ResultTable("HVCU-Bench", ["Tasks", "Score"], [[task_count, score]], note)])
    report.add_estimate(SCORE.name, score)
    if score.value is None:
        report.notes.append("There is no HVCU-Bench score, because a task has no complete chain.")
    elif task_count != len(TASKS):
        report.notes.append(f"Published HVCU-Bench scores are means over three tasks; this has {task_count}.")
    return report
