"""Read question files and labeled images, collecting the errors that would stop `run`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from eyechart.auditing.issues import AuditIssue, make_issues
from eyechart.benchmarks.dataset import read_dataset
from eyechart.benchmarks.discovery import list_data_files
from eyechart.benchmarks.registry import detect_benchmark
from eyechart.building.output_directory import MANIFEST_NAME
from eyechart.dataframes import IS_ORIGINAL, get_option_index, get_schema, get_tag_columns
from eyechart.datasets.options import ReadOptions
from eyechart.datasets.splits import find_split_directories, list_labeled_images
from eyechart.errors import InputError, format_list
from eyechart.types import LETTERS, Question

_GROUP_TAGS = ("dataset", "task", "level", "attribute", "lang")
_LABEL_TAGS = ("class", "site", "entity")
_SPLIT_PATTERN = r"(?i)(?:^|[^a-z])(train|test|val|dev)(?:ing|id|idation|mini)?(?:[^a-z]|$)"
_ROW_CHECKS = {
    "gold_missing": "rows whose answer is not among their options",
    "repeated_id": "rows with a duplicate id",
    "bad_row": "rows that cannot be read",
}
_CHECKS_BY_ERROR_CODE = {"gold_not_in_options": "gold_missing", "duplicate_id": "repeated_id"}
_NULL = pl.lit(None, pl.String)
IMAGE_SCHEMA = pl.Schema(dict.fromkeys(("group", "path", "label", "prompt", "split"), pl.String))


class AuditInput:
    """`questions` adds the `group`, the `answer` as text, and the image's `label` and `split` if known."""

    def __init__(self, paths: Sequence[str | Path], options: ReadOptions) -> None:
        if not paths:
            raise InputError("at least one benchmark file or directory is required")
        self.notes: list[str] = []
        self._row_errors: list[InputError] = []
        self._file_errors: list[InputError] = []
        self.options = replace(options, on_row_error=self._row_errors.append)
        self._question_frames = [_annotate_questions(get_schema(Question).to_frame(), "")]
        self._image_frames = [IMAGE_SCHEMA.to_frame()]
        self._seen_paths: set[Path] = set()
        for source in paths:
            path = Path(source).expanduser().absolute()
            if path.is_dir():
                self._read_directory(path, f"{source}/" if len(paths) > 1 else "")
                continue
            try:
                self._read_questions(source, str(source) if len(paths) > 1 else path.name)
            except InputError as error:
                if not path.is_file():
                    raise
                self._file_errors.append(error)
        # Files are never pooled: one benchmark's answers would hide another's skew.
        needs_prefix = (pl.col("file").n_unique().over("group") > 1) | ~pl.col("is_named")
        group = pl.when(needs_prefix).then(pl.format("{}, {}", "file", "group")).otherwise("group")
        self.questions = pl.concat(self._question_frames).with_columns(group=group).drop("file", "is_named")
        self.labeled_images = pl.concat(self._image_frames)
        if self._file_errors and not (self.questions.height or self.labeled_images.height or self._row_errors):
            raise self._file_errors[0]

    def iter_issues(self) -> Iterator[AuditIssue]:
        for check, description in _ROW_CHECKS.items():
            errors = [error for error in self._row_errors if _CHECKS_BY_ERROR_CODE.get(error.code, "bad_row") == check]
            yield from make_issues(_format_errors(errors), "fault", check, description)
        yield from make_issues(_format_errors(self._file_errors), "fault", "bad_file", "files that cannot be read")

    def _read_questions(self, source: str | Path, name: str) -> None:
        if Path(source).absolute() in self._seen_paths:
            return
        self._seen_paths.add(Path(source).absolute())
        previous_error_count = len(self._row_errors)
        try:
            dataset = read_dataset([source], self.options)
        except InputError as error:
            if error.code == "no_questions" and len(self._row_errors) > previous_error_count:
                return
            raise
        offset = 0
        for file in dataset.files:
            rows = dataset.questions.slice(offset, file.questions)
            self._question_frames.append(_annotate_questions(rows, name if len(dataset.files) == 1 else file.name))
            offset += file.questions

    def _read_directory(self, root: Path, prefix: str) -> None:
        """An unreadable file must not hide the issues in the others."""
        split_directories = find_split_directories(root)
        skipped_names = []
        has_questions = False
        for path in list_data_files(root):
            name = prefix + path.relative_to(root).as_posix()
            try:
                if detect_benchmark(path):
                    has_questions = True
                    self._read_questions(path, name)
                elif path.name != MANIFEST_NAME and path.parent not in split_directories:
                    skipped_names.append(name)
            except InputError as error:
                if path.parent not in split_directories:
                    self._file_errors.append(error)
                    has_questions = True
        if skipped_names:
            self.notes.append(f"Skipped files that are not question files: {format_list(skipped_names)}.")
        for directory in split_directories:
            if directory / "train.csv" not in self._seen_paths:
                try:
                    self._read_labeled_images(directory, root)
                except InputError as error:
                    self._file_errors.append(error)
        if not has_questions and not split_directories:
            try:
                self._read_labeled_images(root, root)
            except InputError as error:
                message = f"{error.message}, and no benchmark file"
                raise InputError(message, code=error.code, path=error.path, row=error.row) from error

    def _read_labeled_images(self, directory: Path, root: Path) -> None:
        images, _ = list_labeled_images(directory, root, self.options)
        label = pl.col("classes").list.join(" + ")
        split = pl.col("split").replace("", None)
        group = pl.lit(directory.name).alias("group")
        self._image_frames.append(images.select(group, "path", label=label, prompt=_NULL, split=split))


def _format_errors(errors: list[InputError]) -> pl.DataFrame:
    """Shorten each error's path to its last two components."""
    examples = pl.Series("example", list(map(str, errors)), pl.String)
    return examples.str.replace(r"^.*?([^/]*/[^/]*(?:, row \d+)?: )", "$1").to_frame()


def _annotate_questions(questions: pl.DataFrame, filename: str) -> pl.DataFrame:
    tags = get_tag_columns(questions)
    group_tags = [tags[name].str.replace(r"^(\d+)$", f"{name} $1") for name in _GROUP_TAGS if name in tags]
    is_choice = pl.col("kind") == "choice"
    has_image_options = pl.col("option_style") == "images"
    option_images = pl.col("images").list.tail(pl.col("options").list.len())
    split = pl.coalesce(tags.get("split", _NULL), pl.lit(Path(filename).stem))
    gold_text = pl.col("options").list.get("gold_index", null_on_oob=True)
    rows = questions.filter(IS_ORIGINAL).select(
        pl.col("id", "images", "prompt", "kind", "gold", "cluster"),
        group=pl.concat_str(*group_tags, "kind", separator=", ", ignore_nulls=True),
        file=pl.lit(filename),
        is_named=pl.lit("dataset" in tags or "task" in tags),
        options=pl.when(has_image_options).then(option_images).otherwise("options"),
        has_image_options=has_image_options,
        gold_index=pl.when(is_choice).then(get_option_index("gold")),
        label=pl.coalesce(*(tags[name] for name in _LABEL_TAGS if name in tags), _NULL),
        split=split.str.extract(_SPLIT_PATTERN).str.to_lowercase(),
    )
    answer = pl.when(is_choice).then(gold_text).otherwise("gold")
    if (rows["kind"] == "multiselect").any():
        # The texts are sorted, so that a set is the same in any order of the options.
        index = pl.element().replace_strict(list(LETTERS), range(len(LETTERS)), default=None)
        indices = pl.col("gold").str.split("").list.eval(index).fill_null([])
        texts = pl.col("options").list.gather(indices, null_on_oob=True).list.sort().list.join(" + ")
        answer = pl.when(pl.col("gold").is_not_null(), kind="multiselect").then(texts).otherwise(answer)
    return rows.with_columns(answer=answer)
