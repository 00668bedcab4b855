"""The lifecycle of every command that writes a run directory: claim it, compute the answers, save them."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import msgspec
import polars as pl

from eyechart.benchmarks.base import Benchmarks
from eyechart.benchmarks.dataset import Vocabularies
from eyechart.errors import EyechartError
from eyechart.estimates import Summary
from eyechart.files import compute_digest
from eyechart.runner.run_directory import RunDirectory, RunManifest
from eyechart.runner.scoring import record_benchmarks
from eyechart.runner.summary import summarize_run

logger = logging.getLogger(__name__)

_LIBRARIES = ("eyechart", "pillow", "polars", "openai", "torch", "torchvision", "transformers", "peft")


@dataclass(frozen=True)
class RunData:
    summary: Summary
    answers: pl.DataFrame = field(repr=False)
    folder: Path | None = None  # the run directory; None for a result file
    manifest: RunManifest | None = field(default=None, repr=False)  # likewise
    benchmarks: Benchmarks | None = field(default=None, repr=False, compare=False)  # None: the built-in ones


class _WarningHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        # Any handler disables `logging.lastResort`, the only output of a script that configures no logging.
        if logging.getLogger("eyechart").handlers == [self] and not logging.root.handlers and logging.lastResort:
            logging.lastResort.handle(record)


class RunRecorder:
    """Call `start_run` inside the `with` block, whose warnings run.json records, and `finalize_run` after it.

    If the block raises an EyechartError, a directory that it claimed anew is released.
    """

    def __init__(self, output_directory: str | Path | None) -> None:
        self._output_directory = output_directory
        self._handler = _WarningHandler()
        self._is_new = False

    def __enter__(self) -> Self:
        logging.getLogger("eyechart").addHandler(self._handler)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        logging.getLogger("eyechart").removeHandler(self._handler)
        if self._is_new and isinstance(error, EyechartError):
            self._directory.release_directory()

    def start_run(
        self, benchmarks: Benchmarks, vocabularies: Vocabularies, image_digests: Mapping[str, str], **fields: Any
    ) -> RunManifest:
        """Claim the run directory and return the manifest, of which `fields` has the command's own fields.

        `image_digests` is by path. It may grow until `finalize_run`.
        """
        manifest = self._manifest = RunManifest(
            **fields,
            **_hash_images(image_digests),
            revision=fields["identity"].get("revision"),
            benchmarks=record_benchmarks(benchmarks),
            libraries=_get_library_versions(),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            notes=self._handler.messages,
        )
        self._benchmarks = benchmarks
        self._vocabularies = vocabularies
        self._image_digests = image_digests
        self._hashed_count = len(image_digests)
        self._directory = RunDirectory(self._output_directory or _make_default_path(manifest))
        previous = self._previous = self._directory.acquire_directory(manifest)
        self._is_new = previous is None
        if previous and manifest.fresh_since:
            previous.fresh_since = manifest.fresh_since = previous.fresh_since or manifest.fresh_since
            self._directory.write_manifest(previous)
        return manifest

    def finalize_run(self, answers: pl.DataFrame) -> RunData:
        """Summarize and save the answers. An incomplete result never replaces a complete one, and has no `folder`."""
        manifest, previous, directory = self._manifest, self._previous, self._directory
        if len(self._image_digests) > self._hashed_count:
            manifest = msgspec.structs.replace(manifest, **_hash_images(self._image_digests))
        summary = summarize_run(answers, manifest, self._benchmarks)
        make_result = partial(RunData, summary, answers, manifest=manifest, benchmarks=self._benchmarks)
        is_other_version = previous and previous.complete and previous.served_by != manifest.served_by
        if is_other_version and summary.complete and self._output_directory is None:
            directory = RunDirectory(f"{directory.path}-{compute_digest(manifest.served_by)[:4]}")
            previous = directory.acquire_directory(manifest)
        if previous and previous.complete:
            if not summary.complete:
                logger.warning("%s keeps its complete results until this run is complete too.", directory.path)
                return make_result()
            if previous.served_by != manifest.served_by:
                versions = ", ".join(previous.served_by)
                raise directory.make_conflict_error(f"it contains a run of another version of the model ({versions})")
            has_swapped_images = previous.image_order_sha256 is None and directory.has_other_images(self._image_digests)
            if (has_swapped_images or not previous.has_same_images(manifest)) and not manifest.fresh_since:
                raise directory.make_conflict_error("it contains a different run (other image content)")
        manifest.answers = answers.height
        manifest.complete = summary.complete
        manifest.fresh_since = None if summary.complete else manifest.fresh_since
        manifest.notes = list(dict.fromkeys([*(previous.notes if previous else []), *manifest.notes]))
        if previous:
            manifest.execution = manifest.execution or previous.execution
            if not previous.has_thumbnails:  # omitting the flag once must not reveal private images
                manifest.settings["thumbnails"] = False
        directory.write_vocabularies(self._vocabularies)
        directory.write_results(answers, summary, manifest)
        return make_result(directory.path)


def _hash_images(digests: Mapping[str, str]) -> dict[str, Any]:
    ordered_digests = [digests[path] for path in sorted(digests)]
    return {
        "images_sha256": compute_digest(sorted(ordered_digests)),
        "image_order_sha256": compute_digest(ordered_digests),
    }


def _make_default_path(manifest: RunManifest) -> Path:
    benchmark = Path(os.path.commonpath([file.path for file in manifest.inputs])).stem
    model = re.split(r"[/\\]", manifest.model.rstrip("/\\"))[-1]
    slug = re.sub(r"[^\w.]+", "-", f"{benchmark[:40]}-{model[:60]}")
    return Path("runs", f"{slug}-{compute_digest([manifest.fingerprint, manifest.images_sha256])[:8]}")


def _get_library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
