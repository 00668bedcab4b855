"""Conversion of table cells to text, lists and objects."""

import ast
import re
import reprlib
import warnings
from typing import Any

import msgspec

from eyechart.errors import RowError
from eyechart.media.paths import has_image_suffix

NAN_TEXT = "nan"  # a missing value as pandas writes it; "None" and "NA" are valid options
TOTAL_LABELS = "(?:grand |sub)?totals?|sum|count|gesamt|summe|合计|总计|合計"  # a pattern for a summary row
MAX_PATH_LENGTH = 1024
EMBEDDED_IMAGE_PREFIXES = ("/9j/", "iVBORw0", "data:image/")  # base64 JPEG, base64 PNG, data URI

_ITEM_PATTERN = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|None|nan|-?\d++(?:\.\d*+)?"""
# NumPy prints a list without commas, so Python's parser would concatenate its strings.
_LIST_PATTERN = re.compile(rf"\[\s*+(?:(?:{_ITEM_PATTERN})(?:\s*+,\s*+|\s++|(?=\])))*+\]")


def get_cell_text(cell: Any) -> str:
    """Return a scalar as stripped text, or "" for None and NaN. Raise RowError for a list, a dict or bytes."""
    if type(cell) is str:
        return cell.strip()
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return "" if cell != cell else repr(cell).removesuffix(".0")
    if isinstance(cell, list | dict | bytes):
        type_name = {list: "a list", dict: "an object", bytes: "bytes"}[type(cell)]
        raise RowError(f"the cell must be text or a number, not {type_name}: {format_value(cell)}")
    return str(cell)


def format_metadata_cell(cell: Any) -> str:
    """Return the text of an optional cell, in which NAN_TEXT also means empty."""
    text = "" if cell is None else get_cell_text(cell)
    return "" if text == NAN_TEXT else text


def parse_cell(cell: Any) -> Any:
    """Return the list or dict that `cell` contains as a JSON or Python literal, or else `cell`."""
    if type(cell) is not str:
        return cell
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        pass
    try:
        if _LIST_PATTERN.fullmatch(text):
            return [None if item == NAN_TEXT else _parse_literal(item) for item in re.findall(_ITEM_PATTERN, text)]
        value = _parse_literal(text) if text.startswith(("{", "[{")) else None
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return cell
    return value if isinstance(value, dict | list) else cell


def _parse_literal(source: str) -> Any:
    if source[0] in "'\"" and "\\" not in source:
        return source[1:-1]
    with warnings.catch_warnings(action="ignore"):  # LaTeX contains invalid escape sequences
        value = ast.literal_eval(source)
    msgspec.json.encode(value)  # raises on a lone surrogate, which UTF-8 cannot encode
    return value


def is_image_reference(cell: Any) -> bool:
    """Whether `cell`, or its first item, is an embedded image or has an image suffix."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, str):
        return cell.startswith(EMBEDDED_IMAGE_PREFIXES) or has_image_suffix(cell)
    return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)


def format_value(cell: Any) -> str:
    """Return a truncated repr for an error message."""
    return reprlib.repr(cell)
