"""The reader of HVCU-Bench's task files, and its prompt templates."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from eyechart.datasets.options import ReadOptions
from eyechart.datasets.row_errors import handle_row_errors
from eyechart.errors import RowError, format_list
from eyechart.files import read_json, read_path_variable
from eyechart.media.paths import find_image_root, resolve_image_path
from eyechart.text import fill_template
from eyechart.types import IMAGE_PLACEHOLDER, LETTERS, Question, format_option_placeholders

TASKS = ("Implication-Understanding", "Aesthetic-Appreciation", "Affective-Reasoning")
PROMPT_TEMPLATES = {
    "system": "You answer multiple-choice questions about an image. "
    "Reply with one letter, that of the best option, and give no explanation.",
    "question": "{question}\nOptions:\n{options}",
    "context": "Take the exchanges above as context, and think carefully about the next question.",
}

_IMAGE_SUFFIXES = (".jpg", ".png", ".webp", ".jpeg", ".JPG", ".PNG", ".WEBP", ".JPEG")
_ASPECTS = {
    *("metaphor", "symbolism", "contrast", "exaggeration", "dislocation"),
    *("color", "colour", "composition", "font", "graphics"),
    *("joy", "affection", "wonder", "anger", "fear", "sadness"),
}


class _Option(Struct):
    option_key: str | int
    option_text: str | int | float


class _Level(Struct):
    level: int | str
    question: str
    options: list[_Option]
    correct_answer_key: str | int


class _Item(Struct):
    id: int | str
    qa_levels: list[_Level]


def can_read_questions(path: Path, head: str) -> bool:
    return path.suffix.lower() == ".json" and re.search(r'"qa_levels"\s*:', head) is not None


def read_questions(path: Path, options: ReadOptions) -> Iterator[tuple[int, Question]]:
    templates = {**PROMPT_TEMPLATES, **options.prompt_templates.get("hvcu", {})}
    image_root = _select_image_root(path, options)
    records = read_json(path, list[Any], options.encoding)
    aspect_key = _detect_aspect_key(records)
    for row, record in enumerate(records, start=1):
        with handle_row_errors(path, row, options):
            item = convert(record, _Item, strict=False)
            if not item.qa_levels:
                raise RowError("`qa_levels` is empty")
            chain = [_make_question(path.stem, item, step, templates) for step in range(len(item.qa_levels))]
            image_path = resolve_image_path([image_root], str(item.id), _IMAGE_SUFFIXES)
            aspect = _get_text_fields(record).get(aspect_key)
            for question in chain:
                question.images = (image_path,)
                if aspect:
                    question.tags["aspect"] = aspect
                yield row, question


def _make_question(task: str, item: _Item, step: int, templates: Mapping[str, str]) -> Question:
    level = item.qa_levels[step]
    chain = f"{task}/{item.id}"
    keys = [option.option_key for option in level.options]
    letters = assign_letters(keys, level.correct_answer_key)
    texts = {letters[normalize_key(option.option_key)]: str(option.option_text) for option in level.options}
    placeholders = format_option_placeholders(len(keys))
    return Question(
        id=f"{chain}/{step + 1}",
        prompt=fill_template(templates["question"], question=level.question, options=placeholders) + IMAGE_PLACEHOLDER,
        kind="choice",
        gold=letters[normalize_key(level.correct_answer_key)],
        options=tuple(texts[letter] for letter in sorted(texts)),
        system=templates["system"] or None,
        tags={"task": task, "level": str(level.level)},
        chain=chain,
        step=step,
        lead=templates["context"] + "\n" if step and templates["context"] else "",
        extra={"item": item.id, "level": level.level, "question": level.question},
    )


def normalize_key(key: str | int) -> str:
    return str(key).strip().upper()


def assign_letters(option_keys: Sequence[str | int], gold_key: str | int) -> dict[str, str]:
    """Return option letters by normalized key. A permutation of A, B, C... is kept; other keys get letters in order."""
    keys = [normalize_key(key) for key in option_keys]
    if not 2 <= len(keys) <= len(LETTERS):
        raise RowError(f"a question must have 2 to {len(LETTERS)} options, not {len(keys)}")
    if len(set(keys)) < len(keys):
        raise RowError(f"two options have the same key: {format_list(keys)}")
    if normalize_key(gold_key) not in keys:
        message = f"`correct_answer_key` is {gold_key!r}, but the options are {format_list(keys)}"
        raise RowError(message, code="gold_not_in_options")
    if set(keys) == set(LETTERS[: len(keys)]):
        keys.sort()
    return dict(zip(keys, LETTERS, strict=False))


def _select_image_root(path: Path, options: ReadOptions) -> Path:
    """Return the first candidate directory that exists, or else the last."""
    subdirectory = Path("Image", path.stem)
    if directory := options.get_image_directory(path.stem) or read_path_variable("IMAGE_DIR"):
        directory = directory.expanduser()
        candidates = [directory / path.stem, directory / subdirectory, directory]
    else:
        candidates = [path.parent / subdirectory, (read_path_variable("DATA_DIR") or path.parent) / subdirectory]
    return find_image_root(candidates, ["."], os.path.isdir) or candidates[-1]


def _detect_aspect_key(records: list[Any]) -> str:
    """No key is documented: use `aspect` if present, or else the key whose values are mostly published aspects."""
    key_counts = Counter[str]()
    for record in records:
        key_counts.update(key for key, text in _get_text_fields(record).items() if key == "aspect" or text in _ASPECTS)
    if not key_counts or "aspect" in key_counts:
        return "aspect"
    key, count = key_counts.most_common(1)[0]
    return key if 2 * count >= len(records) else "aspect"


def _get_text_fields(record: object) -> dict[str, str]:
    """Return the normalized string fields of `record` and of the objects directly in it."""
    if not isinstance(record, dict):
        return {}
    objects = [record, *(value for value in record.values() if isinstance(value, dict))]
    return {
        key.casefold(): unicodedata.normalize("NFKC", value).strip().rstrip(".").casefold()
        for fields in objects
        for key, value in fields.items()
        if isinstance(value, str) and key != "id"
    }
