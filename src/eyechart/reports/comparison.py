"""A comparison as the tables and sentences that the terminal, the notebook and the report share."""

import msgspec
import polars as pl
from rich.console import Group, RenderableType

from eyechart.benchmarks.reporting import add_badges
from eyechart.comparison.results import Comparison, Disagreement, PairwiseDifference
from eyechart.dataframes import get_option_text
from eyechart.estimates import PERCENT_RANGE, Cell, Estimate, ResultTable, format_p_value
from eyechart.reports.terminal import escape_terminal_text, format_metric_name, format_number, render_table
from eyechart.stats.multiple_comparisons import Ranking
from eyechart.types import LETTERS

_MAX_EXAMPLE_COUNT = 8
_MAX_EXAMPLE_LENGTH = 50


def build_comparison_tables(comparison: Comparison) -> list[ResultTable]:
    tables = [_build_leaderboard_table(comparison), _build_difference_table(comparison)]
    if comparison.ranking:
        tables += _build_ranking_tables(comparison, comparison.ranking)
    tables += [_build_disagreement_table(comparison), _build_settings_table(comparison)]
    return [table for table in tables if table.rows]


def render_comparison(comparison: Comparison) -> RenderableType:
    tables = build_comparison_tables(comparison)
    if len(comparison.disagreements) == 1 and comparison.disagreements[0].rows.height:
        tables.append(_build_example_table(comparison, comparison.disagreements[0]))
    conclusions = [escape_terminal_text(line, "bold") for line in format_verdicts(comparison)]
    notes = map(escape_terminal_text, comparison.notes)
    return Group(*conclusions, *(render_table(table, None) for table in tables), "", *notes)


def get_display_names(comparison: Comparison) -> dict[str, str]:
    return {row.run: add_badges(row.run, row.complete, row.sample) for row in comparison.leaderboard}


def format_verdicts(comparison: Comparison) -> list[str]:
    """Return, for each benchmark, a sentence on its two best runs and a sentence with their paired difference."""
    names = get_display_names(comparison)
    benchmark_count = len(comparison.benchmarks)
    lines = [f"{len(names):,} runs on {benchmark_count:,} benchmarks"] if benchmark_count > 1 else []
    for number in range(1, benchmark_count + 1):
        top_rows = [row for row in comparison.leaderboard if row.benchmark == number and row.rank][:2]
        for pair in comparison.differences:
            if {pair.first, pair.second} == {row.run for row in top_rows} and pair.measure == top_rows[0].headline:
                lines += _format_verdict(pair, names, f" on benchmark {number}" if benchmark_count > 1 else "")
    return lines or [f"{len(names):,} runs, with no answered question common to all"]


def list_disagreements(comparison: Comparison, pair: Disagreement, max_rows: int | None = None) -> pl.DataFrame:
    """Return each question that exactly one run of `pair` answered correctly, with both answers."""
    answers = {keyed.run.name: keyed.run.answers for group in comparison.benchmarks for keyed in group}
    indices = pair.rows.slice(0, max_rows)
    rows = answers[pair.first][indices["first"]]
    gold_text = pl.coalesce(get_answer_text(rows, "gold"), "gold")
    rows = rows.select("id", "images", "prompt", "options", "gold", gold_text=gold_text)
    for side, name in (("first", pair.first), ("second", pair.second)):
        side_answers = answers[name].select("id", "reply", "prediction", "status")[indices[side]]
        rows = rows.with_columns(pl.lit(name).alias(side), *side_answers.select(pl.all().name.prefix(f"{side}_")))
    return rows.drop("first_id")


def get_answer_text(answers: pl.DataFrame, column: str) -> pl.Expr:
    """Return `gold` or `prediction` with the options' texts in place of letters, or null if the options are images."""
    text = pl.when(kind="choice").then(get_option_text(column)).otherwise(column)
    if not (answers["kind"] == "multiselect").any():
        return text
    letters = pl.when(kind="multiselect").then(column).fill_null("").str.extract_all("[A-Z]")
    indices = letters.list.eval(pl.element().replace_strict(list(LETTERS), range(len(LETTERS))))
    options = pl.col("options").list.gather(indices, null_on_oob=True).list.filter(pl.element() != "")
    return pl.when(kind="multiselect").then(options.list.sort().list.join(" + ").replace("", None)).otherwise(text)


def format_setting(value: object) -> str:
    if value is None or value in ([], {}):
        return "not set"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _format_verdict(pair: PairwiseDifference, names: dict[str, str], suffix: str) -> list[str]:
    higher, lower = pair.first, pair.second
    low, high = pair.interval
    if pair.difference < 0:
        higher, lower = lower, higher
        low, high = 0 - high, 0 - low  # negation would print a zero as -0.0
    estimate = Estimate.from_range(abs(pair.difference), (low, high), pair.value_range)
    claim = f"{higher} is better than {lower}" if pair.better else f"{higher} and {lower} do not differ significantly"
    return [
        f"{claim}{suffix}.",
        f"{names[higher]} − {names[lower]}: {format_number(estimate.value, estimate)} points of "
        f"{format_metric_name(pair.measure, pair.value_range)} over {pair.pairs:,} pairs (95% interval "
        f"{format_number(low, estimate)} to {format_number(high, estimate)}; "
        f"Holm-adjusted p {format_p_value(pair.adjusted_p_value)}).",
    ]


def _build_leaderboard_table(comparison: Comparison) -> ResultTable:
    rows = comparison.leaderboard
    names = get_display_names(comparison)
    columns: dict[str, list[Cell]] = {
        "Benchmark": [row.benchmark for row in rows],
        "Rank": [row.rank for row in rows],
        "Run": [names[row.run] for row in rows],
        "Metric": [format_metric_name(row.headline, row.value_range) for row in rows],
        "Score [95% interval]": [Estimate.from_range(row.score, row.interval, row.value_range) for row in rows],
        "On shared": [Estimate.from_range(row.shared_score, None, row.value_range) for row in rows],
        "Questions": [row.questions for row in rows],
        "Unreadable": [row.unreadable for row in rows],
        "Errors": [row.errors for row in rows],
    }
    note = "Ranks use the questions that all of a benchmark's runs answered."
    if len(comparison.benchmarks) == 1:
        del columns["Benchmark"]
    if all(row.shared_score is None or abs(row.shared_score - (row.score or 0)) <= 1e-6 for row in rows):
        del columns["On shared"]
        note = ""
    return ResultTable("Leaderboard", list(columns), [list(row) for row in zip(*columns.values(), strict=True)], note)


def _build_difference_table(comparison: Comparison) -> ResultTable:
    names = get_display_names(comparison)
    rows: list[list[Cell]] = []
    for pair in comparison.differences:
        labels = [names[pair.first], names[pair.second], format_metric_name(pair.measure, pair.value_range)]
        scores = [Estimate.from_range(score, None, pair.value_range) for score in (pair.first_score, pair.second_score)]
        difference = Estimate.from_range(pair.difference, pair.interval, pair.value_range)
        p_values = [format_p_value(pair.p_value), format_p_value(pair.adjusted_p_value)]
        winner = {pair.first: "first", pair.second: "second"}.get(pair.better or "", "not significant")
        rows.append([*labels, pair.pairs, *scores, difference, *p_values, winner])
    columns = ["Metric", "Pairs", "First", "Second", "Difference", "p", "Holm p", "Better"]
    note = (
        "First minus second, in points, on the questions that both runs answered. The Holm p-value is adjusted for "
        f"the number of comparisons ({len(rows):,}) and is significant below 0.05. The 95% intervals are not adjusted."
    )
    if any(pair.value_range != PERCENT_RANGE for pair in comparison.differences):
        note += " Rows without a range are in percent."
    if len(names) == 2 and rows:
        return ResultTable(f"Paired differences: {rows[0][0]} − {rows[0][1]}", columns, [row[2:] for row in rows], note)
    return ResultTable("Paired differences", ["First run", "Second run", *columns], rows, note)


def _build_ranking_tables(comparison: Comparison, ranking: Ranking) -> list[ResultTable]:
    names = get_display_names(comparison)
    for model in ranking.mean_ranks.keys() - names.keys():  # a model with a run on each benchmark
        runs = [row for row in comparison.leaderboard if row.model == model]
        names[model] = add_badges(model, all(run.complete for run in runs), any(run.sample for run in runs))
    note = f"With two models Friedman's test is the sign test: p = {format_p_value(ranking.p_value)}."
    if ranking.critical_difference is not None:
        note = f"Friedman's χ² = {ranking.statistic:.2f}, p = {format_p_value(ranking.p_value)}. "
        note += f"Nemenyi's critical difference is {ranking.critical_difference:.2f} ranks."
    rank_rows: list[list[Cell]] = []
    for model, rank in ranking.mean_ranks.items():
        worse_models = [pair.worse for pair in ranking.pairs if pair.better == model and pair.significant]
        rank_rows.append([names[model], f"{rank:.2f}", ", ".join(worse_models) or None])
    narrowest_range = min((row.value_range for row in comparison.leaderboard), key=lambda ends: ends[1] - ends[0])
    score_rows: list[list[Cell]] = [
        [dataset, *(Estimate.from_range(score, None, narrowest_range) for score in scores.values())]
        for dataset, scores in ranking.scores.items()
    ]
    rank_columns = ["Model", "Mean rank", "Significantly better than"]
    return [
        ResultTable(f"Ranks across {len(score_rows):,} datasets", rank_columns, rank_rows, note),
        ResultTable("Scores by dataset", ["Dataset", *(names[model] for model in ranking.mean_ranks)], score_rows),
    ]


def _build_disagreement_table(comparison: Comparison) -> ResultTable:
    rows: list[list[Cell]] = [
        [pair.first, pair.second, pair.only_first_right, pair.only_second_right] for pair in comparison.disagreements
    ]
    return ResultTable("Disagreements", ["First run", "Second run", "Only first correct", "Only second correct"], rows)


def _build_settings_table(comparison: Comparison) -> ResultTable:
    runs = list(dict.fromkeys(run for values in comparison.settings.values() for run in values))
    rows: list[list[Cell]] = [
        [name, *(format_setting(values[run]) if run in values else None for run in runs)]
        for name, values in comparison.settings.items()
    ]
    return ResultTable("Settings that differ", ["Setting", *runs], rows)


def _build_example_table(comparison: Comparison, pair: Disagreement) -> ResultTable:
    questions = list_disagreements(comparison, pair, _MAX_EXAMPLE_COUNT)
    replies = (pl.format("{}: {}", f"{side}_status", f"{side}_reply").alias(side) for side in ("first", "second"))
    cells = questions.select("id", "gold_text", *replies)
    cells = cells.select(pl.all().str.replace_all(r"\s+", " ").str.head(_MAX_EXAMPLE_LENGTH))
    title = f"Questions they disagree on: {cells.height} of {pair.rows.height:,}"
    columns = ["Question", "Gold", pair.first, pair.second]
    return ResultTable(title, columns, [list(row) for row in cells.rows()], "--disagreements FILE.csv lists them all.")
