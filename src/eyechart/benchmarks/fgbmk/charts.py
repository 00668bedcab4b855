"""FG-BMK in the report."""

from collections.abc import Iterator, Sequence

from eyechart.benchmarks.base import ScoredRun
from eyechart.benchmarks.fgbmk.question_source import GRANULARITY
from eyechart.benchmarks.reporting import get_series_name
from eyechart.charts import KIND_NAMES, Chart, parse_accuracy
from eyechart.estimates import Estimate


def build_charts(runs: Sequence[ScoredRun]) -> Iterator[Chart]:
    series_by_dataset: dict[str, dict[str, dict[str, Estimate]]] = {}
    for run in runs:
        for dataset, levels in run.summary.metrics.get(GRANULARITY, {}).items():
            for level, entries in levels.items() if len(levels) > 1 else ():
                series = series_by_dataset.setdefault(dataset, {})
                for kind, entry in entries.items():
                    series.setdefault(get_series_name(runs, run, KIND_NAMES[kind]), {})[level] = parse_accuracy(entry)
    for dataset, series in series_by_dataset.items():
        labels = [level for estimates in series.values() for level in estimates]
        filters = {level: [("tag:dataset", dataset), ("tag:level", level)] for level in labels}
        yield Chart("lines", f"Accuracy by granularity: {dataset}", series, "From coarse to fine.", filters=filters)
