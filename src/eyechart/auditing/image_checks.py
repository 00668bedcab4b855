"""Checks for missing and undecodable images, and for duplicates across labels or splits."""

import os
from collections.abc import Iterator

import polars as pl

from eyechart.auditing.inputs import IMAGE_SCHEMA, AuditInput
from eyechart.auditing.issues import AuditIssue, make_issues
from eyechart.errors import format_list
from eyechart.media.near_duplicates import compute_fingerprints, group_duplicates
from eyechart.storage.reply_store import ReplyStore


class ImageChecker:
    def __init__(self, inputs: AuditInput, *, read_files: bool) -> None:
        usages = pl.concat([_explode_images(inputs.questions), inputs.labeled_images]).unique(maintain_order=True)
        paths = usages["path"].unique(maintain_order=True).to_list()
        existing_paths = list(filter(os.path.isfile, paths)) if read_files else []
        self.image_count = len(paths)
        self.checked_count = len(existing_paths)
        self._is_directory_wrong = read_files and bool(inputs.options.images) and not existing_paths
        exists = pl.col("digest").is_not_null()
        usages = usages.join(_inspect_files(existing_paths), on="path", how="left", maintain_order="left")
        self._usages = usages.with_columns(exists=exists, is_checked=exists.any().over("group"))

    def iter_notes(self) -> Iterator[str]:
        groups = self._usages.filter(~pl.col("is_checked"))["group"].unique(maintain_order=True)
        if len(groups):
            scope = f" of {format_list([f'[{group}]' for group in groups], 3)}" if self.checked_count else ""
            yield f"The images{scope} were not checked. To check them, pass their directory to --images."

    def iter_issues(self) -> Iterator[AuditIssue]:
        missing = self._usages.filter(~pl.col("exists"), pl.col("is_checked") | self._is_directory_wrong)
        missing = missing.select(example=pl.col("path").unique(maintain_order=True))
        yield from make_issues(missing, "fault", "missing_image", "missing images")
        broken = self._usages.drop_nulls("error").unique("path", keep="first", maintain_order=True)
        broken = broken.select(example=pl.format("{}: {}", "path", "error"))
        yield from make_issues(broken, "fault", "broken_image", "images that cannot be decoded")

        # Without the files, equal paths still identify duplicates.
        usages = self._usages.filter(pl.col("error").is_null())
        usages = usages.with_columns(pl.col("digest", "image_id").fill_null(pl.col("path")))
        splits = usages.drop_nulls("split").with_columns(is_train=pl.col("split") == "train", label="split")
        leaks = _find_conflicts(splits, [], "is_train")
        yield from make_issues(leaks, "fault", "train_test_overlap", "images or near duplicates in both train and test")
        yield from _check_labels(usages)


def _inspect_files(paths: list[str]) -> pl.DataFrame:
    """Return each file's `digest`, decoding `error`, and an `image_id` that its near duplicates share."""
    with ReplyStore() as store:
        digests = store.get_file_digests(paths)
    paths_by_digest = {digest: path for path, digest in reversed(digests.items())}
    indices = {digest: index for index, digest in enumerate(paths_by_digest)}
    fingerprints = compute_fingerprints(list(paths_by_digest.values()))
    image_ids = group_duplicates(fingerprints)
    rows = []
    for path, digest in digests.items():
        error = fingerprints.errors.get(indices[digest])
        message = error and error.removeprefix(f"{paths_by_digest[digest]}: ")
        rows.append((path, digest, str(image_ids[indices[digest]]), message))
    return pl.DataFrame(rows, dict.fromkeys(("path", "digest", "image_id", "error"), pl.String), orient="row")


def _explode_images(questions: pl.DataFrame) -> pl.DataFrame:
    """Return a row per question and image. The subject image gets the label, or else the prompt and the answer."""
    images = pl.col("images")
    subject = pl.when("has_image_options").then("answer").when(images.list.len() == 1).then(images.list.first())
    is_subject = pl.col("path") == pl.col("subject")
    uses_answer = is_subject & pl.col("label").is_null() & ~pl.col("has_image_options")
    label = pl.when(uses_answer).then("answer").when(is_subject).then("label")
    columns = ("group", "split", "label", "prompt", "answer", "has_image_options")
    rows = questions.select(*columns, subject=subject, path=images).explode("path").drop_nulls("path")
    return rows.with_columns(label=label, prompt=pl.when(uses_answer).then("prompt")).select(IMAGE_SCHEMA.names())


def _check_labels(usages: pl.DataFrame) -> Iterator[AuditIssue]:
    label_conflicts = _find_conflicts(usages.filter(pl.col("prompt").is_null()).drop_nulls("label"), ["group"], "label")
    duplicated_ids = usages.select("image_id", "path").unique().filter(pl.col("image_id").is_duplicated())["image_id"]
    # Several answers for one file are not a conflict, because the questions' options differ.
    answers = usages.drop_nulls(["prompt", "label"]).filter(pl.col("image_id").is_in(duplicated_ids.implode()))
    file_keys = ("group", "prompt", "path", "digest", "image_id")
    answers = answers.group_by(file_keys, maintain_order=True).agg(pl.col("label").sort().str.join(", "))
    answer_conflicts = _find_conflicts(answers, ["group", "prompt"], "label")
    faults = pl.concat([label_conflicts.filter(~pl.col("is_same_file")), answer_conflicts.filter("is_same_digest")])
    faults = faults.unique("image_id", keep="first", maintain_order=True)
    yield from make_issues(faults, "fault", "two_labels", "images or near duplicates with two labels")
    # Some benchmarks edit an image slightly to change the answer.
    edited = answer_conflicts.join(faults, on="image_id", how="anti", maintain_order="left")
    yield from make_issues(edited, "warning", "two_labels", "near-duplicate images with two answers")
    # A tag such as `class` may describe the question instead of its image.
    retagged = label_conflicts.filter("is_same_file").unique("image_id", keep="first", maintain_order=True)
    yield from make_issues(retagged, "warning", "two_labels", "images whose questions give them two labels")


def _find_conflicts(usages: pl.DataFrame, scope: list[str], column: str) -> pl.DataFrame:
    """Return a row for each `image_id` that has several values of `column` within `scope`."""
    rows = usages.unique([*scope, "image_id", column], keep="first", maintain_order=True)
    rows = rows.filter(pl.len().over(*scope, "image_id") > 1)
    short_path = pl.col("path").str.extract(r"[^/\\]*[/\\][^/\\]*$", 0)
    conflicts = rows.group_by(*scope, "image_id", maintain_order=True).agg(
        example=pl.format("{} ({})", short_path, "label").head(3).str.join(" and "),
        is_same_digest=pl.col("digest").n_unique() < pl.len(),
        is_same_file=pl.col("path").n_unique() == 1,
    )
    return conflicts.drop(scope)
