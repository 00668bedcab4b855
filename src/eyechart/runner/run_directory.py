"""The run directory: run.json, names.json, answers.jsonl, summary.json and report.html."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
from msgspec import Struct

from eyechart.benchmarks.dataset import Vocabularies
from eyechart.config.redaction import redact_secrets
from eyechart.config.run import RunSettings
from eyechart.dataframes import CHUNK_ROWS, iter_json_lines, to_frame
from eyechart.errors import InputError
from eyechart.estimates import Summary
from eyechart.files import read_json, read_json_lines, write_atomically, write_json
from eyechart.runner.scoring import AnswerScorer, BenchmarkRecord
from eyechart.storage.output_directory import OutputDirectory
from eyechart.types import Answer, ExecutionStatistics, InputFile

logger = logging.getLogger(__name__)

RUN_FILE_NAMES = ("run.json", "names.json", "answers.jsonl", "summary.json", "report.html")
_LEADING_KEYS = ("id", "images", "prompt", "reply", "prediction", "gold", "status", "tags", "score")
_LOCK_TIMEOUT_SECONDS = 60


class RunManifest(Struct, kw_only=True):
    """run.json"""

    format_version: int = 1
    model: str
    revision: str | None = None
    identity: dict[str, Any]
    served_by: list[str] = []
    settings: dict[str, Any]
    inputs: list[InputFile]
    benchmarks: dict[str, BenchmarkRecord] = {}
    images_sha256: str  # of the images' content, in any order
    image_order_sha256: str | None = None  # of the same in the order of their paths; None in release 0.1.0
    fingerprint: str  # of the inputs, the model's identity and the settings that identify a run
    clusters: int  # in the benchmark
    clusters_asked: int
    libraries: dict[str, str]
    started: str
    fresh_since: float | None = None  # set while a --fresh run is incomplete, so that it can resume
    answers: int | None = None  # the row count of answers.jsonl; None until it is written
    complete: bool = False
    notes: list[str] = []
    new_replies: int | None = None  # as in the summary
    reused_replies: int | None = None
    execution: ExecutionStatistics | None = None  # of the last command in which a local model ran

    @property
    def has_thumbnails(self) -> bool:
        return bool(self.settings.get("thumbnails", True))

    def has_same_images(self, other: RunManifest) -> bool:
        has_same_order = self.image_order_sha256 in (None, other.image_order_sha256)
        return self.images_sha256 == other.images_sha256 and has_same_order


class RunDirectory(OutputDirectory[RunManifest]):
    command = "run"
    manifest_name = "run.json"
    manifest_type = RunManifest
    owned_patterns = RUN_FILE_NAMES
    max_format_version = 2
    conflict_hint = "use another --out, and stored replies will be reused"

    def read_manifest(self) -> RunManifest:
        manifest = super().read_manifest()
        if "temperature" in manifest.settings:  # not an encoder's run; older versions had fewer settings
            manifest.settings = RunSettings().to_manifest_dict() | manifest.settings
        for name in ("api_fields", "template", "processor"):  # release 0.1.0 did not redact them
            arguments = manifest.settings.get(name) or {}
            if (redacted_arguments := redact_secrets(arguments)) != arguments:
                manifest.settings[name] = redacted_arguments
                manifest.identity = redact_secrets(manifest.identity)
        if not manifest.benchmarks:  # release 0.1.0 had only built-in benchmarks, and stored no scores
            names = {manifest.settings.get("task") or file.format for file in manifest.inputs}
            manifest.benchmarks = {
                name: BenchmarkRecord(version=1, reference=name, scorer={}) for name in sorted(names)
            }
        return manifest

    def write_manifest(self, manifest: RunManifest) -> None:
        # A reader of version 1 would replace a custom scorer's scores by the default scorer's.
        manifest.format_version = 1 if all(record.is_builtin for record in manifest.benchmarks.values()) else 2
        super().write_manifest(manifest)

    def read_vocabularies(self) -> Vocabularies:
        vocabularies: Vocabularies = read_json(self.path / "names.json", Vocabularies)
        return vocabularies

    def read_answers(self, expected_count: int, scorer: AnswerScorer | None) -> pl.DataFrame:
        """Return the answers with their stored scores, or with those of `scorer` if there is one."""
        path = self.path / "answers.jsonl"
        records: Iterator[Answer] = (answer for _, answer in read_json_lines(path, Answer))
        answers = to_frame(_rescore_answers(records, scorer, self.path) if scorer else records, Answer)
        if answers.height != expected_count:
            message = f"the file has {answers.height:,} rows, but the run had {expected_count:,}; run its command again"
            raise InputError.from_location(path, None, message)
        return answers

    def acquire_directory(self, manifest: RunManifest) -> RunManifest | None:
        """Claim the directory, unless it contains another run. Return the manifest of a previous attempt, if any."""
        with self.acquire_lock(_LOCK_TIMEOUT_SECONDS):
            previous = self.read_previous_manifest()
            if previous is None:
                self.write_manifest(manifest)
            elif difference := _describe_difference(previous, manifest):
                raise self.make_conflict_error(f"it contains a different run ({difference})")
        return previous

    def has_other_images(self, image_digests: Mapping[str, str]) -> bool:
        """Whether answers.jsonl has another digest for one of these paths."""
        rows = (row for _, row in read_json_lines(self.path / "answers.jsonl", Answer))
        pairs = (pair for row in rows for pair in zip(row.images, row.image_digests, strict=False))
        return any(image_digests.get(path, digest) != digest for path, digest in pairs)

    def release_directory(self) -> None:
        """Undo `acquire_directory` for a run that produced nothing."""
        (self.path / self.manifest_name).unlink(missing_ok=True)
        if not any(self.path.iterdir()) and not self.path.samefile("."):
            self.path.rmdir()

    def write_vocabularies(self, vocabularies: Vocabularies) -> None:
        write_json(self.path / "names.json", vocabularies)

    def write_results(self, answers: pl.DataFrame, summary: Summary, manifest: RunManifest) -> None:
        lines = iter_json_lines(answers.select(*_LEADING_KEYS, pl.exclude(_LEADING_KEYS)))
        with (
            write_atomically(self.path / "answers.jsonl") as path,
            path.open("w", encoding="utf-8", newline="\n") as file,
        ):
            file.writelines(lines)
        write_json(self.path / "summary.json", summary)
        self.write_manifest(manifest)


def _rescore_answers(answers: Iterator[Answer], scorer: AnswerScorer, path: Path) -> Iterator[Answer]:
    """Score the answers again, and report how many change."""
    changes: Counter[str] = Counter()
    for batch in batched(answers, CHUNK_ROWS, strict=False):
        previous_results = [(answer.status, answer.score) for answer in batch]
        scorer.score_batch(batch)
        for answer, (status, score) in zip(batch, previous_results, strict=True):
            if answer.status != status:
                changes[f"{status} to {answer.status}"] += 1
            elif score not in (None, answer.score):
                changes["other partial credit"] += 1
        yield from batch
    details = "".join(f"; {count:,} {name}" for name, count in changes.most_common())
    level = logging.WARNING if changes else logging.INFO
    logger.log(level, "%s: scoring again changed %s rows%s.", path, f"{changes.total():,}", details)


def _describe_difference(previous: RunManifest, current: RunManifest) -> str | None:
    if previous.fingerprint == current.fingerprint:
        if current.settings.get("margin"):  # its images are known only at its end
            return None
        # Repairing a broken image is how an incomplete run gets completed.
        return "other image content" if previous.complete and not previous.has_same_images(current) else None
    if [file.sha256 for file in previous.inputs] != [file.sha256 for file in current.inputs]:
        return "other question files"
    previous_values = previous.identity | previous.settings
    current_values = msgspec.json.decode(msgspec.json.encode(current.identity | current.settings))
    candidates = dict.fromkeys([*current_values, *previous.identity])
    names = [name for name in candidates if previous_values.get(name) != current_values.get(name) and name != "fresh"]
    # A custom model that was repaired, or whose state release 0.1.0 did not record, answers everything again.
    if names == ["state"] and not (previous.complete and "state" in previous.identity):
        return None
    names = ["the model's code or attributes" if name == "state" else name for name in names]
    return f"it differs in {', '.join(names)}" if names else "other wording, columns, benchmark, scorer or model"
