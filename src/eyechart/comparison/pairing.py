"""Keys that are equal where two runs asked the same question. They depend on neither ids nor file locations."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from eyechart.benchmarks.base import ScoredRun
from eyechart.dataframes import IS_GRADED, IS_ORIGINAL
from eyechart.files import compute_file_digest
from eyechart.scoring.clusters import compute_content_clusters

_SEPARATOR = "\x1f"
_MAX_PATH_COMPONENTS = 4


@dataclass(frozen=True)
class KeyedRun:
    """A run with a row for each original question.

    The columns are `row` (the index in the answers), `key`, the hashes `text`, `wording` and `cluster`,
    `is_paired_by_name`, and `is_correct`, which is null without a score.
    """

    run: ScoredRun
    rows: pl.DataFrame


def compute_pairing_keys(runs: Sequence[ScoredRun]) -> list[KeyedRun]:
    frames = [_hash_questions(run.answers) for run in runs]
    if any(frame["is_paired_by_name"].any() for frame in frames):
        frames = _match_images_by_name(frames)
    # If a run has a question twice, the first pairs with the first and the second with the second.
    key = pl.struct("content", repeat=pl.col("row").rank("ordinal").over("content")).hash()
    return [
        KeyedRun(run, frame.with_columns(key=key).drop("images", "content"))
        for run, frame in zip(runs, frames, strict=True)
    ]


def group_by_shared_questions(runs: Sequence[KeyedRun]) -> list[list[KeyedRun]]:
    """Return the connected components of the runs, linked by shared questions, in the order of `runs`."""
    groups: list[list[int]] = []
    for index, run in enumerate(runs):
        keys = run.rows["key"].implode()
        linked_groups = [group for group in groups if any(runs[other].rows["key"].is_in(keys).any() for other in group)]
        merged_group = sorted([index, *(other for group in linked_groups for other in group)])
        groups = [merged_group, *(group for group in groups if group not in linked_groups)]
    return [[runs[index] for index in group] for group in sorted(groups)]


def _hash_questions(answers: pl.DataFrame) -> pl.DataFrame:
    prompt, digests = pl.col("prompt"), pl.col("image_digests")
    if (answers["lead"] != "").any():
        prompt = prompt.str.strip_prefix(pl.col("lead"))
    # A reader that adds instructions keeps the bare question, which is all that result files contain.
    question = prompt
    if answers["extra"].str.contains('"question":', literal=True).any():  # many times faster than parsing in vain
        question = pl.coalesce(pl.col("extra").str.json_path_match("$.question"), prompt)
    text = pl.struct(
        "gold",
        question=question,
        options=pl.col("options").list.join(_SEPARATOR),
        protocol=pl.when(kind="label").then("format"),  # classification and retrieval of one image are different
    ).hash()
    lacks_digests = digests.list.len() != pl.col("images").list.len()
    answers = answers.with_columns(image_digests=_get_image_digests(answers))
    return (
        answers.with_columns(compute_content_clusters(answers))
        .lazy()
        .with_row_index("row")
        .filter(IS_ORIGINAL)
        .select(
            "row",
            "images",
            text=text,
            content=pl.when(~lacks_digests).then(pl.struct(text=text, images=digests.list.join(_SEPARATOR)).hash()),
            is_paired_by_name=lacks_digests,
            wording=pl.struct("system", prompt=prompt).hash(),
            cluster="cluster",
            is_correct=pl.when(IS_GRADED).then(pl.col("status") == "correct"),
        )
        .collect()
    )


def _get_image_digests(answers: pl.DataFrame) -> pl.Expr:
    """Return the digests that the run recorded, or else those of the files that still exist."""
    images, recorded_digests = pl.col("images"), pl.col("image_digests")
    lacks_digests = recorded_digests.list.len() != images.list.len()
    paths = answers.select(images.filter(lacks_digests, IS_ORIGINAL).explode().drop_nulls().unique())["images"]
    digests = {}
    for path in filter(os.path.isfile, filter(os.path.isabs, paths)):
        with suppress(OSError):
            digests[path] = compute_file_digest(path)
    if not digests:
        return recorded_digests
    computed_digests = images.list.eval(pl.element().replace_strict(digests, default=None)).list.drop_nulls()
    return pl.when(lacks_digests).then(computed_digests).otherwise(recorded_digests)


def _match_images_by_name(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Give a question without image digests the `content` of the one with the same text and file names."""

    def get_suffix(path: pl.Expr, component_count: int) -> pl.Expr:
        return path.str.replace_all("\\", "/", literal=True).str.split("/").list.tail(component_count).list.join("/")

    # The shortest suffix that is unique within each run is the likeliest to be unchanged by a move.
    path_frames = [frame.select(pl.col("images").explode().drop_nulls().unique()) for frame in frames]
    for component_count in range(1, _MAX_PATH_COMPONENTS + 1):
        is_unique = get_suffix(pl.col("images"), component_count).n_unique() == pl.len()
        if all(paths.select(is_unique).item() for paths in path_frames):
            break
    names = pl.col("images").list.eval(get_suffix(pl.element(), component_count)).list.join(_SEPARATOR)
    frames = [frame.with_columns(name_key=pl.struct("text", names=names).hash()) for frame in frames]
    contents = pl.concat(frame.select("name_key", matched_content="content") for frame in frames).drop_nulls()
    unambiguous_contents = contents.unique().unique("name_key", keep="none")
    return [
        frame.join(unambiguous_contents, on="name_key", how="left", maintain_order="left")
        .with_columns(content=pl.coalesce("content", "matched_content", "name_key"))
        .drop("name_key", "matched_content")
        for frame in frames
    ]
