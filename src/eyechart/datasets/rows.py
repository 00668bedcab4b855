"""Reading the rows of JSON Lines, JSON, CSV, TSV, xlsx and Parquet files."""

import csv
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from eyechart.datasets.columns import detect_roles
from eyechart.datasets.spreadsheets import open_workbook
from eyechart.errors import InputError, format_exception, format_list
from eyechart.files import (
    MAX_LINE_CHARACTERS,
    make_decode_error,
    make_read_error,
    open_text,
    read_file_head,
    read_json,
    read_json_lines,
)

Rows = Generator[tuple[int, dict[str, Any]]]

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
_HEADER_SEARCH_ROWS = 20
_DETECTION_ROWS = 5
_MAX_HEADER_LENGTH = 2**16
_PARQUET_BATCH_SIZE = 256


def read_rows(path: Path, mapping: Mapping[str, str], encoding: str = "utf-8") -> Rows:
    """Yield the number of each row (its line, sheet row or position, from 1) and its cells by column name.

    `mapping` (role -> column name) is used only to locate the header and the rows.
    """
    try:
        with path.open("rb") as file:
            signature = file.read(4)
    except OSError as error:
        raise make_read_error(path, error) from error
    suffix = path.suffix.lower()
    head = read_file_head(path, encoding)[:1024]
    first_character = head.lstrip()[:1]
    if suffix == ".parquet" or signature == b"PAR1":
        yield from _read_parquet(path)
    elif suffix == ".xlsx" or signature in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        yield from _read_xlsx(path, mapping)
    elif "\0" in head:
        raise make_decode_error(path, 1, encoding, has_flag=True)
    elif suffix in JSON_LINES_SUFFIXES and first_character != "[":
        yield from read_json_lines(path, encoding=encoding)
    elif suffix in _JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and first_character in ("{", "[")):
        if _is_json_lines(path, encoding):
            yield from read_json_lines(path, encoding=encoding)
        else:
            yield from _read_json_rows(path, mapping, encoding)
    else:
        yield from _read_csv(path, mapping, encoding)


def read_column_names(path: Path, encoding: str = "utf-8") -> list[str]:
    """Return the column names in the first rows, for format detection. Errors after the first row are ignored."""
    columns: dict[str, Any] = {}
    with closing(read_rows(path, {}, encoding)) as rows:
        try:
            for _, cells in islice(rows, _DETECTION_ROWS):
                columns |= cells
        except InputError as error:
            if columns:
                return list(columns)
            # Detection precedes --encoding, but ASCII names are the same in each encoding that extends ASCII.
            if encoding == "utf-8" and isinstance(error.__cause__, UnicodeDecodeError):
                names = read_column_names(path, "latin-1")
                if "".join(names).isascii():
                    return names
            raise
    return list(columns)


def has_pasted_images(path: Path) -> bool:
    if path.suffix.lower() != ".xlsx" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith("xl/media/") for name in archive.namelist())


def _read_json_rows(path: Path, mapping: Mapping[str, str], encoding: str) -> Rows:
    """Read a single row, an array of rows (at the top level or under one key), or an object of rows by id."""
    rows = read_json(path, encoding=encoding)
    if isinstance(rows, dict) and "question" not in detect_roles(list(rows), mapping):
        arrays = [value for value in rows.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(arrays) == 1:
            rows = arrays[0]
        elif all(isinstance(value, dict) for value in rows.values()):
            rows = [{"id": key, **value} for key, value in rows.items()]
    for row, cells in enumerate(rows if isinstance(rows, list) else [rows], start=1):
        if not isinstance(cells, dict):
            raise InputError.from_location(path, row, "the row is not a JSON object")
        yield row, cells


def _is_json_lines(path: Path, encoding: str) -> bool:
    try:
        return len(list(islice(read_json_lines(path, dict[str, msgspec.Raw], encoding), 2))) == 2
    except InputError:
        return False


def _read_csv(path: Path, mapping: Mapping[str, str], encoding: str) -> Rows:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with open_text(path, encoding) as file:
        first_lines = islice(iter(lambda: file.readline(_MAX_HEADER_LENGTH), ""), _HEADER_SEARCH_ROWS)
        header_scores = {
            (index, delimiter): _score_header(next(csv.reader([line], delimiter=delimiter)), mapping)
            for index, line in enumerate(first_lines)
            for delimiter in ",\t;|"
        }
        if not header_scores:
            return
        header_index, delimiter = max(header_scores, key=lambda candidate: header_scores[candidate])
        file.seek(0)
        lines = islice(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 2**20), ""), header_index, None)
        # A space after the delimiter would otherwise hide a cell's opening quote.
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)

        def iter_numbered_rows() -> Iterator[tuple[int, list[str]]]:
            row = header_index + 1
            try:
                for cells in reader:
                    yield row, cells
                    row = header_index + reader.line_num + 1
            except csv.Error as error:
                message = f"invalid CSV ({error}); a cell that contains quotes must be quoted, with its quotes doubled"
                raise InputError.from_location(path, row, message) from error

        yield from _apply_header(path, iter_numbered_rows())


def _score_header(cells: Sequence[str], mapping: Mapping[str, str]) -> tuple[int, bool]:
    """Titles and notes may precede the header, which is the first row with the most roles."""
    names = [cell for cell in cells if 0 < len(cell) < 200]
    return len(detect_roles(names, mapping)), len(names) > 1


def _apply_header(path: Path, rows: Iterator[tuple[int, Sequence[str]]]) -> Rows:
    """Key each row's cells by the first row. Blank rows and repeated headers are skipped."""
    _, header = next(rows)
    names: dict[str, None] = {}
    for number, cell in enumerate(header, start=1):
        name = cell.strip() or f"column {number}"
        # Padding keeps a duplicate distinct, so that `resolve_layout` can reject it if it is used.
        names[name + " " * number if name in names else name] = None
    for row, cells in rows:
        if len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :]):
            message = f"the row has {len(cells)} cells, but the header has {len(names)}"
            raise InputError.from_location(path, row, message)
        if cells != header and any(cell and not cell.isspace() for cell in cells):
            yield row, dict(zip(names, chain(cells, repeat("")), strict=False))


def _read_xlsx(path: Path, mapping: Mapping[str, str]) -> Rows:
    with open_workbook(path, as_displayed=True) as book:
        sheets = [book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string") for name in book.sheet_names]
        frames = {sheet.name: sheet.to_polars().fill_null("") for sheet in sheets if sheet.height}
    header_indices = {}
    for name, frame in frames.items():
        scores = [_score_header(cells, mapping) for cells in frame.head(_HEADER_SEARCH_ROWS).iter_rows()]
        header_indices[name] = scores.index(max(scores))
    roles = {name: detect_roles(frames[name].row(index), mapping) for name, index in header_indices.items()}
    question_sheets = [name for name in frames if "question" in roles[name] and len(roles[name]) > 1]
    if len(question_sheets) > 1:
        message = f"the sheets {format_list(question_sheets)} all contain questions; save each as a separate file"
        raise InputError.from_location(path, None, message)
    if frames:
        name = max(question_sheets or frames, key=lambda name: len(roles[name]))
        # Remove the time of day that the parser appends to a date.
        frame = frames[name].with_columns(pl.all().str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1"))
        yield from _apply_header(path, islice(enumerate(frame.iter_rows(), start=1), header_indices[name], None))


def _read_parquet(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            table = pl.scan_parquet(file).with_columns(_decode_class_labels(path))
            batches = table.collect_batches(chunk_size=_PARQUET_BATCH_SIZE)
            yield from enumerate(chain.from_iterable(batch.iter_rows(named=True) for batch in batches), start=1)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        message = f"the file cannot be read as Parquet ({format_exception(error)})"
        raise InputError.from_location(path, None, message) from error


def _decode_class_labels(path: Path) -> list[pl.Expr]:
    """Hugging Face stores class labels as integers, and their names in the file's metadata."""
    with path.open("rb") as file:
        metadata = pl.read_parquet_metadata(file).get("huggingface", "{}")
    try:
        features = dict(msgspec.json.decode(metadata)["info"]["features"])
    except msgspec.DecodeError, KeyError, TypeError, ValueError:
        return []
    return [
        pl.col(name).replace_strict(dict(enumerate(feature["names"])), default=None, return_dtype=pl.String)
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    ]
