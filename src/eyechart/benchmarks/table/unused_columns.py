"""Rejection of unused columns without which a row would be read as another question."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from eyechart.benchmarks.table.answers import find_candidates
from eyechart.benchmarks.table.row_parser import ParsedRow
from eyechart.datasets.cells import EMBEDDED_IMAGE_PREFIXES, format_metadata_cell, is_image_reference, parse_cell
from eyechart.datasets.columns import ColumnLayout, format_mapping_hint, normalize_column_name
from eyechart.errors import RowError

# What a column may contain, by its normalized name.
_KEY_PATTERNS = {
    "context": r"(?:\w+_)?(?:context|passage|paragraph|premise)s?(?:_text|_\d+)?|article|document|background"
    r"|scenario|story|table|transcript|材料|背景|上下文",
    "question": r"question_text|query|(?:full_|user_|task_)?prompt|instructions?|问题|题目",
    "gold": r"correct_answer|gt_answer|ground_?truth|gold|gt|(?:gold|true|right|reference|expected)_answer",
    "answer": r"solution|target|reference|expected(?:_output)?|output|truth|correct(?:_option|_choice)?|ans"
    r"|(?:final|short)_answer|answer_(?:text|key)|答案",
    "media": r"(?:video|clip|audio|movie|sound|youtube|vid)s?"
    r"(?:_?(?:id|idx|uid|name|path|file|filename|url|\d+))?|视频|音频",
    "provenance": r"\w*(?:_id|url|link|source|license)|(?:orig(?:inal)?|source)_(?:file_?name|name|path|file)"
    r"|\w*(?:thumb|solution|explanation|rationale|answer)\w*",
}
_MEDIA_SUFFIX_PATTERN = re.compile(r"\.(?:mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|wav|mp3|flac|ogg|m4a)['\"\] ]*$", re.I)
_CATEGORY_PATTERN = re.compile(r"[a-z]+(?: [a-z]+){0,2}")  # such as MathVista's `context`, "natural image"
_MIN_EMBEDDED_LENGTH = 64  # a shorter text without a suffix is no image
_SECOND_IMAGE_PATTERN = re.compile(r"second|other|ref|right|after|target|query|pair|candidate|2|_b$")


def validate_unused_cells(row: ParsedRow, cells: dict[str, Any], layout: ColumnLayout, roles: Collection[str]) -> None:
    """Raise RowError for a cell that seems to belong to the question. `roles` are those that the user mapped."""
    lacks_images = not (layout.images or layout.image_columns or "images" in roles)
    lacks_options = not (row.options or layout.options or layout.option_columns or "options" in roles)
    for name in (*layout.unused, *layout.images[1:]):
        cell = cells[name]
        if not cell:
            continue
        content = _detect_content(name)
        if (
            not content
            and type(cell) is str
            and len(cell) < _MIN_EMBEDDED_LENGTH
            and "." not in cell
            and "[" not in cell
        ):
            continue
        if is_image_reference(cell):
            if lacks_images:
                raise RowError(f"`{name}` appears to contain an image. {format_mapping_hint('images', name)}")
            if content != "provenance" and (image_column := _find_other_image(name, cells, layout)):
                names = ",".join(filter(None, layout.image_columns)) or image_column
                raise _make_error(name, "another image", f"--column images={names},{name}")
        elif content == "media" or (content != "provenance" and _has_media_suffix(cell)):
            if format_metadata_cell(str(cell)) and (_has_media_suffix(cell) or not any(row.images)):
                raise _make_error(name, "video or audio, which cannot be read", "frames as --column images=NAME")
        elif content and isinstance(cell, str | int | float | list):
            _validate_text(name, content, row, cell, layout, roles)
        items = parse_cell(cell) if lacks_options and row.answers else None
        if not isinstance(items, list) or len(items) < 2:
            continue
        if all(isinstance(item, str) for item in items) and max(find_candidates(row.answers[0], items)) >= 0:
            raise RowError(f"`{name}` appears to contain options. {format_mapping_hint('options', name)}")


def _make_error(name: str, description: str, flag: str) -> RowError:
    return RowError(f"`{name}` appears to contain {description}. Pass {flag}, or --column ignore={name} to omit it")


@lru_cache(maxsize=4096)
def _detect_content(name: str) -> str:
    key = normalize_column_name(name)
    return next((content for content, pattern in _KEY_PATTERNS.items() if re.fullmatch(pattern, key)), "")


def _has_media_suffix(cell: Any) -> bool:
    if type(cell) is list:
        cell = cell[0]
    if type(cell) is dict:
        cell = cell.get("path")
    return type(cell) is str and _MEDIA_SUFFIX_PATTERN.search(cell[-8:]) is not None


def _validate_text(
    name: str, content: str, row: ParsedRow, cell: Any, layout: ColumnLayout, roles: Collection[str]
) -> None:
    text = format_metadata_cell(" ".join(map(str, cell)) if isinstance(cell, list) else cell)
    if not text or content == "provenance":
        return
    if content in ("context", "question"):
        if text in row.text or text in row.hint or _CATEGORY_PATTERN.fullmatch(text):
            return
        if content == "context":
            raise _make_error(name, "text that the question needs", f"--column context={name}")
        # The question's own column is unused if a full prompt replaced it.
        if "question" not in roles and not row.has_full_prompt:
            raise _make_error(name, "a part of the prompt", f"--column question={name} or --column context={name}")
    elif row.answers and "answer" not in roles and not row.candidates:
        # `label` often names the image's class, whereas `solution` beside `answer` explains it.
        is_rival = content == "gold" or normalize_column_name(layout.answer) == "label"
        if is_rival and not re.search(rf"(?<!\w){re.escape(row.answers[0])}(?!\w)", text, re.IGNORECASE):
            raise _make_error(name, f"another answer than `{layout.answer}`", f"--column answer={name}")


def _find_other_image(name: str, cells: dict[str, Any], layout: ColumnLayout) -> str | None:
    """Return the image column in use, unless the column `name` is that column or refers to one of its images."""
    columns = [column for column in layout.image_columns if cells.get(column)]
    columns = columns or [column for column in layout.images if cells.get(column)][:1]
    if not columns:  # a row without an image, or a table that the user declared to have none
        return next(filter(None, (*layout.images, *layout.image_columns)), None)
    path = _get_image_path(cells[name])
    for column in columns:
        if cells[column] == cells[name]:
            return None
        used_path = _get_image_path(cells[column])
        if path and used_path:
            if f"/{path}".endswith(f"/{used_path}") or f"/{used_path}".endswith(f"/{path}"):
                return None
        elif (path or used_path) and not _SECOND_IMAGE_PATTERN.search(normalize_column_name(name)):
            return None  # the file name of an embedded image
    return columns[0]


def _get_image_path(cell: Any) -> str | None:
    """Return the path of the first image of `cell`, or None if it is embedded or an index."""
    image = parse_cell(cell)
    if type(image) is list and image:
        image = image[0]
    if type(image) is not str or image.startswith(EMBEDDED_IMAGE_PREFIXES) or "." not in image.removesuffix(".0"):
        return None
    return image.strip().replace("\\", "/").removeprefix("./")
