"""ChinaHeritaQA's result workbooks: `<model>/Evaluator_<task>_<lang>.xlsx`."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import polars as pl

from eyechart.benchmarks.heritage.questions import make_id_and_tags
from eyechart.benchmarks.result_files import (
    METADATA_KEY,
    apply_export_metadata,
    get_export_metadata,
    partition_by_tags,
    resolve_output_paths,
    sanitize_file_name,
    shorten_model_name,
)
from eyechart.dataframes import iter_answers
from eyechart.datasets.spreadsheets import MAX_SHEET_ROWS, read_workbook, write_workbook
from eyechart.errors import InputError, RowError, format_list
from eyechart.types import LETTERS, Answer

_FILE_NAME = re.compile(r"Evaluator_(.+)_(cn|en)(?![a-z])", re.IGNORECASE)
_REQUIRED_COLUMNS = ("index", "gold", "pred", "raw_output")
_OPTION_COLUMNS = [f"options_{letter}" for letter in LETTERS]
_MAX_TITLE_ROWS = 20


def can_read_answers(path: Path, head: str) -> bool:
    if path.suffix.lower() != ".xlsx":
        return False
    return bool(_FILE_NAME.match(path.name)) or {"pred", "raw_output"} <= set(_read_sheet(path)[0].columns)


def read_answers(path: Path) -> Iterator[Answer]:
    sheet, first_row = _read_sheet(path)
    if missing := [name for name in _REQUIRED_COLUMNS if name not in sheet.columns]:
        raise InputError.from_location(path, None, f"the header of the first sheet lacks {format_list(missing)}")
    match = _FILE_NAME.search(path.stem)
    if not match and METADATA_KEY not in sheet.columns:
        message = "the file name must give the task and language, as in Evaluator_q1_cn.xlsx"
        raise InputError.from_location(path, None, message)
    task, language = (match[1], match[2].lower()) if match else ("", "")
    row_by_id: dict[str, int] = {}
    indices = set()
    for row, cells in enumerate(sheet.iter_rows(named=True), start=first_row):
        if not any(cells[name] for name in _REQUIRED_COLUMNS[1:]):
            continue  # a blank row, or a manually added total
        try:
            answer = _parse_row(cells, task, language, f"{path}, row {row}")
        except RowError as error:
            raise error.add_location(path, row) from error
        if row_by_id.setdefault(answer.id, row) != row:
            message = f"the index {cells['index']} is also in row {row_by_id[answer.id]}"
            raise InputError.from_location(path, row, message, "duplicate_id")
        indices.add(answer.extra["index"])
        yield answer
    if METADATA_KEY not in sheet.columns:
        # The authors' runner omits the row of an image that it cannot read.
        for index in sorted(set(range(max(indices, default=0))) - indices):
            answer = _make_blank_answer(task, index, language, site_image="")
            answer.error = f"{path}: the workbook has no row with the index {index}"
            yield answer


def _read_sheet(path: Path) -> tuple[pl.DataFrame, int]:
    """Return the rows below the header, which may follow a title, and the number of the first row."""
    sheet = read_workbook(path)
    top_rows = [sheet.columns, *sheet.head(_MAX_TITLE_ROWS).rows()]
    headers = [[(cell or "").strip().lower().replace(" ", "_") for cell in row] for row in top_rows]
    header_index = next((index for index, names in enumerate(headers) if "gold" in names), 0)
    return pl.DataFrame(dict(zip(headers[header_index], sheet.slice(header_index), strict=True))), header_index + 2


def _make_blank_answer(task: str, index: int, language: str, site_image: str) -> Answer:
    return Answer(
        prompt="",
        kind="choice",
        gold=None,
        cluster="/".join(PureWindowsPath(site_image).parts[-2:]),  # independent of the image root
        format="heritage",
        extra={"index": index, "question": ""},
        **make_id_and_tags(task, index, language, site_image),
    )


def _parse_row(cells: dict[str, str | None], task: str, language: str, location: str) -> Answer:
    index_match = re.fullmatch(r"(\d{1,7})(\.0*)?", (cells["index"] or "").strip())
    if not index_match or int(index_match[1]) >= MAX_SHEET_ROWS:
        raise RowError(f"`index` must be an integer from 0 to {MAX_SHEET_ROWS - 1:,}, not {cells['index']!r}")
    options = _get_options(cells)
    gold = (cells["gold"] or "").strip().upper()
    if gold not in list(LETTERS[: len(options)]):
        message = f"`gold` must be the letter of one of the {len(options)} options, not {gold!r}"
        raise RowError(message, code="gold_not_in_options")
    image = cells.get("image") or ""
    has_image_options = not image and all(re.search(r"[/\\].*\.\w{3,4}$", option[-300:]) for option in options)
    site_image = options[LETTERS.index(gold)] if has_image_options else image
    answer = _make_blank_answer(task, int(index_match[1]), language, site_image)
    answer.gold = gold
    answer.prompt = answer.extra["question"] = cells.get("question") or ""
    if has_image_options:
        answer.images = options
        answer.options = ("",) * len(options)
        answer.option_style = "images"
    else:
        answer.images = (image,) if image else ()
        answer.options = options
    reply = cells["raw_output"] or cells["pred"] or ""
    if not reply:
        answer.error = f"{location}: the row has no reply"
    answer = apply_export_metadata(answer, cells.get(METADATA_KEY))
    answer.reply = reply if answer.error is None else None
    return answer


def _get_options(cells: dict[str, str | None]) -> tuple[str, ...]:
    options = [cells.get(name.lower()) or "" for name in _OPTION_COLUMNS]
    while options and not options[-1]:
        options.pop()
    return tuple(options)


def write_answers(answers: pl.DataFrame, model: str, destination: Path) -> list[Path]:
    partitions = partition_by_tags(answers, "task", "lang")
    names = [sanitize_file_name(f"Evaluator_{task}_{language}.xlsx") for task, language in partitions]
    paths = resolve_output_paths(destination, [Path(shorten_model_name(model), name) for name in names])
    for path, partition in zip(paths, partitions.values(), strict=True):
        option_columns = _OPTION_COLUMNS[: max(5, *partition["options"].list.len())]
        rows = [_serialize_answer(answer, option_columns) for answer in iter_answers(partition)]
        write_workbook(path, pl.DataFrame(rows, infer_schema_length=None))
    return paths


def _serialize_answer(answer: Answer, option_columns: list[str]) -> dict[str, Any]:
    has_image_options = answer.option_style == "images"
    options = dict(zip(option_columns, answer.images if has_image_options else answer.options, strict=False))
    return {
        "index": answer.extra["index"],
        "image": None if has_image_options else next(iter(answer.images), None),
        "question": answer.extra["question"],
        "gold": answer.gold,
        "pred": answer.prediction,
        "correct": int(answer.status == "correct"),
        "raw_output": answer.reply,
        **{name: options.get(name) for name in option_columns},
        METADATA_KEY: msgspec.json.encode(get_export_metadata(answer)).decode(),
    }
