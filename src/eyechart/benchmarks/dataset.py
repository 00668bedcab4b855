"""From question files to one validated frame of questions."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from eyechart.benchmarks.base import Benchmark, Benchmarks
from eyechart.benchmarks.discovery import Source, find_question_files
from eyechart.benchmarks.registry import is_builtin
from eyechart.benchmarks.table.reader import read_questions as read_table
from eyechart.dataframes import add_tag_columns, concat_frames, to_frame
from eyechart.datasets.options import ReadOptions
from eyechart.datasets.rows import read_rows
from eyechart.errors import InputError, RowError, SettingError, format_exception, format_list
from eyechart.files import compute_file_digest, read_path_variable
from eyechart.media.confinement import ImageScope, find_hub_snapshot
from eyechart.media.paths import make_image_path
from eyechart.scoring.clusters import propagate_clusters, select_cluster_image
from eyechart.scoring.scorers.default import DEFAULT_SCORER
from eyechart.scoring.user_code import convert_struct, translate_errors
from eyechart.types import IMAGE_PLACEHOLDER, LETTERS, OPTION_PLACEHOLDER, InputFile, Question

Vocabularies = dict[str, list[str]]  # the known names, by `Question.vocabulary`
_TAG_SYNONYMS = {"zh": "cn"}


@dataclass(frozen=True)
class Dataset:
    questions: pl.DataFrame
    names: Vocabularies  # collected before any filter or sample
    files: list[InputFile]
    benchmarks: Benchmarks


def read_dataset(
    sources: Sequence[str | Path | Source], options: ReadOptions, allowed_directories: Sequence[str] = ()
) -> Dataset:
    """Read the questions of files, directories and Hub datasets. Raises InputError.

    A Hub dataset may name only its own images, and those in `options.images` or in `allowed_directories`.
    """
    benchmarks_by_path = _find_files(sources)
    root = os.path.commonpath([path.parent for path in benchmarks_by_path])
    get_hub_scope = cache(partial(_make_hub_scope, options=options, allowed_directories=allowed_directories))
    frames, files = [], []
    for path, benchmark in sorted(benchmarks_by_path.items()):
        name = path.relative_to(root).as_posix()
        snapshot = find_hub_snapshot(path)
        scope = get_hub_scope(snapshot) if snapshot else None
        frame = to_frame(_iter_valid_questions(path, benchmark, options, scope), Question)
        if frame.is_empty():
            raise InputError.from_location(path, None, "the file contains no questions", "no_questions")
        frames.append(frame.with_columns(file=pl.lit(name)))
        files.append(InputFile(name, str(path), benchmark.name, compute_file_digest(path), frame.height))
    questions = assign_clusters(_make_ids_unique(concat_frames(frames)))
    benchmarks = {benchmark.name: benchmark for benchmark in benchmarks_by_path.values()}
    # A benchmark with its own analysis breaks its files down by task instead.
    if len(files) == 1 or (len(benchmarks) == 1 and benchmarks[files[0].format].analyze_answers):
        questions = questions.with_columns(file=pl.lit(""))
    return Dataset(questions, collect_vocabularies(questions), files, benchmarks)


def _find_files(sources: Sequence[str | Path | Source]) -> dict[Path, Benchmark]:
    """Return the benchmark of each file. An answer refers to its benchmark by name, so names must be unique."""
    benchmarks_by_path: dict[Path, Benchmark] = {}
    benchmarks_by_name: dict[str, Benchmark] = {}
    for source in sources:
        for path, benchmark in find_question_files(*(source if isinstance(source, tuple) else (source, None))):
            if not _is_same_benchmark(benchmarks_by_name.setdefault(benchmark.name, benchmark), benchmark):
                raise SettingError(f"two different benchmarks are named {benchmark.name}; rename one")
            if (other := benchmarks_by_path.setdefault(path, benchmark)).name != benchmark.name:
                raise SettingError(f"{other.name} and {benchmark.name} both read {path}; run them separately")
    if not benchmarks_by_path:
        raise InputError("pass at least one benchmark file or directory")
    return benchmarks_by_path


def _is_same_benchmark(first: Benchmark, second: Benchmark) -> bool:
    """Whether they are equal apart from the location of their files and code."""
    return vars(replace(first, source=second.source, reference=second.reference)) == vars(second)


def collect_vocabularies(questions: pl.DataFrame) -> Vocabularies:
    """Return each vocabulary's short answers and unlettered options."""
    golds = questions.lazy().filter(pl.col("kind") == "short").select("vocabulary", name="gold")
    options = questions.lazy().filter(pl.col("option_style") == "named").select("vocabulary", name="options")
    names = pl.concat([golds, options.explode("name")]).drop_nulls().unique().sort("vocabulary", "name")
    return dict(names.group_by("vocabulary", maintain_order=True).agg("name").collect().iter_rows())


def filter_by_tag(questions: pl.DataFrame, tag: str, requested_values: Sequence[str], flag: str) -> pl.DataFrame:
    """Return the questions with one of `requested_values`, in any letter case, or all if there are none."""
    if not requested_values:
        return questions
    column = add_tag_columns(questions, tag)[f"tag:{tag}"]
    values = column.drop_nulls().unique().sort().to_list()
    for value in requested_values:
        if _normalize_tag(value) not in map(_normalize_tag, values):
            hint = f"choose from {format_list(values, 20)}" if values else f"no question has a `{tag}` tag"
            raise SettingError(f"{flag} {value}: {hint}")
    requested_keys = set(map(_normalize_tag, requested_values))
    return questions.filter(column.is_in([value for value in values if _normalize_tag(value) in requested_keys]))


def _normalize_tag(value: str) -> str:
    return _TAG_SYNONYMS.get(value.casefold(), value.casefold())


def _make_hub_scope(snapshot: Path, options: ReadOptions, allowed_directories: Sequence[str]) -> ImageScope:
    image_directories = list(options.images.values()) or filter(None, [read_path_variable("IMAGE_DIR")])
    return ImageScope([snapshot, *image_directories, *allowed_directories])


def _validate_image_paths(question: Question, scope: ImageScope) -> None:
    """A downloaded dataset must not cause local files to be sent to a model or copied into a report."""
    for path in question.images:
        if target := scope.find_external_target(path):
            hint = "if it belongs to the dataset, pass its directory with --images or --allow-images"
            raise RowError(f"the image {target} is outside the dataset; {hint}")


def _iter_valid_questions(
    path: Path, benchmark: Benchmark, options: ReadOptions, scope: ImageScope | None
) -> Iterator[Question]:
    if benchmark.scorer is not DEFAULT_SCORER:
        options = replace(options, allows_structured_answers=True)
    questions: Iterable[tuple[int, Question]]
    if benchmark.read_questions and is_builtin(benchmark):
        questions = benchmark.read_questions(path, options)
    elif benchmark.read_questions:
        questions = _call_custom_reader(path, benchmark.read_questions, options)
    elif benchmark.convert_row:
        questions = _convert_rows(path, benchmark.convert_row, options)
    else:
        questions = read_table(path, options, native=False)
    rows_by_id: dict[str, int] = {}
    for row, question in questions:
        try:
            if question.id in rows_by_id:
                raise RowError(f"the id {question.id!r} is also in row {rows_by_id[question.id]}", code="duplicate_id")
            _validate_question(question)
            if scope:
                _validate_image_paths(question, scope)
        except RowError as error:
            options.on_row_error(error.add_location(path, row))
            continue
        rows_by_id[question.id] = row
        question.format = benchmark.name
        yield question


def _call_custom_reader(
    path: Path, read_questions: Callable[[Path, ReadOptions], Iterable[tuple[int, Question]]], options: ReadOptions
) -> Iterator[tuple[int, Question]]:
    image_directory = options.get_image_directory(path.stem) or path.parent
    with translate_errors(f"{path}: read_questions"):
        for row, result in read_questions(path, options):
            question = convert_struct(result, Question)
            question.images = tuple(
                image if Path(image).is_absolute() else make_image_path(image_directory, image)
                for image in question.images
            )
            yield row, question


def _convert_rows(
    path: Path, convert_row: Callable[[dict[str, Any]], Question | None], options: ReadOptions
) -> Iterator[tuple[int, Question]]:
    image_directory = options.get_image_directory(path.stem) or path.parent
    for row, cells in read_rows(path, {}, options.encoding):
        try:
            result = convert_row(cells)
            if result is None:
                continue
            question = convert_struct(result, Question)
        except Exception as error:
            options.on_row_error(InputError.from_location(path, row, f"convert_row failed ({format_exception(error)})"))
            continue
        question.images = tuple(make_image_path(image_directory, image) for image in question.images)
        yield row, question


def _validate_question(question: Question) -> None:
    """Check the invariants that the runner relies on, whichever reader made the question."""
    option_count = len(question.options)
    gold = question.gold
    if question.kind in ("choice", "multiselect"):
        if not 2 <= option_count <= len(LETTERS):
            raise RowError(f"a {question.kind} question takes 2 to {len(LETTERS)} options, not {option_count}")
        if gold is not None:
            _validate_gold_letters(gold, LETTERS[:option_count], is_multiselect=question.kind == "multiselect")
    elif question.kind == "yesno" and gold not in ("yes", "no", None):
        raise RowError(f"the answer of a yes/no question must be 'yes' or 'no', not {gold!r}")
    has_valid_options = question.prompt.count(OPTION_PLACEHOLDER) in (0, option_count)
    if not has_valid_options or question.prompt.count(IMAGE_PLACEHOLDER) not in (0, len(question.images)):
        raise RowError("the text contains U+FDD0 or U+FDD1, which are not characters")


def _validate_gold_letters(gold: str, letters: str, is_multiselect: bool) -> None:
    if is_multiselect:
        if not gold or gold != "".join(letter for letter in letters if letter in gold):
            message = f"the answer {gold!r} must be distinct letters from A to {letters[-1]} in alphabetical order"
            raise RowError(message, code="gold_not_in_options")
    elif len(gold) != 1 or gold not in letters:
        raise RowError(f"the answer {gold!r} is not one of the options A to {letters[-1]}", code="gold_not_in_options")


def _make_ids_unique(questions: pl.DataFrame) -> pl.DataFrame:
    """Where files share an id or a chain name, prefix each with its file's name."""
    for names in (("id", "base"), ("chain",)):
        pairs = questions.select(names[0], "file").drop_nulls()
        if pairs[names[0]].n_unique() < pairs.n_unique():
            questions = questions.with_columns((pl.col("file") + ":" + pl.col(name)).alias(name) for name in names)
    return questions


def assign_clusters(questions: pl.DataFrame) -> pl.DataFrame:
    """Fill in `cluster`. A chain, and a question with its rotations, each get one, so sampling never splits them."""
    cluster = pl.coalesce(pl.col("cluster").replace("", None), select_cluster_image(questions, "images"), "id")
    return propagate_clusters(questions.with_columns(cluster=cluster))
