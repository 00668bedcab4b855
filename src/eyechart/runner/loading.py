"""Loading of run directories and of the benchmarks' official result files."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec
import polars as pl

from eyechart.benchmarks.base import Benchmark, Benchmarks, ResultFileFormat
from eyechart.benchmarks.dataset import Vocabularies, assign_clusters, collect_vocabularies
from eyechart.benchmarks.discovery import list_data_files
from eyechart.benchmarks.registry import get_builtin_benchmarks, replace_scorers
from eyechart.dataframes import iter_answers, to_frame
from eyechart.errors import InputError, format_list
from eyechart.estimates import Summary
from eyechart.files import read_file_head, read_json
from eyechart.media.special_files import reject_special_file
from eyechart.runner.lifecycle import RunData
from eyechart.runner.run_directory import RUN_FILE_NAMES, RunDirectory, RunManifest
from eyechart.runner.scoring import AnswerScorer, is_placeholder, record_benchmarks, restore_benchmark
from eyechart.runner.summary import summarize_answers, summarize_run
from eyechart.types import Answer

logger = logging.getLogger(__name__)

_ResultFiles = dict[Path, tuple[Benchmark, ResultFileFormat]]


def load_runs(
    paths: Iterable[str | Path],
    benchmark: Benchmark | None = None,
    scorer: object = None,
    *,
    is_rescoring: bool = False,
) -> list[RunData]:
    """Load run directories and result files. Files that their benchmark's layout puts in one run are loaded as one.

    Args:
        paths: Run directories, files in them, result files or directories of result files.
        benchmark: Takes the place of the recorded or built-in benchmark of its name.
        scorer: Replaces each benchmark's scorer, as `make_scorer` takes it.
        is_rescoring: Score the replies again, even if the stored scores are from the current scorer.
    """
    sources: dict[tuple[Path, str], _ResultFiles] = {}  # a run directory has no result files
    for path in (Path(argument).expanduser() for argument in paths):
        directory = RunDirectory(path.parent if path.name in RUN_FILE_NAMES else path)
        if directory.has_manifest():
            sources[directory.path, ""] = {}
            continue
        for file, (file_benchmark, file_format) in _find_result_files(path, benchmark).items():
            run_key = file_format.identify_run(file.absolute()) if file_format.identify_run else (path, path.name)
            sources.setdefault(run_key, {})[file] = (file_benchmark, file_format)
    runs = []
    for (path, name), files in sources.items():
        if files:
            runs += _score_result_files(files, name, scorer)
        else:
            runs.append(_load_directory(path, benchmark, scorer, is_rescoring))
    return runs


def read_run(
    directory: RunDirectory, benchmark: Benchmark | None = None, scorer: object = None, is_rescoring: bool = False
) -> tuple[RunManifest, pl.DataFrame, Benchmarks]:
    """Return a run's manifest, answers and benchmarks. Scores from an outdated scorer are computed again."""
    manifest = directory.read_manifest()
    if manifest.answers is None:
        raise InputError("this run has not finished; run its command again to resume", path=directory.path)
    records = manifest.benchmarks
    benchmarks = {name: restore_benchmark(name, record, benchmark, is_rescoring) for name, record in records.items()}
    # A placeholder keeps its StoredScorer, whose error says which --benchmark a new score needs.
    benchmarks |= replace_scorers({name: item for name, item in benchmarks.items() if not is_placeholder(item)}, scorer)
    manifest.benchmarks = record_benchmarks(benchmarks)
    is_outdated = any(manifest.benchmarks[name].scorer != record.scorer for name, record in records.items())
    answer_scorer = AnswerScorer(benchmarks, directory.read_vocabularies()) if is_rescoring or is_outdated else None
    answers = directory.read_answers(manifest.answers, answer_scorer)
    return manifest, answers, {name: benchmarks[name] for name in answers["format"].unique() if name in benchmarks}


def _load_directory(path: Path, benchmark: Benchmark | None, scorer: object, is_rescoring: bool) -> RunData:
    manifest, answers, benchmarks = read_run(RunDirectory(path), benchmark, scorer, is_rescoring)
    if is_rescoring and benchmark and benchmark.name not in benchmarks:
        raise InputError(f"the run has no questions of the benchmark {benchmark.name}", path=path)
    if any(map(is_placeholder, benchmarks.values())):
        logger.warning("%s: without --benchmark its code is not imported, so only its scores can be compared.", path)
        return RunData(read_json(path / "summary.json", Summary), answers, path, manifest, benchmarks)
    return RunData(summarize_run(answers, manifest, benchmarks), answers, path, manifest, benchmarks)


def _find_result_files(path: Path, benchmark: Benchmark | None) -> _ResultFiles:
    reject_special_file(path)
    if not path.exists():
        raise InputError.from_location(path, None, "no such file or directory", "not_found")
    candidates = [*([benchmark] if benchmark else []), *get_builtin_benchmarks().values()]
    formats = [(candidate, candidate.result_format) for candidate in candidates if candidate.result_format]
    files, skipped_paths = {}, []
    for file in list_data_files(path) if path.is_dir() else [path]:
        head = read_file_head(file)
        if match := next((pair for pair in formats if pair[1].can_read(file, head)), None):
            files[file] = match
        else:
            skipped_paths.append(file)
    if not files:
        names = ", ".join(candidate.name for candidate, _ in formats)
        raise InputError.from_location(path, None, f"neither a run directory nor results in one of the formats {names}")
    if skipped_paths:
        logger.warning("Not result files, so left out: %s", format_list(skipped_paths))
    return files


def _score_result_files(files: _ResultFiles, name: str, scorer: object) -> list[RunData]:
    """Files that answer the same question are from different runs after all, and are scored separately."""
    frames = {}
    for file, (benchmark, file_format) in files.items():
        frames[file] = to_frame(file_format.read_answers(file), Answer).with_columns(format=pl.lit(benchmark.name))
        if frames[file].is_empty():
            raise InputError.from_location(file, None, "the file contains no answers", "no_questions")
    benchmarks = replace_scorers({benchmark.name: benchmark for benchmark, _ in files.values()}, scorer)
    questions = pl.concat(frame.select("id", "images", "prompt").unique() for frame in frames.values())
    if len(frames) > 1 and questions.n_unique() < questions.height:
        return [_score_answers(frame, str(file), benchmarks) for file, frame in frames.items()]
    return [_score_answers(pl.concat(frames.values()), name, benchmarks)]


def _score_answers(answers: pl.DataFrame, model: str, benchmarks: Benchmarks) -> RunData:
    benchmarks = {name: benchmarks[name] for name in answers["format"].unique().sort()}
    scorer = AnswerScorer(benchmarks, collect_vocabularies(answers) | _read_exported_vocabularies(answers))
    answers = to_frame(scorer.iter_scored(iter_answers(assign_clusters(answers))), Answer)
    return RunData(summarize_answers(answers, model, benchmarks), answers, benchmarks=benchmarks)


def _read_exported_vocabularies(answers: pl.DataFrame) -> Vocabularies:
    """Return the names that `export` embedded in the answers' `extra`."""
    rows = answers.filter(pl.col("extra").str.contains('"names":[', literal=True))
    vocabularies: dict[str, set[str]] = {}
    for vocabulary, extra in rows.select("vocabulary", "extra").iter_rows():
        vocabularies.setdefault(vocabulary, set()).update(msgspec.json.decode(extra).get("names", ()))
    return {vocabulary: sorted(names) for vocabulary, names in vocabularies.items()}
