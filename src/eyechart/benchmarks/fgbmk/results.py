"""FG-BMK's answer files: question rows with the prompt in `prompt`, the reply in `text`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict

from eyechart.benchmarks.fgbmk.question_source import (
    ATTRIBUTES,
    GRANULARITY,
    KNOWLEDGE_BIAS,
    QuestionSource,
    detect_source,
)
from eyechart.benchmarks.fgbmk.questions import RowParser, peek_rows
from eyechart.benchmarks.fgbmk.rows import Row
from eyechart.benchmarks.result_files import METADATA_KEY, REPLY_FIELDS, sanitize_file_name
from eyechart.dataframes import add_tag_columns, iter_answers
from eyechart.errors import InputError, RowError
from eyechart.files import write_atomically
from eyechart.types import Answer

logger = logging.getLogger(__name__)

_KIND_SUFFIXES = {"choice": "choice", "yesno": "true_false", "short": "short_answer"}


class _ExportMetadata(Struct, gc=False, rename={"source": "origin"}):
    """The fields that rescoring needs in addition to the authors' keys."""

    source: QuestionSource | None = None
    names: list[str] | None = None
    finish_reason: str | None = None
    probabilities: tuple[float, ...] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _AnswerRow(Row, kw_only=True, rename={"metadata": METADATA_KEY}):
    metadata: _ExportMetadata | None = None


def read_answers(path: Path) -> Iterator[Answer]:
    sample, rows = peek_rows(path, _AnswerRow)
    parser = RowParser(detect_source(path, sample))
    row_by_id: dict[str, int] = {}
    question_ids = set()
    for row_number, row in rows:
        metadata = row.metadata or _ExportMetadata()
        try:
            question = parser.parse_row(row, row.prompt, metadata.source)
        except RowError as error:
            raise error.add_location(path, row_number) from error
        if row_by_id.setdefault(question.id, row_number) != row_number:
            message = f"question {row.question_id} is also answered in row {row_by_id[question.id]}"
            raise InputError.from_location(path, row_number, message, "duplicate_id")
        if row.metadata is None and isinstance(row.question_id, int):
            question_ids.add(row.question_id)
        answer = Answer(**asdict(question), **{name: getattr(metadata, name) for name in REPLY_FIELDS}, reply=row.text)
        answer.prompt = question.text
        answer.images = (row.image,)
        answer.format = "fgbmk"
        answer.error = (metadata.error or "the answer file has no reply") if row.text is None else None
        if metadata.names:
            answer.extra["names"] = metadata.names
        yield answer
    max_id = max(question_ids, default=0)
    if max_id > len(question_ids):
        message = "%s lacks %s of the question ids up to %s. Is a shard missing?"
        logger.warning(message, path, f"{max_id - len(question_ids):,}", max_id)


def write_answers(answers: pl.DataFrame, model: str, destination: Path) -> list[Path]:
    """Write one file if `destination` ends in .jsonl, or else one per question file, in the authors' layout."""
    files = {destination: answers}
    if destination.suffix.lower() != ".jsonl":
        kind = pl.when(pl.col("tag:task") == GRANULARITY).then("kind")
        frame = add_tag_columns(answers, *QuestionSource._fields).with_columns(file_kind=kind)
        partitions = frame.partition_by("tag:task", "tag:dataset", "tag:level", "file_kind", as_dict=True)
        files = {destination / _get_subdirectory(*key) / "merge.jsonl": rows for key, rows in partitions.items()}
    for path, rows in files.items():
        # ASCII escapes, as in the authors' files, because their script reads with the locale's encoding.
        with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(json.dumps(_serialize_answer(answer)) + "\n" for answer in iter_answers(rows))
    return list(files)


def _get_subdirectory(task: str, dataset: str, level: str, kind: str) -> Path:
    dataset, level = sanitize_file_name(dataset), sanitize_file_name(level)
    if task == KNOWLEDGE_BIAS:
        return Path(dataset, "questions_true_false_all_class")
    if task == ATTRIBUTES:
        return Path(dataset, f"{dataset}_attribute_questions")
    return Path(dataset, level, f"{level}_question_{_KIND_SUFFIXES[kind]}")


def _serialize_answer(answer: Answer) -> dict[str, Any]:
    extra = answer.extra
    metadata = {name: getattr(answer, name) for name in REPLY_FIELDS} | {"names": extra.get("names")}
    metadata["origin"] = [answer.tags[name] for name in QuestionSource._fields]
    return {
        "question_id": extra["question_id"],
        "image": extra["image"],
        "prompt": answer.prompt,
        "text": answer.reply,
        **{key: extra[key] for key in ("class", "category") if key in extra},
        METADATA_KEY: {name: value for name, value in metadata.items() if value},
    }
