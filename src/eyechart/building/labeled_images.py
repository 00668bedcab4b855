"""Reading entities from labeled images, with an optional taxonomy table and attribute table."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from eyechart.building.config import BuildConfig, TaskConfig
from eyechart.building.entities import Entity, FieldParser, Fields, SourceData, fold_text, get_first_text, read_table
from eyechart.datasets.columns import normalize_column_name
from eyechart.datasets.options import ReadOptions
from eyechart.datasets.splits import find_split_directories, list_entries, list_labeled_images
from eyechart.errors import InputError, format_list

logger = logging.getLogger(__name__)

_CLASS = "class"  # the field that contains the label
_KEY_COLUMNS = ("name", "label", "folder", "category", _CLASS, "species", "image", "photo", "file", "path")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")


def read_labeled_images(
    source: Path,
    recipe: BuildConfig,
    parser: FieldParser,
    options: ReadOptions,
    taxonomy_path: Path | None,
    attributes_path: Path | None,
) -> SourceData:
    """Read class directories or split files, and expand the recipe's tasks over the levels and attributes."""
    directory, images = _list_test_images(source, options)
    display_names = _make_display_names(images["classes"].explode().unique().sort().to_list())
    metadata = _LabelMetadata(parser, directory, display_names, images["name"])
    levels = metadata.add_table(taxonomy_path or _find_table("taxonomy", directory, source), is_taxonomy=True)
    attributes = metadata.add_table(attributes_path or _find_table("attributes", directory, source), is_taxonomy=False)

    entities: dict[tuple[str, ...], Entity] = {}
    for name, path, labels, _ in images.iter_rows():
        image_fields = metadata.image_fields.get(name, {})
        identity = (*labels, name if image_fields else "")
        if identity not in entities:
            fields = _merge_fields(metadata.label_fields[label] for label in labels) | image_fields
            entities[identity] = Entity(", ".join(display_names[label] for label in labels), fields, [])
        entities[identity].image_paths.append(path)
    titles = {name: name.replace("_", " ").strip() for name in (*levels, *attributes)} | {_CLASS: metadata.title}
    titles = {name: title.removeprefix("taxonomic ") for name, title in titles.items()}
    tasks = [task for config in recipe.tasks for task in _expand_task(config, [*levels, _CLASS], attributes, titles)]
    image_names = dict(images.select("path", "name").iter_rows())
    return SourceData([entities[identity] for identity in sorted(entities)], tasks, image_names)


def _list_test_images(source: Path, options: ReadOptions) -> tuple[Path, pl.DataFrame]:
    """Return the dataset's directory and its images outside the train split."""
    split_directories = find_split_directories(source)
    if len(split_directories) > 1:
        message = f"the directory contains several datasets; pass one: {format_list(split_directories, 3)}"
        raise InputError.from_location(source, None, message)
    directory = split_directories[0] if split_directories else source
    images, has_class_names = list_labeled_images(directory, source, options)
    if options.images and not split_directories:
        raise InputError("--images is for the paths in train.csv and test.csv; class directories contain their images")
    if not has_class_names:
        raise InputError.from_location(directory, None, "classes.txt is missing, and questions need class names")
    return directory, images.filter(pl.col("split") != "train").sort("name")


def _make_display_names(labels: list[str]) -> dict[str, str]:
    """Replace underscores, and strip a prefix as in `001.Sooty_Albatross` if every label has one."""
    names = labels
    for prefix in (r"\d+[._ -]+(?=[^\W\d_]{2})", r"n\d{8}[-_ ]+(?=.)"):
        if all(re.match(prefix, label) for label in labels):
            stripped_names = [re.sub(prefix, "", label, count=1) for label in labels]
            if len(set(stripped_names)) == len(labels):
                names = stripped_names
                break
    return {label: name.replace("_", " ").strip() or name for label, name in zip(labels, names, strict=True)}


def _index_image_names(names: Iterable[str]) -> dict[str, str]:
    """Map case-folded paths, and file names that are unique, to `names`."""
    by_path = {name.casefold(): name for name in names}
    pairs = [(path.rpartition("/")[2], name) for path, name in by_path.items()]
    counts = Counter(file_name for file_name, _ in pairs)
    return {file_name: name for file_name, name in pairs if counts[file_name] == 1} | by_path


def _find_table(stem: str, *directories: Path) -> Path | None:
    paths = (entries.get(stem + suffix) for entries in map(list_entries, directories) for suffix in _TABLE_SUFFIXES)
    return next(filter(None, paths), None)


def _merge_fields(parts: Iterable[Fields]) -> Fields:
    merged: Fields = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            merged[name] += [value for value in values if value not in merged[name]]
    return dict(merged)


class _LabelMetadata:
    """The fields that tables assign to each class or image."""

    def __init__(self, parser: FieldParser, path: Path, names: dict[str, str], image_names: Iterable[str]) -> None:
        self.label_fields = {label: parser.parse_fields(path, 0, {_CLASS: names[label]}, [_CLASS]) for label in names}
        self.image_fields: dict[str, Fields] = {}
        self.title = "category"  # the name of the labels' level in questions
        self._parser = parser
        self._labels = {normalize_column_name(alias): label for label in names for alias in (names[label], label)}
        self._images = _index_image_names(image_names)

    def _find_subject(self, cell: object) -> tuple[dict[str, Fields], str] | None:
        """Return the dictionary and key of the image or class that `cell` names."""
        text = get_first_text(cell)
        if image_name := self._images.get(text.replace("\\", "/").casefold()):
            return self.image_fields, image_name
        label = self._labels.get(normalize_column_name(text))
        return None if label is None else (self.label_fields, label)

    def add_table(self, path: Path | None, is_taxonomy: bool) -> list[str]:
        """Merge a table and return its field names, for a taxonomy from the coarsest level to the finest."""
        if path is None:
            return []
        labels = list(self.label_fields)
        rows = list(read_table(path, _KEY_COLUMNS, self._parser))
        match_counts = Counter(column for _, row in rows for column, cell in row.items() if self._find_subject(cell))
        if not match_counts:
            message = f"no column names the classes ({format_list(labels, 3)}) or images"
            raise InputError.from_location(path, None, message)
        key_column = match_counts.most_common(1)[0][0]
        key_field = self._parser.strip_language(key_column)
        names = list(dict.fromkeys(self._parser.strip_language(column) for _, row in rows for column in row))
        # In a taxonomy, `class` is a rank. Among attributes, it repeats the label. A field renamed to "" is dropped.
        renames = {_CLASS: "taxonomic_class" if is_taxonomy else "", "id": "", "index": ""} | {key_field: _CLASS}
        if is_taxonomy and key_field not in ("name", "label", "folder"):
            self.title = key_field.replace("_", " ")
        distinct_values: dict[str, set[str]] = defaultdict(set)
        first_rows: dict[str, int] = {}
        for row_number, row in rows:
            subject = self._find_subject(row.get(key_column))
            if subject is None:
                continue
            target, key = subject
            if first_rows.setdefault(key, row_number) != row_number and is_taxonomy:
                raise InputError.from_location(path, row_number, f"{key} is also in row {first_rows[key]}")
            fields = self._parser.parse_fields(path, row_number, row, names)
            fields = {renames.get(name, name): values for name, values in fields.items()}
            fields.pop("", None)
            translations = fields.pop(_CLASS, None)
            if translations and target is self.label_fields:
                target[key][_CLASS] = [translations[0] | target[key][_CLASS][0]]
            target[key] = _merge_fields([target.get(key, {}), fields])
            for name, values in fields.items():
                distinct_values[name].add(fold_text(get_first_text(values)))
        missing_labels = [label for label in labels if label not in first_rows]
        if 0 < len(missing_labels) < len(labels):
            logger.warning("%s has no row for %s.", path, format_list(missing_labels))
        return sorted(distinct_values, key=lambda name: (len(distinct_values[name]) if is_taxonomy else 0, name))


def _expand_task(
    task: TaskConfig, levels: list[str], attributes: list[str], titles: dict[str, str]
) -> Iterator[TaskConfig]:
    """Yield a task per field, with `{field}` and `same = "parent"` resolved."""
    fields = {"level": levels, "attribute": attributes, None: [normalize_column_name(task.field)]}[task.field_type]
    for field in fields:
        for name in task.get_field_names():
            if normalize_column_name(name) not in titles and name != "parent":
                raise InputError(f"the recipe names `{name}`, but the images have only {format_list(list(titles), 30)}")
        ancestors = levels[: levels.index(field)][::-1] if field in levels else []
        rules = [
            replace(rule, shared_fields=ancestors) if rule.shared_fields == "parent" else rule
            for rule in task.distractors
        ]
        templates: dict[str, str | list[str]] = {
            language: [template.replace("{field}", titles[field]) for template in task.get_templates(language)]
            for language in task.templates
        }
        tags = {"level" if field in levels else "attribute": titles[field]} | task.tags
        yield replace(task, field=field, templates=templates, distractors=rules, tags=tags)
