"""The reader of ChinaHeritaQA's question files, and its prompt templates."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from msgspec import Struct, convert, field

from eyechart.datasets.options import ReadOptions
from eyechart.datasets.row_errors import handle_row_errors
from eyechart.errors import RowError
from eyechart.files import read_json, read_path_variable
from eyechart.media.paths import find_image_root, make_image_path, split_path
from eyechart.scoring.metrics.distractors import make_roles_extra
from eyechart.text import fill_template
from eyechart.types import LETTERS, Question, format_option_placeholders

LANGUAGES = ("cn", "en")
PROMPT_TEMPLATES = {
    "text_options_cn": "本题有{count}个文字选项。\n问题：{question}\n\n选项：\n{options}",
    "text_options_en": "There are {count} options, given as text.\nQuestion: {question}\n\nOptions:\n{options}",
    "image_options_cn": "本题有{count}个图片选项。\n图片与选项的对应关系：{mapping}\n问题：{question}",
    "image_options_en": "There are {count} options, given as images.\nIn order: {mapping}\nQuestion: {question}",
    "mapping_cn": "第{number}张图是{letter}",
    "mapping_en": "image {number} is {letter}",
}


class _BilingualText(Struct):
    cn: str
    en: str


class _Option(Struct):
    is_true: bool
    text: _BilingualText | None = None
    img_url: str | None = None


class _Entry(Struct):
    options: list[_Option]
    index: int | None = None
    img_url: str | None = None
    name: _BilingualText | None = field(name="Name", default=None)
    option_roles: list[str] = []  # only `eyechart build` writes this key and the next
    machine_translated: list[str] = []


class _Task(Struct):
    question_content: _BilingualText
    entries: list[Any] = field(name="options_INFO")
    has_text_options: bool = field(name="is_img_in_question", default=True)


class _QuestionFile(Struct):
    instruction: _BilingualText = field(name="promote")
    task: _Task = field(name="question_info")


def can_read_questions(path: Path, head: str) -> bool:
    return path.suffix.lower() == ".json" and re.search(r'"(question_info|options_INFO)"\s*:\s*[\[{]', head) is not None


def read_questions(path: Path, options: ReadOptions) -> Iterator[tuple[int, Question]]:
    """Yield the row number and a question in each language for each entry."""
    file: _QuestionFile = read_json(path, _QuestionFile, options.encoding)
    task = file.task
    templates = {**PROMPT_TEMPLATES, **options.prompt_templates.get("heritage", {})}
    image_root = None
    for row, entry in _iter_entries(path, task, options):
        urls = [entry.img_url or ""] if task.has_text_options else [option.img_url or "" for option in entry.options]
        image_root = image_root or _select_image_root(path, options, urls[0])
        images = tuple(make_image_path(image_root, url) for url in urls)
        gold_index = [option.is_true for option in entry.options].index(True)
        site_image = images[0 if task.has_text_options else gold_index]
        index = row - 1 if entry.index is None else entry.index
        for language in LANGUAGES:
            stem = getattr(task.question_content, language)
            if entry.name:
                stem = fill_template(stem, name=getattr(entry.name, language))
            instruction = getattr(file.instruction, language)
            if instruction and not instruction.endswith("\n"):
                instruction += "\n"
            # The texts of image options name their sites, which would leak the gold.
            texts = tuple(getattr(option.text, language) if task.has_text_options else "" for option in entry.options)
            question = Question(
                images=images,
                prompt=instruction + _format_prompt(templates, language, stem, len(texts), task.has_text_options),
                kind="choice",
                gold=LETTERS[gold_index],
                options=texts,
                option_style="lettered" if task.has_text_options else "images",
                extra={"index": index, "question": stem, **make_roles_extra(entry.option_roles)},
                cluster=site_image,
                **make_id_and_tags(path.stem, index, language, site_image),
            )
            if language in entry.machine_translated:
                question.tags["translated"] = "by machine"
            yield row, question


def _iter_entries(path: Path, task: _Task, options: ReadOptions) -> Iterator[tuple[int, _Entry]]:
    for row, record in enumerate(task.entries, start=1):
        with handle_row_errors(path, row, options):
            entry = convert(record, _Entry, strict=False)
            _validate_entry(entry, task)
            yield row, entry


def make_id_and_tags(task: str, index: int, language: str, site_image: str) -> dict[str, Any]:
    """Return a question's `id` and `tags` fields. The site is the name of the directory of `site_image`."""
    tags = {"task": task, "lang": language}
    if site := PureWindowsPath(site_image).parent.name:
        tags["site"] = site
    return {"id": f"{task}/{index}/{language}", "tags": tags}


def _validate_entry(entry: _Entry, task: _Task) -> None:
    if not 2 <= len(entry.options) <= len(LETTERS):
        raise RowError(f"a question must have 2 to {len(LETTERS)} options, not {len(entry.options)}")
    gold_count = sum(option.is_true for option in entry.options)
    if gold_count != 1:
        raise RowError(f"one option must have `is_true`, not {gold_count}", code="gold_not_in_options")
    if entry.name is None and "{name}" in task.question_content.cn + task.question_content.en:
        raise RowError("the entry has no `Name` to insert into the question")
    if not task.has_text_options:
        if not all(option.img_url for option in entry.options):
            raise RowError("an image option has no `img_url`")
    elif not entry.img_url:
        raise RowError("the entry has no `img_url`, although `is_img_in_question` is not false")
    elif not all(option.text for option in entry.options):
        raise RowError("an option has no `text`")


def _format_prompt(
    templates: Mapping[str, str], language: str, stem: str, option_count: int, has_text_options: bool
) -> str:
    values = {"count": str(option_count), "question": stem}
    if has_text_options:
        placeholders = format_option_placeholders(option_count)
        return fill_template(templates[f"text_options_{language}"], **values, options=placeholders)
    mapping = ", ".join(
        fill_template(templates[f"mapping_{language}"], number=str(index + 1), letter=LETTERS[index])
        for index in range(option_count)
    )
    return fill_template(templates[f"image_options_{language}"], **values, mapping=mapping)


def _select_image_root(path: Path, options: ReadOptions, image_url: str) -> Path:
    """Return the first candidate that contains the top directory of `image_url` (`Image_data`), or else the first."""
    if directory := options.get_image_directory(path.stem):
        candidates = [directory, directory / "Images"]
    else:
        candidates = [path.parent.parent / "Images", path.parent / "Images", path.parent]
        if data_directory := read_path_variable("DATA_DIR"):
            candidates.append(data_directory / "Images")
        if image_directory := read_path_variable("IMAGE_DIR"):
            candidates.insert(0, image_directory)
    top_directory = next((name for name in split_path(image_url) if name.strip(".")), "")
    return find_image_root(candidates, [top_directory], os.path.exists) or candidates[0]
