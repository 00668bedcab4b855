"""Differences between runs, apart from their replies."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import polars as pl

from eyechart.benchmarks.base import ScoredRun
from eyechart.comparison.pairing import KeyedRun
from eyechart.errors import format_list


def find_setting_differences(runs: Sequence[ScoredRun]) -> dict[str, dict[str, Any]]:
    """Return each run's value of each setting that differs. A run that does not record a setting is ignored for it."""
    values_by_setting: dict[str, dict[str, Any]] = {}
    for run in runs:
        for name, value in (run.settings or {}).items():
            values_by_setting.setdefault(name, {})[run.name] = value
    if len({run.summary.model for run in runs}) == len(runs):
        values_by_setting.pop("revision", None)  # different models have different revisions
    return {
        name: values
        for name, values in values_by_setting.items()
        if any(value != next(iter(values.values())) for value in values.values())
    }


def iter_run_warnings(keyed_run: KeyedRun) -> Iterator[str]:
    run = keyed_run.run
    if error_count := (run.answers["status"] == "error").sum():
        counts = f"{error_count:,} of {run.answers.height:,}"
        yield f"{run.name} is incomplete: {counts} questions have no score, and count on neither side."
    if sample := run.summary.sample:
        yield f"{run.name} is a sample: {sample.clusters:,} of {sample.of:,} images, seed {sample.seed}."
    if run.settings is None:
        yield f"{run.name} records no settings, so they cannot be compared."
    if count := keyed_run.rows["is_paired_by_name"].sum():
        yield f"{run.name} has {count:,} questions whose images are not available; those pair by file name."


def iter_pair_warnings(first: KeyedRun, second: KeyedRun) -> Iterator[str]:
    names = f"{first.run.name} and {second.run.name}"
    shared_rows = first.rows.select("key", "wording").join(second.rows.select("key", "wording"), on="key")
    if shared_rows.height < max(first.rows.height, second.rows.height):
        sentences = _describe_unshared_questions(first, second, shared_rows)
        yield " ".join([f"The questions differ: {names} share {shared_rows.height:,}.", *sentences])
    if count := (shared_rows["wording"] != shared_rows["wording_right"]).sum():
        yield f"The wording differs: {names} have other instructions around {count:,} shared questions."
    first_scorers, second_scorers = _list_scorers(first.run), _list_scorers(second.run)
    if first_scorers != second_scorers:
        yield f"The scorers differ: {names} were scored by {first_scorers} and by {second_scorers}."


def _describe_unshared_questions(first: KeyedRun, second: KeyedRun, shared_rows: pl.DataFrame) -> Iterator[str]:
    frames = []
    for keyed_run in (first, second):
        rows = keyed_run.rows.join(shared_rows, on="key", how="anti", maintain_order="left")
        ids = keyed_run.run.answers["id"].gather(rows["row"])
        frames.append(rows.select("text", id=ids))
        if rows.height:
            yield f"Only in {keyed_run.run.name}: {rows.height:,} ({format_list(ids.to_list(), 3)})."
    # An id never makes a pair, but it does indicate a question that was edited.
    edited_rows = frames[0].join(frames[1], on="id")
    same_text_count = (edited_rows["text"] == edited_rows["text_right"]).sum()
    if same_text_count:
        yield f"Same id but other images: {same_text_count:,}."
    if edited_rows.height > same_text_count:
        yield f"Same id but another prompt, options or gold: {edited_rows.height - same_text_count:,}."


def _list_scorers(run: ScoredRun) -> str:
    identities = (benchmark.get_scorer_identity() for benchmark in run.benchmarks.values())
    return ", ".join(sorted({msgspec.json.encode(identity).decode() for identity in identities}))
