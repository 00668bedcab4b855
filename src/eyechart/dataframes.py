"""Conversion between Question or Answer objects and data frames. A million objects would need gigabytes."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import batched, groupby
from operator import attrgetter
from typing import Any, get_type_hints

import msgspec
import polars as pl

from eyechart.types import LETTERS, Answer, Question

CHUNK_ROWS = 8192
GRADED_STATUSES = ("correct", "wrong", "unreadable")
IS_GRADED = pl.col("status").is_in(GRADED_STATUSES)
IS_ORIGINAL = (pl.col("variant") == "") & (pl.col("rotation") == 0)
HAS_OPTIONS = pl.col("kind").is_in(["choice", "multiselect"])
BASE_ID = pl.coalesce("base", "id")  # the id of a row's original question

# Their keys differ between rows, so they are stored as JSON text.
_JSON_COLUMNS = ("tags", "extra")
_COLUMN_TYPES: dict[object, Any] = {
    int: pl.Int32,
    float | None: pl.Float64,
    tuple[int, int] | None: pl.List(pl.Int32),
    tuple[str, ...]: pl.List(pl.String),
    tuple[float, ...] | None: pl.List(pl.Float64),
}
_TEXT_TYPES = (pl.String(), pl.List(pl.String))
_encode_json = msgspec.json.Encoder().encode


def get_option_index(column: str) -> pl.Expr:
    """Return the index of the option letter in `column`, or null for any other value."""
    return pl.col(column).replace_strict(list(LETTERS), range(len(LETTERS)), default=None, return_dtype=pl.Int8)


def get_option_text(column: str) -> pl.Expr:
    """Return the text of the option whose letter is in `column`, or null for an image option or any other value."""
    return pl.col("options").list.get(get_option_index(column), null_on_oob=True).replace("", None)


@lru_cache
def get_schema(record_type: type[Question]) -> pl.Schema:
    hints = get_type_hints(record_type)
    return pl.Schema({name: _COLUMN_TYPES.get(hints[name], pl.String) for name in record_type.__struct_fields__})


def to_frame[Record: Question](
    records: Iterable[Record], record_type: type[Record], columns: Iterable[str] | None = None
) -> pl.DataFrame:
    """Return a frame of `columns`, by default all fields. Only a chunk of the records is in memory at a time."""
    schema = {name: get_schema(record_type)[name] for name in columns or get_schema(record_type)}
    frames = [pl.DataFrame(schema=schema)]
    for chunk in batched(records, CHUNK_ROWS, strict=False):
        values = {name: list(map(attrgetter(name), chunk)) for name in schema}
        frames.append(pl.select(_make_column(name, schema[name], values[name]) for name in schema))
    return concat_frames(frames)


def _make_column(name: str, dtype: pl.DataType, values: list[Any]) -> pl.Series:
    """Return a series in which a recurring text is stored once."""
    if name in _JSON_COLUMNS:
        values = [_encode_json(value).decode() for value in values]
    distinct_values = dict.fromkeys(values) if dtype in _TEXT_TYPES else {}
    if not 0 < 2 * len(distinct_values) <= len(values):
        return _make_series(name, dtype, values)
    if len(distinct_values) == 1:
        return _make_series(name, dtype, values[:1]).new_from_index(0, len(values))
    index_by_value = {value: index for index, value in enumerate(distinct_values)}
    indices = pl.Series(list(map(index_by_value.get, values)), dtype=pl.UInt32)
    return _make_series(name, dtype, list(distinct_values)).gather(indices)


def _make_series(name: str, dtype: pl.DataType, values: list[Any]) -> pl.Series:
    if isinstance(dtype, pl.List):  # decoding JSON is several times faster than polars' list constructor
        return pl.Series(name, [_encode_json(values).decode()]).str.json_decode(pl.List(dtype)).explode()
    return pl.Series(name, values, dtype)


def concat_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames` with a low peak of memory. They are emptied, one column at a time."""
    height = sum(frame.height for frame in frames)
    columns = []
    for name in frames[0].columns:
        column = pl.concat([frame.drop_in_place(name) for frame in frames])
        # Most columns of most benchmarks are constant, and polars can store those as a scalar.
        if height > 1 and column.eq_missing(column[:1]).all():
            columns.append(pl.repeat(pl.lit(column[:1]).first(), height).alias(name))
        else:
            columns.append(pl.lit(column.rechunk()))
    return pl.select(columns)


def iter_json_lines(frame: pl.DataFrame) -> Iterator[str]:
    """Yield the rows as chunks of JSON Lines, with the keys in column order."""
    members: list[pl.Expr] = []
    for is_json, names in groupby(frame.columns, _JSON_COLUMNS.__contains__):
        if is_json:
            members += [pl.lit(f'"{name}":') + pl.col(name) for name in names]
        else:
            members.append(pl.struct(list(names)).struct.json_encode().str.strip_prefix("{").str.strip_suffix("}"))
    lines = (pl.lit("{") + pl.concat_str(members, separator=",") + pl.lit("}\n")).str.join("")
    for chunk in frame.iter_slices(CHUNK_ROWS):
        yield chunk.select(lines).item()


def iter_records[Record: Question](frame: pl.DataFrame, record_type: type[Record]) -> Iterator[Record]:
    """Yield the rows as objects. Fields without a column take their defaults."""
    decoder = msgspec.json.Decoder(record_type)
    for lines in iter_json_lines(frame.select(name for name in record_type.__struct_fields__ if name in frame.columns)):
        yield from decoder.decode_lines(lines)


def iter_answers(frame: pl.DataFrame) -> Iterator[Answer]:
    return iter_records(frame, Answer)


def get_tag_columns(frame: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return, for each tag in the frame, an expression of its value, which is null where a row lacks the tag."""
    values_by_tag: dict[str, dict[str, str]] = {}
    for tags_json in frame["tags"].unique(maintain_order=True):
        for name, value in msgspec.json.decode(tags_json).items():
            values_by_tag.setdefault(name, {})[tags_json] = value
    return {
        name: pl.col("tags").replace_strict(values, default=None, return_dtype=pl.String)
        for name, values in values_by_tag.items()
    }


def add_tag_columns(frame: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Return the frame with a column `tag:NAME` for each of `names`."""
    columns = get_tag_columns(frame)
    return frame.with_columns(columns.get(name, pl.lit(None, pl.String)).alias(f"tag:{name}") for name in names)
