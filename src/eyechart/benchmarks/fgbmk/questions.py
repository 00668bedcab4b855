"""The reader of FG-BMK's question files."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from eyechart.benchmarks.fgbmk.attributes import detect_attribute
from eyechart.benchmarks.fgbmk.image_paths import select_image_root
from eyechart.benchmarks.fgbmk.prompts import extract_class_name, split_options
from eyechart.benchmarks.fgbmk.question_source import (
    ATTRIBUTES,
    GRANULARITY,
    KNOWLEDGE_BIAS,
    QuestionSource,
    detect_source,
)
from eyechart.benchmarks.fgbmk.rows import Row
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError, RowError, format_list
from eyechart.files import read_json_lines
from eyechart.media.paths import make_image_path
from eyechart.scoring.metrics.distractors import make_roles_extra
from eyechart.types import LETTERS, TAXONOMIC_RANKS, Question

_SAMPLE_SIZE = 32
_YES_NO_GOLDS = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}
_GENERIC_CATEGORIES = frozenset(("", "generic", *TAXONOMIC_RANKS))


def read_questions(path: Path, options: ReadOptions) -> Iterator[tuple[int, Question]]:
    sample, rows = peek_rows(path, Row, options.encoding)
    parser = RowParser(detect_source(path, sample))
    image_roots: dict[str, str] = {}
    for row_number, row in rows:
        if row.prompt is not None:
            message = "the row is an answer, not a question; `eyechart score` reads answer files"
            raise InputError.from_location(path, row_number, message)
        try:
            question = parser.parse_row(row, row.text)
        except RowError as error:
            options.on_row_error(error.add_location(path, row_number))
            continue
        dataset = question.tags["dataset"]
        if dataset not in image_roots:
            image_names = [row.image] if image_roots else [sample_row.image for sample_row in sample]
            image_roots[dataset] = str(select_image_root(path, dataset, image_names, options).absolute())
        question.images = (make_image_path(image_roots[dataset], row.image),)
        yield row_number, question


def peek_rows[R: Row](
    path: Path, row_type: type[R], encoding: str | None = None
) -> tuple[list[R], Iterator[tuple[int, R]]]:
    """Return the first rows, from which file-level properties are inferred, and an iterator of all numbered rows."""
    rows = read_json_lines(path, row_type, encoding)
    first_rows = list(islice(rows, _SAMPLE_SIZE))
    return [row for _, row in first_rows], chain(first_rows, rows)


class RowParser:
    """Converts the rows of one file to Questions. The rows must be passed in file order."""

    def __init__(self, source: QuestionSource) -> None:
        self._source = source
        self._class_by_cluster: dict[str, str] = {}

    def parse_row(self, row: Row, prompt: str | None, source: QuestionSource | None = None) -> Question:
        """Return the row's question, without images. `source` overrides the detected one. Raises RowError."""
        if not prompt or prompt.isspace() or not row.image.strip():
            raise RowError("the question or `image` is empty")
        category = "" if row.category is None else str(row.category).strip()
        task, dataset, level = source or self._source.fill_from_row(row.image, prompt, category)
        gold_text = "" if row.gold is None else str(row.gold).strip()
        extra: dict[str, Any] = {"question_id": row.question_id, "image": row.image, "class": row.gold}
        if row.category is not None:
            extra["category"] = row.category
        question = Question(
            id="",
            prompt=prompt,
            kind="short",
            gold=gold_text or None,
            tags={"dataset": dataset, "level": level, "task": task},
            cluster=f"{dataset}/{row.image}",
            vocabulary=f"{dataset}/{level}",
            extra=extra | make_roles_extra(row.option_roles),
        )
        _set_kind(question, gold_text, lenient=task == ATTRIBUTES)
        subset = f"{level}/{question.kind}" if task == GRANULARITY else task
        question.id = f"{dataset}/{subset}/{row.question_id}"
        if task == ATTRIBUTES:
            attribute, group = detect_attribute(prompt, category) or ("other", "other")
            if dataset != "cub" and category not in _GENERIC_CATEGORIES:  # only CUB's attribute names are detected
                attribute = category
            question.tags.update(attribute=attribute, group=group)
        elif true_class := self._infer_true_class(question, gold_text, category):
            question.tags["class"] = true_class
        if row.machine_translated:
            question.tags["translated"] = "by machine"
        return question

    def _infer_true_class(self, question: Question, gold_text: str, category: str) -> str | None:
        if question.kind != "yesno":
            return question.options[LETTERS.index(question.gold)] if question.options and question.gold else gold_text
        if category not in _GENERIC_CATEGORIES:
            return category
        # In other tasks only the `yes` rows would get a class, which would bias the per-class accuracy.
        if question.tags["task"] != KNOWLEDGE_BIAS:
            return None
        name = extract_class_name(question.prompt) if question.gold == "yes" else None
        if name:
            self._class_by_cluster[question.cluster] = name
        return self._class_by_cluster.get(question.cluster)


def _set_kind(question: Question, gold: str, lenient: bool) -> None:
    """Change `question.kind` to choice or yes/no where it applies. `lenient` accepts a gold that is not an option."""
    prompt, options = split_options(question.prompt)
    if options:
        gold_index = options.index(gold) if gold in options else _match_option(gold, options)
        has_enough_letters = len(options) <= len(LETTERS)
        if has_enough_letters and (gold_index is not None or not gold):
            question.kind = "choice"
            question.prompt, question.options = prompt, options
            question.option_style = "named"
            question.gold = None if gold_index is None else LETTERS[gold_index]
        elif has_enough_letters and not lenient:
            message = f"`class` {gold!r} is none of the options in the question ({format_list(options)})"
            raise RowError(message, code="gold_not_in_options")
        elif all(_match_option(value, options) is not None for value in gold.split(",")):
            question.gold, *accepted = (value.strip() for value in gold.split(","))
            question.accepted = tuple(accepted)
    elif gold.casefold() in _YES_NO_GOLDS:
        question.kind = "yesno"
        question.gold = _YES_NO_GOLDS[gold.casefold()]
    elif "with yes or no" in prompt:
        if gold:
            raise RowError(f"the question asks for yes or no, but `class` is {gold!r}")
        question.kind = "yesno"


def _match_option(name: str, options: tuple[str, ...]) -> int | None:
    """Return the index of the only option that equals `name` apart from letter case and word separators."""
    key, *option_keys = (re.sub(r"[\s_-]+", " ", text.casefold()).strip() for text in (name, *options))
    return option_keys.index(key) if option_keys.count(key) == 1 else None
