"""Reading entities and their image paths from the tables of a catalogue."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eyechart.building.config import MAIN_SOURCE, PLACEHOLDER, BuildConfig, TableConfig
from eyechart.building.entities import Entity, FieldParser, Fields, Row, SourceData, get_first_text, read_table
from eyechart.datasets.cells import format_metadata_cell, parse_cell
from eyechart.datasets.columns import normalize_column_name
from eyechart.errors import InputError, RowError, format_list
from eyechart.files import read_json
from eyechart.media.paths import ImageResolver

logger = logging.getLogger(__name__)

_KEY_COLUMNS = ("id", "key", "sku", "name", "title", "label", "class")
_IMAGE_COLUMNS = ("photos", "photo", "images", "image", "image_path", "file_name", "filename", "file")
# A comma may be part of a name, so it is a separator only after a file suffix.
_IMAGE_SEPARATOR = re.compile(r"[;|\n]|(?<=\.\w{3}),|(?<=\.\w{4}),")

_Rows = list[tuple[int, Row]]  # with row numbers


def read_catalogue(source: Path, recipe: BuildConfig, parser: FieldParser, image_root: Path | None) -> SourceData:
    """Read the recipe's tables. `source` is their directory or the main table; by default it has the images too."""
    assert recipe.catalogue
    directory = source if source.is_dir() else source.parent
    if source.is_dir() and not recipe.catalogue.file:
        raise InputError.from_location(source, None, "the recipe sets no catalogue `file`, so pass the table itself")
    image_root = image_root or directory
    reader = _CatalogueReader(recipe.get_field_names(), parser, image_root)
    main_path = source if source.is_file() else directory / recipe.catalogue.file
    entities = list(reader.read_entities(main_path, MAIN_SOURCE, recipe.catalogue))
    for name, table in recipe.distractor_tables.items():
        entities += reader.read_entities(directory / table.file, name, table)
    missing_names = reader.resolver.missing_names
    if not any(entity.has_questions for entity in entities):
        message = f"no image was found; searched for {format_list(missing_names, 3)} in {image_root}"
        raise InputError.from_location(source, None, f"{message}. Pass their directory as --images", "not_found")
    if missing_names:
        logger.warning("No images found for %s.", format_list(missing_names))
    prefix = f"{image_root}{os.sep}"
    image_names = {path: path.removeprefix(prefix) for entity in entities for path in entity.image_paths}
    # The name of "../x.png" is absolute, so sampling by it would depend on the location of the catalogue.
    sampling_keys = {path: os.path.relpath(path, image_root) for path in reader.paths_via_parent}
    return SourceData(entities, recipe.tasks, image_names, sampling_keys)


class _CatalogueReader:
    def __init__(self, field_names: list[str], parser: FieldParser, image_root: Path) -> None:
        self.resolver = ImageResolver(image_root, ("images", "photos"))
        self.paths_via_parent: list[str] = []  # images whose reference is relative and contains ".."
        self._field_names = field_names
        self._parser = parser

    def read_entities(self, path: Path, source: str, table: TableConfig) -> Iterator[Entity]:
        rows_by_key = self._group_rows(path, table, self._field_names)
        joined_tables = []
        if source == MAIN_SOURCE:
            self._validate_columns(path, rows_by_key)
            for name in self._field_names:
                if file := self._parser.get_config(name).file:
                    joined_path = path.parent / file
                    joined_tables.append((name, joined_path, self._group_rows(joined_path, table, [name])))
        for key, rows in sorted(rows_by_key.items()):
            fields = self._merge_rows(path, rows, self._field_names)
            for name, joined_path, joined_rows in joined_tables:
                fields |= self._merge_rows(joined_path, joined_rows.get(key, []), [name])
            image_paths = [] if table.value_column else self._find_images(path, table, key, rows)
            yield Entity(key, fields, image_paths, source)

    def _find_images(self, path: Path, table: TableConfig, key: str, rows: _Rows) -> list[str]:
        image_paths: set[str] = set()
        for row_number, row in rows:
            try:
                references = _expand_image_template(table.image_template, key, row)
            except RowError as error:
                raise error.add_location(path, row_number) from error
            for reference in references:
                matches = self.resolver.find_images(reference)
                image_paths.update(matches)
                if os.pardir in reference and not reference.startswith("/"):
                    self.paths_via_parent += matches
        return sorted(image_paths)

    def _validate_columns(self, path: Path, rows_by_key: dict[str, _Rows]) -> None:
        parser = self._parser
        columns = dict.fromkeys(column for rows in rows_by_key.values() for _, row in rows for column in row)
        for name in self._field_names:
            if not parser.get_config(name).file and not parser.find_columns(name, columns):
                expected = parser.get_column_names(name)[0]
                message = f"the table has no column `{expected}`, only {format_list(list(columns), 30)}"
                raise InputError.from_location(path, None, f"{message}. A recipe selects the columns: see --recipe")

    def _merge_rows(self, path: Path, rows: _Rows, field_names: list[str]) -> Fields:
        """Merge the rows of one entity, whose non-empty fields must be equal."""
        fields: Fields = {}
        for row_number, row in rows:
            for name, values in self._parser.parse_fields(path, row_number, row, field_names).items():
                if fields.setdefault(name, values) != values:
                    message = f"the key is the same as in row {rows[0][0]}, but `{name}` differs"
                    hint = "make them equal, or set another `key` in the recipe"
                    raise InputError.from_location(path, row_number, f"{message}; {hint}")
        return fields

    def _group_rows(self, path: Path, table: TableConfig, field_names: list[str]) -> dict[str, _Rows]:
        if table.json_key:
            rows = _read_json_member(path, table, self._parser.encoding)
        else:
            expected = [column for name in field_names for column in self._parser.get_column_names(name)]
            rows = read_table(path, [*expected, table.key or "name"], self._parser)
        rows_by_key: dict[str, _Rows] = {}
        key_column = ""
        for row_number, row in rows:
            key_column = key_column or self._find_key_column(path, table, row)
            key = get_first_text(row.get(key_column))
            if not key:
                raise InputError.from_location(path, row_number, f"`{key_column}` is empty")
            rows_by_key.setdefault(key, []).append((row_number, row))
        if not rows_by_key:
            raise InputError.from_location(path, None, "the table has no rows")
        return rows_by_key

    def _find_key_column(self, path: Path, table: TableConfig, row: Row) -> str:
        candidates = [table.key] if table.key else _KEY_COLUMNS
        for name in candidates:
            if matches := self._parser.find_columns(name, row):
                return matches[0][0]
        message = f"the table has no key column `{'`, `'.join(candidates)}`, only {format_list(list(row), 30)}"
        raise InputError.from_location(path, None, f"{message}; set `key` in the recipe")


def _read_json_member(path: Path, table: TableConfig, encoding: str) -> Iterator[tuple[int, Row]]:
    member = read_json(path, dict[str, Any], encoding).get(table.json_key)
    if not isinstance(member, dict | list):
        raise InputError.from_location(path, None, f"the file has no object `{table.json_key}`")
    items = member.items() if isinstance(member, dict) else enumerate(member)
    for row_number, (key, value) in enumerate(items, start=1):
        record = {table.value_column: value} if table.value_column else value
        if not isinstance(record, dict):
            raise InputError.from_location(path, row_number, "the value is not an object; set `holds` to its column")
        yield row_number, {"id": key} | {normalize_column_name(name): cell for name, cell in record.items()}


def _expand_image_template(template: str, key: str, row: Row) -> list[str]:
    """Return one image reference per combination of the placeholders' values."""
    template = template or next((f"{{{column}}}" for column in _IMAGE_COLUMNS if column in row), "{key}")
    references = [template]
    for name in PLACEHOLDER.findall(template):
        column = normalize_column_name(name)
        if name != "key" and column not in row:
            raise RowError(f"the row has no image column `{name}`")
        cell = [key] if name == "key" else parse_cell(row[column])
        parts = cell if isinstance(cell, list) else _IMAGE_SEPARATOR.split(format_metadata_cell(cell))
        texts = list(filter(None, map(format_metadata_cell, parts)))
        references = [reference.replace(f"{{{name}}}", text) for reference in references for text in texts]
    return references
