"""Export of a run's answers as a benchmark's official result files or as a table."""

import filecmp
import logging
import os
from pathlib import Path

import msgspec
import polars as pl

from eyechart.benchmarks.dataset import Vocabularies
from eyechart.benchmarks.registry import get_builtin_benchmarks
from eyechart.dataframes import IS_ORIGINAL, add_tag_columns, get_tag_columns
from eyechart.datasets.spreadsheets import write_csv, write_workbook
from eyechart.errors import InputError, SettingError, format_list
from eyechart.files import read_path_variable
from eyechart.runner.loading import read_run
from eyechart.runner.run_directory import RUN_FILE_NAMES, RunDirectory, RunManifest
from eyechart.storage.output_directory import commit_output, stage_output

logger = logging.getLogger(__name__)

TABLE_WRITERS = {"xlsx": write_workbook, "csv": write_csv}
_FILE_SUFFIXES = (".xlsx", ".xls", ".csv", ".tsv", ".json", ".jsonl", ".txt", ".html")
_LEADING_COLUMNS = ("id", "images", "prompt", "options", "reply", "prediction", "gold", "status", "kind")
_TRAILING_COLUMNS = (
    *("cluster", "chain", "step", "variant", "rotation", "finish_reason", "reasoning", "probabilities"),
    *("input_tokens", "output_tokens", "error", "score", "explanation"),
)


def export_run(directory: RunDirectory, name: str, out: str | Path | None, overwrite: bool) -> tuple[list[Path], bool]:
    """Write the run in the format `name`. Return the files, and whether every exported answer has a score."""
    manifest, answers, benchmarks = read_run(directory)
    formats = {key: item.result_format for key, item in {**get_builtin_benchmarks(), **benchmarks}.items()}
    result_format = formats.get(name)
    if result_format is None and name not in TABLE_WRITERS:
        raise SettingError(f"--format {name}: choose from {', '.join([*filter(formats.get, formats), *TABLE_WRITERS])}")
    variable = result_format.directory_variable if result_format else None
    if variable and not out:
        out = read_path_variable(variable)
    if not out:
        raise SettingError(f"pass --out, or set {variable}" if variable else "pass --out")
    destination = Path(out).expanduser()

    with stage_output(destination) as staging_directory:
        staged_path = staging_directory / (destination.name if destination.name not in ("", "..") else "export")
        try:
            if result_format:
                answers = _embed_vocabularies(
                    _select_originals(answers, name, directory), directory.read_vocabularies()
                )
                files = result_format.write_answers(answers, manifest.model, staged_path)
            else:
                is_file = destination.suffix.lower() == f".{name}" and not destination.is_dir()
                files = [staged_path if is_file else staged_path / f"answers.{name}"]
                tags = [value.alias(f"tag:{tag}") for tag, value in get_tag_columns(answers).items()]
                TABLE_WRITERS[name](files[0], answers.select(*_LEADING_COLUMNS, *tags, *_TRAILING_COLUMNS))
        except InputError as error:
            if error.path and Path(error.path).is_relative_to(staged_path):
                error.path = destination / Path(error.path).relative_to(staged_path)
            raise
        staged_paths = {destination / file.relative_to(staged_path): file for file in files}
        for path in staged_paths:
            _validate_destination(path, destination, manifest)
        commit_output(
            staged_paths,
            can_replace=lambda path, file: overwrite or (path.is_file() and filecmp.cmp(path, file, shallow=False)),
            hint="use another --out, or --overwrite",
        )
    if error_count := (answers["status"] == "error").sum():
        counts = f"{error_count:,} of {answers.height:,}"
        logger.warning("The run is incomplete: %s exported questions have no score. Run it again to resume.", counts)
    return list(staged_paths), not error_count


def _select_originals(answers: pl.DataFrame, name: str, directory: RunDirectory) -> pl.DataFrame:
    originals = answers.filter(IS_ORIGINAL, pl.col("format") == name)
    if originals.is_empty():
        names = format_list(answers["format"].unique().sort().to_list())
        message = f"the run has no {name} questions, only {names}; xlsx and csv take any run"
        raise InputError.from_location(directory.path, None, message)
    if omitted_count := answers.height - originals.height:
        logger.warning("Left out: %s answers to variations or to other benchmarks.", f"{omitted_count:,}")
    return originals


def _embed_vocabularies(answers: pl.DataFrame, vocabularies: Vocabularies) -> pl.DataFrame:
    """A sample contains only some of the names that it was scored against, so the first row of each file gets all."""
    is_first = add_tag_columns(answers, "task").select(pl.struct("vocabulary", "tag:task", "kind").is_first_distinct())
    indices = (is_first.to_series() & answers["vocabulary"].is_in(list(vocabularies))).arg_true()
    extras = [
        msgspec.json.encode(msgspec.json.decode(extra) | {"names": vocabularies[vocabulary]}).decode()
        for vocabulary, extra in answers[indices].select("vocabulary", "extra").iter_rows()
    ]
    return answers.with_columns(answers["extra"].clone().scatter(indices, pl.Series(extras, dtype=pl.String)))


def _validate_destination(path: Path, destination: Path, manifest: RunManifest) -> None:
    if path != destination and destination.suffix.lower() in _FILE_SUFFIXES and not destination.is_dir():
        message = f"the suffix is of another format; pass a directory or a {path.suffix} file"
        raise InputError.from_location(destination, None, message)
    real_path = Path(os.path.realpath(path))
    is_input = any(os.path.realpath(file.path) == str(real_path) for file in manifest.inputs)
    if is_input or (real_path.name.casefold() in RUN_FILE_NAMES and RunDirectory(real_path.parent).has_manifest()):
        raise InputError.from_location(
            path, None, "it is one of a run's own files; use another --out", "output_conflict"
        )
