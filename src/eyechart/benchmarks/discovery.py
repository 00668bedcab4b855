"""From the paths and names that a user passes to the question files and their benchmarks."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from eyechart.benchmarks.base import Benchmark
from eyechart.benchmarks.registry import BENCHMARKS, detect_benchmark, get_builtin_benchmarks, load_benchmark
from eyechart.errors import InputError, SettingError, format_list
from eyechart.files import make_absolute, read_file_head, read_path_variable
from eyechart.media.special_files import reject_special_file
from eyechart.registry import is_object_reference
from eyechart.scoring.user_code import translate_errors

logger = logging.getLogger(__name__)

Source = tuple[str | Path, Benchmark | None]  # a file, directory or Hub dataset; its benchmark, or None to detect it
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")


def resolve_source(argument: str | Path | Benchmark, benchmark: Benchmark | None = None) -> Source:
    """Return the source that a path, a benchmark or a benchmark's name denotes. An existing path wins over a name."""
    if not isinstance(argument, Benchmark):
        name = str(argument)
        if name.startswith("hf:") or locate_path(argument).exists():
            return argument, benchmark
        if not (is_object_reference(name) or BENCHMARKS.find_reference(name)):
            return argument, benchmark
    named_benchmark = load_benchmark(argument if isinstance(argument, Benchmark) else str(argument))
    if named_benchmark.source is None:
        raise SettingError(f"the benchmark {named_benchmark.name} has no source; pass the path of its files")
    return named_benchmark.source, benchmark or named_benchmark


def find_question_files(source: str | Path, benchmark: Benchmark | None) -> Iterator[tuple[Path, Benchmark]]:
    generic_benchmark = get_builtin_benchmarks()["table"]
    if isinstance(source, str) and source.startswith("hf:"):
        from eyechart.datasets.hub import download_dataset

        for path in download_dataset(source, lambda path: getattr(detect_benchmark(path), "name", None)):
            yield from find_question_files(path, benchmark)
        return
    path = locate_path(source)
    reject_special_file(path)
    if path.is_dir():
        yield from _find_in_directory(path, benchmark)
    elif path.is_file():  # the table reader takes mapped columns, and otherwise reports which it lacks
        yield path, benchmark or detect_benchmark(path) or generic_benchmark
    else:
        raise InputError.from_location(source, None, "no such file or directory", "not_found")


def locate_path(source: str | Path) -> Path:
    """Return the absolute path, looking also in DATA_DIR, by default `Data`."""
    path = make_absolute(source)
    if path.exists():
        return path
    data_path = Path(read_path_variable("DATA_DIR") or "Data", source).absolute()
    return data_path if data_path.exists() else path


def list_data_files(directory: Path) -> list[Path]:
    """Return the files that may contain data, outside hidden directories and run directories."""
    paths: list[Path] = []
    visited_directories = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_directories or "run.json" in names:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(parent, name) for name in names if name.lower().endswith(_DATA_SUFFIXES) and name[0] not in ".~"]
    for path in paths:
        reject_special_file(path)
    return sorted(paths)


def _find_in_directory(directory: Path, benchmark: Benchmark | None) -> list[tuple[Path, Benchmark]]:
    files, skipped_paths = [], []
    for path in list_data_files(directory):
        if benchmark is None:
            file_benchmark = detect_benchmark(path)
        else:
            with translate_errors(f"can_read of the benchmark {benchmark.name}"):
                is_readable = benchmark.can_read is None or benchmark.can_read(path, read_file_head(path))
            file_benchmark = benchmark if is_readable else None
        if file_benchmark:
            files.append((path, file_benchmark))
        else:
            skipped_paths.append(path.relative_to(directory))
    if not files:
        suffix = f", only {format_list(skipped_paths)}" if skipped_paths else ""
        raise InputError.from_location(
            directory, None, f"the directory contains no benchmark file{suffix}", "not_found"
        )
    if skipped_paths:
        logger.warning("Not question files, so left out of %s: %s", directory, format_list(skipped_paths))
    return files
