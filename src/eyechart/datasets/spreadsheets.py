"""Workbook and CSV I/O that preserves arbitrary text and never writes a formula."""

import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import ParseError

import fastexcel
import msgspec
import polars as pl
from xlsxwriter import Workbook
from xlsxwriter.exceptions import XlsxFileError
from xlsxwriter.worksheet import Worksheet

from eyechart.compat.xlsxwriter import LosslessWorksheet
from eyechart.datasets.workbook_xml import apply_number_formats, exceeds_shared_text_size
from eyechart.errors import InputError, format_exception, format_list
from eyechart.files import make_read_error, write_atomically

logger = logging.getLogger(__name__)

# Excel's limits.
MAX_CELL_LENGTH = 32_767  # in UTF-16 code units
MAX_SHEET_ROWS = 1_048_575  # excluding the header
MAX_SHEET_COLUMNS = 16_384

MAX_UNCOMPRESSED_BYTES = 4 * 2**30
_MAX_EMPTY_CELLS = 4_000_000
_MAX_SHARED_TEXT_BYTES = 2**28  # in addition to _MAX_TEXT_EXPANSION times the uncompressed size
_MAX_TEXT_EXPANSION = 16
_CONTINUATION_PATTERN = re.compile(r"(.*) \(continued \d+\)", re.DOTALL)
_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Za-z]{1,9})(\d{1,18})[^<>]*+(?<!/)>""")
_UNEVALUATED_PATTERN = re.compile(rb'<c r="(\w+)"[^<>]*+><f>[^<>]*+</f>(?:<v ?/>|<v>0?</v>)?</c>')
# CSV cells that a spreadsheet evaluates. A leading apostrophe is escaped too, so that escaping is reversible.
_FORMULA_PATTERN = r"^([\s\x00-\x1f]*[=+\-@＝＋－＠]|[\t\r'])"


def write_workbook(path: Path, frame: pl.DataFrame) -> None:
    """Write `frame` as xlsx. Data beyond Excel's limits goes to continuation columns and sheets."""
    frame = _split_long_cells(path, _flatten_frame(frame))
    if frame.width > MAX_SHEET_COLUMNS:
        raise InputError.from_location(path, None, f"the table exceeds Excel's {MAX_SHEET_COLUMNS:,} columns; use CSV")
    if frame.height > MAX_SHEET_ROWS:
        logger.warning("%s: rows beyond %s are written to continuation sheets.", path.name, f"{MAX_SHEET_ROWS:,}")
    with write_atomically(path) as temporary_path:
        temporary_path.touch()  # fail early if the path is not writable
        try:
            with Workbook(temporary_path, {"constant_memory": True, "use_zip64": True}) as book:
                book.set_properties({"created": datetime(1980, 1, 1)})  # for reproducible output
                for index, start in enumerate(range(0, max(frame.height, 1), MAX_SHEET_ROWS)):
                    sheet = book.add_worksheet(_format_part_name("Sheet1", index), worksheet_class=LosslessWorksheet)
                    _write_sheet(sheet, frame.slice(start, MAX_SHEET_ROWS))
        except XlsxFileError as error:
            raise OSError(str(error)) from error


def write_csv(path: Path, frame: pl.DataFrame) -> None:
    """Write UTF-8 with a BOM, as Excel expects. Text that resembles a formula is prefixed with an apostrophe."""
    frame = _flatten_frame(frame).with_columns(pl.col(pl.String).str.replace(_FORMULA_PATTERN, "'${1}"))
    frame.columns = pl.Series(frame.columns, dtype=pl.String).str.replace(_FORMULA_PATTERN, "'${1}").to_list()
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        frame.write_csv(file, include_bom=True, quote_style="non_numeric")


@contextmanager
def open_workbook(path: Path, *, as_displayed: bool = False) -> Iterator[fastexcel.ExcelReader]:
    """Yield a reader. Load its sheets inside the block, where read and parse errors become InputError.

    With `as_displayed`, a number is read as the text that its number format shows.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            _validate_workbook(path, archive)
            content = apply_number_formats(archive) if as_displayed else None
        yield fastexcel.read_excel(content or path.read_bytes())
    except OSError as error:
        raise make_read_error(path, error) from error
    except (
        fastexcel.FastExcelError,
        pl.exceptions.PolarsError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ParseError,
        RuntimeError,  # encryption or unsupported compression
        ValueError,
    ) as error:
        message = f"the file is corrupt or not an xlsx workbook ({format_exception(error)})"
        raise InputError.from_location(path, None, message) from error


def read_workbook(path: Path) -> pl.DataFrame:
    """Return the first sheet as text, merged with its continuation columns and sheets. Empty cells are null."""
    with open_workbook(path) as book:
        first_name, *other_names = book.sheet_names
        names = [first_name, *(name for name in other_names if _get_base_name(name) == first_name)]
        frame = pl.concat(book.load_sheet(name, dtypes="string").to_polars() for name in names)
    parts: dict[str, list[pl.Series]] = {}
    for column in frame:
        base_name = _get_base_name(column.name)
        parts.setdefault(base_name if base_name in parts else column.name, []).append(column)
    return pl.DataFrame([_join_columns(columns) for columns in parts.values()])


def _flatten_frame(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([_flatten_column(column) for column in frame])


def _flatten_column(column: pl.Series) -> pl.Series:
    """Convert `column` to text, numbers or Booleans. Nested values become JSON."""
    if column.dtype.is_nested():
        texts = [None if value is None else msgspec.json.encode(value).decode() for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    if column.dtype.is_numeric():
        # Excel stores 15 digits, and no infinity or NaN.
        return column if (column.cast(pl.Float64).abs() < 1e15).all() else column.cast(pl.String)
    return column if column.dtype == pl.Boolean else column.cast(pl.String)


def _format_part_name(base_name: str, index: int) -> str:
    return f"{base_name} (continued {index})" if index else base_name


def _get_base_name(part_name: str) -> str | None:
    match = _CONTINUATION_PATTERN.fullmatch(part_name)
    return match and match[1]


def _split_long_cells(path: Path, frame: pl.DataFrame) -> pl.DataFrame:
    """Append continuation columns, so that the existing columns keep their indices."""
    split_names = []
    for column in frame.select(pl.col(pl.String)):
        row_indices = (column.str.len_bytes() > MAX_CELL_LENGTH).arg_true()  # an upper bound on the code units
        cells = [list(_split_text(text)) for text in column.gather(row_indices)]
        part_count = max(map(len, cells), default=1)
        if part_count == 1:
            continue
        split_names.append(column.name)
        for index in range(part_count):
            texts = pl.Series([parts[index] if index < len(parts) else None for parts in cells])
            part = column.clear(frame.height) if index else column.clone()
            frame = frame.with_columns(part.scatter(row_indices, texts).alias(_format_part_name(column.name, index)))
    if split_names:
        message = "%s: text beyond %s characters in %s is written to the columns marked `continued`."
        logger.warning(message, path.name, f"{MAX_CELL_LENGTH:,}", format_list(split_names))
    return frame


def _split_text(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        encoded = text[start : start + MAX_CELL_LENGTH].encode("utf-16-le")
        part = encoded[: 2 * MAX_CELL_LENGTH].decode("utf-16-le", "ignore")  # drops a trailing lone surrogate
        yield part
        start += len(part)


def _join_columns(columns: list[pl.Series]) -> pl.Series:
    if len(columns) == 1:
        return columns[0]
    return pl.select(pl.when(columns[0].is_not_null()).then(pl.concat_str(columns, ignore_nulls=True))).to_series()


def _write_sheet(sheet: Worksheet, frame: pl.DataFrame) -> None:
    # `sheet.write` would convert text to formulas and links.
    writers_by_type = {pl.String(): sheet.write_string, pl.Boolean(): sheet.write_boolean}
    writers = [writers_by_type.get(dtype, sheet.write_number) for dtype in frame.dtypes]
    for column_index, name in enumerate(frame.columns):
        sheet.write_string(0, column_index, name)
    sheet.freeze_panes(1, 0)
    for row_index, values in enumerate(frame.iter_rows(), start=1):
        for column_index, value in enumerate(values):
            if value is not None:
                writers[column_index](row_index, column_index, value)


def _validate_workbook(path: Path, archive: zipfile.ZipFile) -> None:
    """The parser allocates the bounding box of the non-empty cells, and a copy of a shared string for each cell."""
    byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        message = f"the file decompresses to more than {MAX_UNCOMPRESSED_BYTES // 2**30} GiB"
        raise InputError.from_location(path, None, message)
    max_text_bytes = _MAX_SHARED_TEXT_BYTES + _MAX_TEXT_EXPANSION * byte_count
    if exceeds_shared_text_size(archive, max_text_bytes):
        message = f"the cells repeat long texts that add up to more than {max_text_bytes // 2**20:,} MiB"
        raise InputError.from_location(path, None, f"{message}; delete the repeats, or save the sheet as CSV")
    for member in archive.infolist():
        with archive.open(member) as file:
            row_count, column_count, formula_cells = _scan_sheet(file)
        if formula_cells:
            message = "%s: the formulas in %s are not read. pandas saves text that starts with = as a formula."
            logger.warning(message, path, format_list(formula_cells))
        if row_count * column_count > _MAX_EMPTY_CELLS + member.file_size:
            message = f"the cells span {row_count:,} rows and {column_count:,} columns; delete the outlying cells"
            raise InputError.from_location(path, None, message)


def _scan_sheet(file: IO[bytes]) -> tuple[int, int, list[str]]:
    """Return the last non-empty row and column, and the addresses of unevaluated formulas."""
    formula_cells: dict[str, None] = {}
    column_labels: set[bytes] = set()
    row_count = 0
    overlap = b""
    while block := file.read(2**22):
        chunk = overlap + block
        cells = _CELL_PATTERN.findall(chunk)
        if b"<f>" in chunk:
            formula_cells |= dict.fromkeys(map(bytes.decode, _UNEVALUATED_PATTERN.findall(chunk)))
        row_count = max(row_count, max((int(row) for _, row in cells), default=0))
        column_labels.update(label.upper() for label, _ in cells)
        overlap = chunk[-1024:]
    numbers = (sum((byte - 64) * 26**power for power, byte in enumerate(label[::-1])) for label in column_labels)
    return row_count, max(numbers, default=0), list(formula_cells)
