"""ChinaHeritaQA in the report, with the scores that its authors published (arXiv 2606.08959).

published.csv has a row for each language and model: the accuracy on q1 to q7 in percent, or empty if unpublished.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from eyechart.benchmarks.base import PublishedResults, ScoredRun
from eyechart.benchmarks.reporting import (
    COMMON_PROTOCOL_DIFFERENCES,
    build_heat_map,
    get_published_row_name,
    get_series_name,
    iter_protocol_differences,
    read_published_rows,
)
from eyechart.charts import Chart
from eyechart.estimates import Estimate

_LANGUAGE_NAMES = {"cn": "Chinese", "en": "English"}
_QUESTION_COUNTS = {"q1": 2279, "q2": 2279, "q3": 2279, "q4": 1658, "q5": 1989, "q6": 2279, "q7": 1370}
_TASK_NAMES = ("name", "photo", "description", "dynasty", "history", "function", "use")
_TASK_LABELS = {task: f"{task} {name}" for task, name in zip(_QUESTION_COUNTS, _TASK_NAMES, strict=True)}
_PROMPT_DIFFERENCE = "The authors use each model's own prompt and decoding, and mostly ignore EXIF rotation."


def build_charts(runs: Sequence[ScoredRun]) -> Iterator[Chart]:
    series = {}
    for run in runs:
        for language, language_name in _LANGUAGE_NAMES.items():
            if estimates := _get_estimates(run, language):
                series[get_series_name(runs, run, language_name)] = estimates
    filters = {label: [("tag:task", task)] for task, label in _TASK_LABELS.items()}
    yield Chart("bars", "Task by language", series, filters=filters)


def compare_with_published(runs: Sequence[ScoredRun]) -> Iterator[PublishedResults]:
    runs = [run for run in runs if _TASK_LABELS.keys() & _get_results_by_task(run).keys()]
    labels = {
        task: label for task, label in _TASK_LABELS.items() if any(task in _get_results_by_task(run) for run in runs)
    }
    charts = []
    for language, language_name in _LANGUAGE_NAMES.items():
        cells = {
            get_published_row_name(run): {label: estimates.get(label, Estimate(None)) for label in labels.values()}
            for run in runs
            if (estimates := _get_estimates(run, language))
        }
        published_cells = {
            row["model"]: {label: Estimate(float(row[task]) if row[task] else None) for task, label in labels.items()}
            for row in read_published_rows(__package__)
            if row["lang"] == language
        }
        if cells:
            charts.append(build_heat_map(f"In {language_name}", cells | published_cells, list(published_cells)))
    differences = [*COMMON_PROTOCOL_DIFFERENCES, _PROMPT_DIFFERENCE]
    for run in runs:
        language_count = sum(bool(_get_estimates(run, language)) for language in _LANGUAGE_NAMES)
        groups = {task: group for task, group in run.summary.groups["task"].items() if task in _QUESTION_COUNTS}
        question_count = sum(group.questions for group in groups.values())
        published_count = language_count * sum(_QUESTION_COUNTS[task] for task in groups)
        differences += iter_protocol_differences(run, question_count, published_count, "questions")
    if charts:
        yield PublishedResults("ChinaHeritaQA", "the authors of ChinaHeritaQA (arXiv 2606.08959)", charts, differences)


def _get_results_by_task(run: ScoredRun) -> dict[str, dict[str, Any]]:
    return dict(run.summary.metrics.get("languages_by_task", {}))


def _get_estimates(run: ScoredRun, language: str) -> dict[str, Estimate]:
    """Return the run's accuracy in `language`, by the label of the task."""
    results = _get_results_by_task(run).items()
    return {_TASK_LABELS.get(task, task): Estimate(**entry[language]) for task, entry in results if language in entry}
