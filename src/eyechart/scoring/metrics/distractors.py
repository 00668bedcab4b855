"""How often the model picks each kind of distractor."""

from collections.abc import Sequence

import polars as pl

from eyechart.dataframes import IS_GRADED, IS_ORIGINAL
from eyechart.estimates import Estimate, MetricReport, ResultTable
from eyechart.stats.intervals import compute_means
from eyechart.types import LETTERS

OPTION_ROLES_KEY = "option_roles"  # in a question's file and in its `extra`: the role of each option, in order
_NOTE = "Of the times that such an option was offered. A random guess picks each one as often as the gold."


def make_roles_extra(roles: Sequence[str]) -> dict[str, Sequence[str]]:
    return {OPTION_ROLES_KEY: roles} if roles else {}


def compute_distractor_metrics(answers: pl.DataFrame) -> MetricReport:
    has_roles = answers["extra"].str.contains(f'"{OPTION_ROLES_KEY}"', literal=True)
    if not has_roles.any():
        return MetricReport()
    extra = pl.col("extra").str.json_decode(pl.Struct({OPTION_ROLES_KEY: pl.List(pl.String)}))
    letter = pl.col("index").replace_strict(dict(enumerate(LETTERS)), default=None, return_dtype=pl.String)
    distractors = (
        answers.lazy()
        .filter(has_roles, IS_ORIGINAL, IS_GRADED, kind="choice")
        .with_columns(role=extra.struct.field(OPTION_ROLES_KEY), index=pl.int_ranges(pl.col("options").list.len()))
        .filter(pl.col("role").list.len() == pl.col("index").list.len())
        .explode("role", "index")
        .filter(letter != pl.col("gold"), pl.col("role").is_not_null())
        .select("cluster", "role", value=letter.eq_missing(pl.col("prediction")))
        .collect()
    )
    if distractors.is_empty():
        return MetricReport()
    means = compute_means(distractors, ["role"], picked=pl.col("value")).sort(
        "mean", descending=True, maintain_order=True
    )
    table = ResultTable("Distractors by role", ["Role", "Picked, % [95% interval]", "Picked", "Offered"], [], _NOTE)
    metrics = {}
    for role, offered_count, picked_count, mean, low, high in means.iter_rows():
        table.rows.append([role, Estimate(mean, (low, high)), picked_count, offered_count])
        metrics[role] = {"picked": mean, "interval": (low, high), "offered": offered_count}
    return MetricReport(metrics={"distractors": metrics}, tables=[table])
