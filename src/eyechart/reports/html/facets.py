"""Facets: the (name, value) pairs by which the gallery is filtered. Cards have them, and charts link to them.

A filter keeps the cards that have, for each name in it, at least one of its values. The page displays a name without
its prefix, such as `tag:`.
"""

from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import urlencode

import polars as pl
from markupsafe import Markup, escape

from eyechart.benchmarks.base import ScoredRun
from eyechart.charts import Facet
from eyechart.dataframes import GRADED_STATUSES, IS_ORIGINAL, add_tag_columns
from eyechart.reports.comparison import get_answer_text
from eyechart.reports.html.cards import group_variations
from eyechart.reports.html.text import format_label
from eyechart.types import Answer

NO_FAILURE = "none"  # the value of `first failing level` in a full chain
_MAX_TAGS = 40


def format_link(facets: Iterable[Facet]) -> Markup:
    """Return the `href` of the gallery with this filter."""
    return escape("#gallery?" + urlencode(format_facets(facets), safe=":"))


def format_facets(facets: Iterable[Facet]) -> list[Facet]:
    return [(format_label(name), format_label(value)) for name, value in dict.fromkeys(facets)]


def get_facet_name(name: str, run: ScoredRun, is_comparison: bool) -> str:
    return f"{name} in {run.name}" if is_comparison else name


def select_confusions(answers: pl.DataFrame) -> pl.LazyFrame:
    """Return the `id` and `confusion` of each wrong answer to an original question, except for yes/no questions."""
    rows = answers.lazy().filter(IS_ORIGINAL, pl.col("kind") != "yesno", status="wrong")
    gold, prediction = (get_answer_text(answers, name).replace("", None) for name in ("gold", "prediction"))
    return rows.select("id", confusion=gold + " → " + prediction).drop_nulls()


def compute_run_facets(run: ScoredRun, answers: pl.DataFrame) -> dict[str, list[Facet]]:
    """Return, by id, those facets of the run's original `answers` that depend on the reply or on other rows."""
    frames = [select_confusions(answers).collect()]
    if levels := run.summary.metrics.get("first_failing_level"):
        frames.append(_select_failing_levels(run.answers, answers, list(levels)))
    frames.append(answers.filter(kind="choice").select("id", pl.col("prediction").alias("chosen position")))
    facets: dict[str, list[Facet]] = {}
    for frame in frames:
        for answer_id, value in frame.drop_nulls().iter_rows():
            facets.setdefault(answer_id, []).append((frame.columns[1], value))
    return facets


def iter_answer_facets(run: ScoredRun, answer: Answer, varied_answers: Sequence[Answer]) -> Iterator[Facet]:
    """Yield the facets of the question, and its status under each variation."""
    # The names are those of the summary's groups, in which a tag called `kind` or `file` has a prefix.
    yield "tag:kind", answer.kind
    if answer.file:
        yield "tag:file", answer.file
    for name, value in list(answer.tags.items())[:_MAX_TAGS]:
        yield f"tag:tag:{name}" if f"tag:{name}" in run.summary.groups else f"tag:{name}", value
    if answer.kind == "label" and answer.gold and "class" not in answer.tags:
        yield "tag:class", answer.gold
    statuses = {name: status for name, (status, _) in group_variations(answer, varied_answers).items()}
    if "circular" in statuses:
        yield "rotated", "yes"
    for name in run.summary.metrics.get("variations", ()):
        # A question that was not rotated counts with its one order of options.
        unrotated_name = name.removesuffix("circular").removesuffix("+")
        if status := statuses.get(name) or statuses.get(unrotated_name) or (not unrotated_name and answer.status):
            yield f"variation:{name}", status
    if "variations" in run.summary.metrics:
        yield "variation:original", answer.status


def _select_failing_levels(all_answers: pl.DataFrame, answers: pl.DataFrame, levels: list[str]) -> pl.DataFrame:
    steps = all_answers.filter(IS_ORIGINAL, pl.col("chain").is_in(answers["chain"].implode()))
    steps = add_tag_columns(steps.select("chain", "step", "status", "tags"), "level").sort("step")
    is_named = steps["tag:level"].is_in(levels).fill_null(False).all()
    level = pl.col("tag:level") if is_named else (pl.col("step") + 1).cast(pl.String)
    first_failure = level.filter(pl.col("status") != "correct").first().fill_null(NO_FAILURE)
    is_scored = pl.col("status").is_in(GRADED_STATUSES).all()
    chains = steps.group_by("chain").agg(pl.when(is_scored).then(first_failure).alias("first failing level"))
    return answers.select("id", "chain").join(chains, on="chain").drop("chain")
