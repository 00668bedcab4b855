"""Parsing of a single row. Whatever depends on other rows is left to the reader."""

import re
import unicodedata
from typing import Any

from msgspec import Struct

from eyechart.benchmarks.table.answers import (
    CandidateIndices,
    find_candidates,
    parse_answers,
    parse_letter,
    parse_references,
    split_selection,
)
from eyechart.benchmarks.table.image_cells import ImageCellReader
from eyechart.benchmarks.table.options import extract_inline_options, parse_options
from eyechart.datasets.cells import (
    NAN_TEXT,
    TOTAL_LABELS,
    format_metadata_cell,
    format_value,
    get_cell_text,
    parse_cell,
)
from eyechart.datasets.columns import ColumnLayout, normalize_column_name
from eyechart.datasets.options import ReadOptions
from eyechart.errors import RowError
from eyechart.types import IMAGE_PLACEHOLDER, LETTERS, OPTION_PLACEHOLDER

WITHHELD_ANSWERS = {"?", "hidden", "-1", NAN_TEXT}  # a test split has one of these in every row
_SUBJECT_ID_PATTERN = re.compile(r"(?:dev|validation|test)_(\w+)_\d+")  # MMMU's ids


class ParsedRow(Struct, array_like=True, gc=False):
    number: int
    id: str
    text: str
    has_full_prompt: bool  # `text` is from the column `full_prompt`
    hint: str
    options: list[str]  # a missing option is "", which preserves the letters of later ones
    has_inline_options: bool  # `text` contains the option placeholders
    answers: list[str]
    candidates: list[CandidateIndices]  # for each answer of a choice question
    images: list[str]
    has_numbered_images: bool
    tags: dict[str, str]
    cluster: str
    system: str
    vocabulary: str
    chain: str
    step: int | None
    option_roles: list[str]


def parse_row(
    number: int, cells: dict[str, Any], layout: ColumnLayout, image_reader: ImageCellReader, read_options: ReadOptions
) -> ParsedRow:
    get_cell = cells.get
    text = get_cell_text(get_cell(layout.question))
    full_prompt = get_cell(layout.full_prompt)
    has_full_prompt = False
    if isinstance(full_prompt, str) and (text in full_prompt or extract_inline_options(full_prompt)):
        text = full_prompt.strip()
        has_full_prompt = True
    if layout.context and (context := format_metadata_cell(get_cell(layout.context))):
        text = f"{context}\n{text}".rstrip()
    hint = layout.hint and format_metadata_cell(get_cell(layout.hint))
    if OPTION_PLACEHOLDER in text + hint or IMAGE_PLACEHOLDER in text + hint:
        raise RowError("the text contains the noncharacter U+FDD0 or U+FDD1")
    answers = parse_answers(get_cell(layout.answer))
    options = _parse_option_cells(cells, layout, answers) if layout.options or layout.option_columns else []
    inline = extract_inline_options(text)
    if inline and _is_option_list(inline[1], options, answers):
        text, options = inline
    else:
        inline = None
    if answers and options:
        answers = split_selection(answers, options)
    elif answers:
        answers = parse_references(get_cell(layout.answer), answers, text, read_options)

    images = [name for column in layout.image_columns for name in image_reader.parse_cell(get_cell(column)) or [""]]
    has_numbered_images = any(images)
    for column in layout.images:
        if not any(images):
            images = image_reader.parse_cell(get_cell(column))
    if not text and (not any(images) or re.fullmatch(TOTAL_LABELS, images[0], re.IGNORECASE)):
        raise RowError(f"`{layout.question}` is empty, and the row has no image")
    row_id = get_cell_text(get_cell(layout.id))
    chain = layout.chain and format_metadata_cell(get_cell(layout.chain))
    step = layout.step and format_metadata_cell(get_cell(layout.step))
    if step and not chain:
        raise RowError("the row has a step but no chain")
    if step and not re.fullmatch(r"\d{1,9}(\.0+)?", step):
        raise RowError(f"the step must be a non-negative integer, not {format_value(step)}")
    tags = _parse_tags(cells, layout) if layout.tags or layout.tag_columns else {}
    if layout.image_columns and "question_type" in tags:
        match = _SUBJECT_ID_PATTERN.fullmatch(row_id)
        if match:
            tags.setdefault("subject", match[1])
    return ParsedRow(
        number=number,
        id=row_id,
        text=text,
        has_full_prompt=has_full_prompt,
        hint=hint,
        options=options,
        has_inline_options=inline is not None,
        answers=answers,
        candidates=[find_candidates(answer, options) for answer in answers] if options else [],
        images=images,
        has_numbered_images=has_numbered_images,
        tags=tags,
        cluster=layout.cluster and format_metadata_cell(get_cell(layout.cluster)),
        system=layout.system and format_metadata_cell(get_cell(layout.system)),
        vocabulary=layout.vocabulary and format_metadata_cell(get_cell(layout.vocabulary)),
        chain=chain and unicodedata.normalize("NFC", chain),
        step=int(float(step)) if step else None,
        option_roles=_parse_option_roles(get_cell(layout.option_roles), options) if layout.option_roles else [],
    )


def _parse_option_cells(cells: dict[str, Any], layout: ColumnLayout, answers: list[str]) -> list[str]:
    options = parse_options(cells[layout.options]) if layout.options else []
    padding: tuple[str, ...] = ("",)
    if layout.option_columns and not options:
        options = [get_cell_text(cells.get(column)) for column in layout.option_columns]
        padding = ("", NAN_TEXT)
    while options and options[-1] in padding:
        if options[-1] and answers and parse_letter(answers[0]) == len(options) - 1:
            break  # a "nan" that is the answer was "None" before pandas parsed it
        options.pop()
    if len(options) > len(LETTERS):
        raise RowError(f"a choice question must have at most {len(LETTERS)} options, not {len(options)}")
    return options


def _is_option_list(items: list[str], options: list[str], answers: list[str]) -> bool:
    """Whether the labeled `items` in a question are its options, and not statements that those refer to."""
    if options:
        return list(map(normalize_column_name, items)) == list(map(normalize_column_name, options))
    if not answers or answers[0] in WITHHELD_ANSWERS:
        return True
    return parse_letter(answers[0]) >= 0 or max(find_candidates(split_selection(answers[:1], items)[0], items)) >= 0


def _parse_option_roles(cell: Any, options: list[str]) -> list[str]:
    roles = parse_cell(cell)
    if not roles:
        return []
    if type(roles) is not list or len(roles) != len(options):
        raise RowError(f"`option_roles` must be a list with a word for each option, not {format_value(cell)}")
    return [get_cell_text(role) for role, option in zip(roles, options, strict=True) if option]


def _parse_tags(cells: dict[str, Any], layout: ColumnLayout) -> dict[str, str]:
    values = parse_cell(cells.get(layout.tags))
    if type(values) is not dict:
        values = {} if values is None else {"tags": values}
    if layout.tag_columns:
        values = {name: cells[column] for name, column in layout.tag_columns.items()} | values
    tags = {}
    for name, value in values.items():
        text = ", ".join(map(get_cell_text, value)) if type(value) is list else format_metadata_cell(value)
        if text:
            tags[str(name)] = unicodedata.normalize("NFC", text)  # equivalent spellings form one group
    return tags
