"""The scores that HVCU-Bench's authors published (VCU-Bridge; `Chime316/HVCU-Bench`, CC BY 4.0), beside the user's.

published.csv has a row for each mode and model: each task's accuracy by level and for the full chain, in percent.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from eyechart.benchmarks.base import PublishedResults, ScoredRun
from eyechart.benchmarks.hvcu.questions import TASKS
from eyechart.benchmarks.reporting import (
    COMMON_PROTOCOL_DIFFERENCES,
    build_heat_map,
    get_published_row_name,
    iter_protocol_differences,
    read_published_rows,
)
from eyechart.charts import Chart
from eyechart.estimates import Estimate

LEVEL_NAMES = {"1": "perception", "2": "bridge", "3": "connotation"}
_CHAIN_COUNTS = dict(zip(TASKS, (400, 350, 300), strict=True))


def compare_with_published(runs: Sequence[ScoredRun]) -> Iterator[PublishedResults]:
    for mode in ("independent", "context"):
        if mode_runs := [run for run in runs if _list_tasks(run) and _get_mode(run) in (mode, None)]:
            yield _compare_in_mode(mode_runs, mode)


def _compare_in_mode(runs: Sequence[ScoredRun], mode: str) -> PublishedResults:
    tasks = [task for task in TASKS if any(task in _list_tasks(run) for run in runs)]
    scores: dict[str, Estimate] = {}
    cells: dict[str, dict[str, Estimate]] = {}
    differences = list(COMMON_PROTOCOL_DIFFERENCES)
    for run in runs:
        statistics = run.summary.metrics["chains_by_task"]
        name = get_published_row_name(run)
        if sorted(statistics) == sorted(tasks):
            scores[name] = run.summary.primary_estimate
        cells[name] = {}
        for task in _list_tasks(run):
            entries = [
                *(statistics[task]["levels"].get(level, {}) for level in LEVEL_NAMES),
                statistics[task]["chains"],
            ]
            for heading, entry in zip(_list_headings(task), entries, strict=True):
                cells[name][heading] = Estimate(entry.get("accuracy"))
        chain_count = sum(statistics[task]["chains"]["questions"] for task in _list_tasks(run))
        differences += iter_protocol_differences(run, chain_count, sum(_CHAIN_COUNTS[task] for task in tasks), "chains")
        if _get_mode(run) is None:
            differences.append(f"{run.name} does not record its mode, so it is shown for both.")

    published_names = []
    for row in read_published_rows(__package__):
        if row["mode"] == mode:
            name = f"{row['model']} {row['size']}".strip()
            published_names.append(name)
            headings = [heading for task in tasks for heading in _list_headings(task)]
            values = {heading: float(row[heading.lower().replace(" ", "_")]) for heading in headings}
            cells[name] = {heading: Estimate(value) for heading, value in values.items()}
            scores[name] = Estimate(fmean(values[_list_headings(task)[-1]] for task in tasks))
    scores = dict(sorted(scores.items(), key=lambda item: -(item[1].value or 0)))
    scope = ("the task", "these two tasks, computed from the published figures", "the three tasks")[len(tasks) - 1]
    note = f"The mean of full-chain accuracy over {scope}."
    heat_map = build_heat_map(
        "By task and level", {name: cells[name] for name in [*scores, *cells]}, published_names, 2
    )
    bars = Chart("bars", "Score", {"": scores}, note, muted=published_names, annotations=heat_map.annotations, digits=2)
    credit = "the authors of HVCU-Bench (VCU-Bridge)"
    return PublishedResults(f"HVCU-Bench, {mode} mode", credit, [bars, heat_map], differences)


def _list_headings(task: str) -> list[str]:
    return [f"{task.split('-')[0]} {name}" for name in (*LEVEL_NAMES.values(), "full")]


def _list_tasks(run: ScoredRun) -> list[str]:
    return [task for task in TASKS if task in run.summary.metrics.get("chains_by_task", ())]


def _get_mode(run: ScoredRun) -> str | None:
    if (run.settings or {}).get("context_mode") or run.answers["history"].list.len().max():
        return "context"
    return None if run.settings is None else "independent"
