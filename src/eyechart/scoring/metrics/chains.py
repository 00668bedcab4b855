"""Chains of questions of any depth: the accuracy of each level and of full chains, and where chains first fail."""

import polars as pl
from msgspec import Struct, to_builtins

from eyechart.dataframes import add_tag_columns
from eyechart.estimates import AccuracyStatistics, Cell, MetricReport, ResultTable
from eyechart.scoring.metrics.accuracy import compute_accuracy_by

BREAKDOWN_TAGS = ("task", "aspect")
_MAX_LEVEL_COLUMNS = 6


class _ChainStatistics(Struct):
    chains: AccuracyStatistics  # `errors` counts the incomplete ones
    levels: dict[str, AccuracyStatistics] = {}
    first_failing_level: dict[str, int] = {}


def compute_chain_metrics(answers: pl.DataFrame) -> MetricReport:
    """Return the chain metrics of the answers to the original questions. Rows outside any chain are ignored."""
    steps = _select_steps(answers)
    if steps.is_empty():
        return MetricReport()
    chains = _aggregate_chains(steps)
    levels = steps.sort("step", "level")["level"].unique(maintain_order=True).to_list()
    (overall,) = _compute_statistics(steps, chains, pl.lit("")).values()

    report = MetricReport(tables=[_build_level_table(overall, levels)])
    report.add_estimate("chain_accuracy", overall.chains.estimate)
    for level in levels:
        report.add_estimate(f"level_{level}_accuracy", overall.levels[level].estimate)
    report.metrics |= {
        "chains": overall.chains.questions,
        "incomplete_chains": overall.chains.errors,
        "first_failing_level": {level: overall.first_failing_level.get(level, 0) for level in levels},
    }
    steps, chains = add_tag_columns(steps, *BREAKDOWN_TAGS), add_tag_columns(chains, *BREAKDOWN_TAGS)
    for tag in BREAKDOWN_TAGS:
        # A tag that changes along a chain describes its steps, not the chain.
        if steps.select((pl.col(f"tag:{tag}").n_unique().over("chain") > 1).any()).item():
            continue
        if statistics_by_value := _compute_statistics(steps, chains, pl.col(f"tag:{tag}")):
            report.metrics[f"chains_by_{tag}"] = to_builtins(statistics_by_value)
            if len(statistics_by_value) > 1:
                report.tables.append(_build_tag_table(tag, statistics_by_value, levels))
    if overall.chains.errors:
        report.notes.append(
            f"Incomplete chains: {overall.chains.errors:,} of {overall.chains.questions:,}. "
            "Each has a step without a score, and counts as neither correct nor wrong."
        )
    return report


def _select_steps(answers: pl.DataFrame) -> pl.DataFrame:
    """Levels are named by the `level` tag if it distinguishes the steps of every chain, and else numbered from 1."""
    steps = answers.select("chain", "step", "status", "score", "cluster", "tags").drop_nulls("chain").sort("step")
    steps = add_tag_columns(steps, "level").rename({"tag:level": "level"})
    if steps["level"].has_nulls() or steps.select("chain", "level").is_duplicated().any():
        return steps.with_columns(level=(pl.col("step") + 1).cast(pl.String))
    return steps


def _aggregate_chains(steps: pl.DataFrame) -> pl.DataFrame:
    """Return each chain's lowest `score`, the `status` and level of its first failing step, and its first `tags`.

    A chain with an `error` or `ungraded` step has that status and no score, even if another step is wrong:
    counting it only when it fails would lower the accuracy.
    """
    status = pl.col("status")
    is_failure = status.is_in(["wrong", "unreadable"])
    chains = steps.group_by("chain").agg(
        pl.col("cluster", "tags").first(),
        pl.col("score").min(),
        has_error=(status == "error").any(),
        has_ungraded=(status == "ungraded").any(),
        failure=status.filter(is_failure).first(),
        first_failing_level=pl.col("level").filter(is_failure).first(),
    )
    unscored_status = pl.when("has_error").then(pl.lit("error")).when("has_ungraded").then(pl.lit("ungraded"))
    return chains.sort("chain").select(
        "cluster",
        "tags",
        pl.when(unscored_status.is_null()).then(pl.col("score", "first_failing_level")),
        status=pl.coalesce(unscored_status, "failure", pl.lit("correct")),
    )


def _compute_statistics(steps: pl.DataFrame, chains: pl.DataFrame, group: pl.Expr) -> dict[str, _ChainStatistics]:
    steps, chains = (rows.with_columns(group=group).drop_nulls("group") for rows in (steps, chains))
    results = {
        name: _ChainStatistics(statistics) for (name,), statistics in compute_accuracy_by(chains, "group").items()
    }
    for (name, level), statistics in compute_accuracy_by(steps, "group", "level").items():
        results[name].levels[level] = statistics
    failures = chains.drop_nulls("first_failing_level").group_by("group", "first_failing_level").len()
    for name, level, count in failures.sort("first_failing_level").iter_rows():
        results[name].first_failing_level[level] = count
    return results


def _build_level_table(overall: _ChainStatistics, levels: list[str]) -> ResultTable:
    failed_count = overall.chains.wrong + overall.chains.unreadable

    def build_row(name: str, statistics: AccuracyStatistics, failure_count: int) -> list[Cell]:
        percentage = 100 * failure_count / failed_count if failed_count else None
        return [name, statistics.questions, statistics.estimate, failure_count, percentage]

    rows = [build_row(level, overall.levels[level], overall.first_failing_level.get(level, 0)) for level in levels]
    rows.append(build_row("Full chain", overall.chains, failed_count))
    columns = ["Level", "Count", "Accuracy", "First failures", "% of failed chains"]
    return ResultTable("Chains by level", columns, rows, "A full chain is correct at every level.")


def _build_tag_table(tag: str, statistics_by_value: dict[str, _ChainStatistics], levels: list[str]) -> ResultTable:
    levels = levels if len(levels) <= _MAX_LEVEL_COLUMNS else []
    columns = [tag.capitalize(), "Chains", *(f"Level {level}" for level in levels), "Full chain"]
    table = ResultTable(f"Chains by {tag}", columns, [])
    for value, statistics in statistics_by_value.items():
        estimates = [statistics.levels[level].estimate if level in statistics.levels else None for level in levels]
        table.rows.append([value, statistics.chains.questions, *estimates, statistics.chains.estimate])
    return table
