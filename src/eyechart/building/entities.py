"""Entities, and the parsing of their multilingual fields from table cells."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from eyechart.building.config import MAIN_SOURCE, BuildConfig, FieldConfig, TaskConfig, ensure_list
from eyechart.building.text_similarity import unescape_html
from eyechart.datasets.cells import format_metadata_cell, parse_cell
from eyechart.datasets.columns import normalize_column_name
from eyechart.datasets.rows import read_rows
from eyechart.errors import InputError, RowError

Text = dict[str, str]  # by language
Fields = dict[str, list[Text]]  # by normalized name; all values of a field are correct
Row = dict[str, Any]  # by normalized column name
_ALL_LANGUAGES = ""
_LANGUAGE_ALIASES = {"cn": "zh", "zh": "cn"}
_WHITESPACE = re.compile("[\\s\x00-\x1f\u200b\ufeff\ufdd0\ufdd1]+")
_DEFAULT_CONFIG = FieldConfig()


class Entity(Struct, gc=False):
    key: str
    fields: Fields
    image_paths: list[str]  # absolute
    source: str = MAIN_SOURCE

    @property
    def has_questions(self) -> bool:
        return self.source == MAIN_SOURCE and bool(self.image_paths)


class SourceData(Struct):
    entities: list[Entity]
    tasks: list[TaskConfig]
    image_names: dict[str, str]  # absolute path -> name in the source
    sampling_keys: dict[str, str] = {}  # replace the names that depend on the location of the source


def resolve_languages(requested: Iterable[str], recipe: BuildConfig) -> list[str]:
    """Return the `requested` codes as the recipe spells them, or by default the recipe's languages."""
    codes = _index_languages([*recipe.languages, *(code for task in recipe.tasks for code in task.templates)])
    languages = [codes.get(normalize_column_name(code)) or code for code in requested]
    return list(dict.fromkeys(languages)) or recipe.languages


def _index_languages(languages: Iterable[str]) -> dict[str, str]:
    """Map normalized codes and their aliases to `languages`."""
    codes = {normalize_column_name(code): code for code in languages}
    return {alias: codes[code] for code, alias in _LANGUAGE_ALIASES.items() if code in codes} | codes


def get_text(text: Text, language: str) -> str:
    return text.get(language) or text.get(_ALL_LANGUAGES, "")


def clean_text(text: str) -> str:
    text = re.sub(r"<(image[ _]?\d*)>", r"‹\1›", unescape_html(text))  # would be an image placeholder in a question
    return unicodedata.normalize("NFC", _WHITESPACE.sub(" ", text).strip())


@lru_cache(maxsize=2**16)
def fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".。")


def unify_spellings(entities: Sequence[Entity]) -> None:
    """Give each value its most common spelling, so that a stray "LARIDAE" does not become a separate class."""
    texts = [(name, text) for entity in entities for name, values in entity.fields.items() for text in values]
    counters: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for name, text in texts:
        for language, spelling in text.items():
            counters[name, language, fold_text(spelling)][spelling] += 1
    for name, text in texts:
        for language, spelling in text.items():
            counts = counters[name, language, fold_text(spelling)]
            text[language] = max([spelling, *counts], key=counts.__getitem__)


def get_first_text(cell: Any) -> str:
    """Return the first value of a cell, in its first language."""
    while isinstance(cell, dict | list):
        cell = next(iter(cell.values() if isinstance(cell, dict) else cell), None)
    return unicodedata.normalize("NFC", "" if isinstance(cell, bytes) else format_metadata_cell(cell))


def read_table(path: Path, columns: Iterable[str], parser: FieldParser) -> Iterator[tuple[int, Row]]:
    """Yield the non-empty rows with their numbers. The header is located by `columns`, in any language."""
    expected = [f"{column} {language}" for column in columns for language in ("", *parser.languages)]
    for row_number, cells in read_rows(path, {name: name for name in expected}, parser.encoding):
        row = {normalize_column_name(name): cell for name, cell in cells.items()}
        if len(row) < len(cells):
            raise InputError.from_location(path, None, "two columns have the same name")
        if any(row.values()):
            yield row_number, row


class FieldParser:
    """Parses fields from rows. The column `name_fr`, or the key `fr` in a JSON cell, is `name` in French."""

    def __init__(self, recipe: BuildConfig, languages: Sequence[str], encoding: str) -> None:
        self.encoding = encoding  # of the tables
        self.languages = list(dict.fromkeys([*recipe.languages, *languages]))
        self._codes = _index_languages(self.languages)
        self._configs = {normalize_column_name(name): config for name, config in recipe.fields.items()}
        self._null_values = {text.casefold() for text in recipe.null_values}

    def get_config(self, field: str) -> FieldConfig:
        return self._configs.get(normalize_column_name(field), _DEFAULT_CONFIG)

    def get_column_names(self, field: str) -> list[str]:
        return ensure_list(self.get_config(field).column or field)

    def find_columns(self, field: str, columns: Container[str]) -> list[tuple[str, str]]:
        """Return those of `columns` that contain `field`, each with its language."""
        for name in map(normalize_column_name, self.get_column_names(field)):
            candidates = [(name, _ALL_LANGUAGES)]
            candidates += [(f"{name}_{code}", language) for code, language in self._codes.items()]
            if matches := [candidate for candidate in candidates if candidate[0] in columns]:
                return matches
        return []

    def strip_language(self, column: str) -> str:
        return next((column.removesuffix(f"_{code}") for code in self._codes if column.endswith(f"_{code}")), column)

    def parse_fields(self, path: Path, row_number: int, row: Row, names: Iterable[str]) -> Fields:
        """Return the non-empty fields among `names`. `path` and `row_number` locate errors."""
        try:
            return {normalize_column_name(name): values for name in names if (values := self._parse_field(row, name))}
        except RowError as error:
            raise error.add_location(path, row_number) from error

    def _parse_field(self, row: Row, field: str) -> list[Text]:
        config = self.get_config(field)
        by_language: dict[str, list[str]] = {}
        for column, column_language in self.find_columns(field, row):
            for language, cell in self._split_languages(parse_cell(row[column]), column_language).items():
                items = cell if isinstance(cell, list) else [cell]
                texts = [clean_text(format_metadata_cell(item)) for item in items]
                if config.separator:
                    texts = [part.strip() for text in texts for part in text.split(config.separator)]
                if any(text.casefold() in self._null_values for text in texts):
                    return []
                if config.match:
                    texts = [match[0].strip() for text in texts if (match := re.search(config.match, text))]
                if texts := list(filter(None, texts)):
                    by_language[language] = texts
        if len(set(map(len, by_language.values()))) > 1:
            raise RowError(f"`{field}` has more values in one language than in another")
        values = [dict(zip(by_language, texts, strict=True)) for texts in zip(*by_language.values(), strict=True)]
        for value in values:
            # Unmarked words are in the first language. A number is the same in all.
            if not config.is_language_neutral and any(map(str.isalpha, value.get(_ALL_LANGUAGES, ""))):
                value.setdefault(self.languages[0], value.pop(_ALL_LANGUAGES))
        order = [*self.languages, _ALL_LANGUAGES]
        return [{language: value[language] for language in order if language in value} for value in values]

    def _split_languages(self, cell: Any, default_language: str) -> Mapping[str, Any]:
        if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
            cell = {code: [item.get(code) for item in cell] for code in cell[0]}
        if not isinstance(cell, dict):
            return {default_language: cell}
        pairs = [(normalize_column_name(code), text) for code, text in cell.items()]
        return {self._codes[code]: text for code, text in pairs if code in self._codes}
