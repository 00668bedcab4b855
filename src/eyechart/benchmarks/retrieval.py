"""The metrics of retrieval.

An answer's `extra` has `value` (the query's average precision) and `rank` (of its first relevant gallery image;
null if there is none). Under the paper protocol both are over classes, not images.
"""

import polars as pl

from eyechart.benchmarks.base import Benchmark, ReportSpec
from eyechart.benchmarks.probe import analyze_rankings, estimate_top_k, get_metric_prefix
from eyechart.estimates import Estimate, MetricReport
from eyechart.scoring.metrics.base import Metric
from eyechart.stats.intervals import estimate_mean

_AVERAGE_PRECISION = pl.col("extra").str.json_decode(pl.Struct({"value": pl.Float64})).struct.field("value")


def _select_primary_metric(answers: pl.DataFrame) -> Metric:
    prefix = get_metric_prefix(answers)
    return Metric(f"{prefix}map", title="" if prefix else "Mean average precision", value=_AVERAGE_PRECISION)


def _analyze_answers(answers: pl.DataFrame) -> MetricReport:
    is_paper = bool(get_metric_prefix(answers))

    def compute_estimates(rows: pl.DataFrame) -> dict[str, Estimate]:
        recalls = {f"recall_at_{k}": estimate_top_k(rows, k) for k in ((1, 10) if is_paper else (1, 5, 10, 100))}
        return {"map": estimate_mean(rows), **recalls}

    scope = "among their ten neighbors" if is_paper else "in the gallery"
    return analyze_rankings("Retrieval", answers, compute_estimates, f"have no image of their class {scope}")


RETRIEVAL = Benchmark(
    name="retrieval",
    title="Retrieval",
    primary_metric=_select_primary_metric,
    analyze_answers=_analyze_answers,
    report=ReportSpec(highlights={"recall_at_1": "Recall at 1"}),
)
