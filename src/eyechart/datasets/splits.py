"""Labeled train and test images, from split files (train.csv, test.csv, classes.txt) or class directories."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from eyechart.datasets.cells import TOTAL_LABELS
from eyechart.datasets.image_roots import find_dataset_root
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError, SettingError, format_list
from eyechart.files import (
    compute_digest,
    compute_file_digest,
    make_absolute,
    make_read_error,
    open_text,
    read_file_head,
)
from eyechart.media.duplicates import find_duplicates
from eyechart.media.images import IMAGE_SUFFIX_PATTERN
from eyechart.media.paths import find_image_root, make_image_path, require_utf8_paths
from eyechart.media.special_files import reject_special_file
from eyechart.types import InputFile

logger = logging.getLogger(__name__)

MAX_CLASSES = 1_000_000
_IMAGES_PER_TEST_IMAGE = 4  # for class directories without a split
_IMAGE_PATTERN = rf"{IMAGE_SUFFIX_PATTERN}\b"
# The path extends to the last separator, since it may contain commas. Spreadsheets add the quotes and the ".0".
_ROW_PATTERN = (
    r"""^\s*"?(?<path>.*?[^\s"])"?\s*[,;\t|]\s*"?(?<labels>[0-9]{1,9}(?:\.0+)?(?: +[0-9]{1,9})*) *"?[\s,;]*$"""
)
_TOTAL_PATTERN = rf"""(?i)^[\s",;|]*(?:{TOTAL_LABELS})(?:[\s",;|:：]+[^/\\.]*(?:\.\d+[\s",;|]*)?)?$"""
_SCHEMA = pl.Schema({"name": pl.String(), "labels": pl.List(pl.Int64), "path": pl.String()})
_ImagesByClass = dict[str, list[Path]]


@dataclass(frozen=True)
class Splits:
    """`train` and `test` have the columns `id`, `dataset`, `path` and `labels`, which are indices into `classes`."""

    train: pl.DataFrame
    test: pl.DataFrame
    classes: list[str]
    files: list[InputFile]
    unnamed_datasets: list[str] = field(default_factory=list)  # the data sets without class names


def read_splits(paths: Sequence[str | Path], options: ReadOptions) -> Splits:
    """Read the data sets at or below `paths` and merge them. Each keeps separate classes."""
    datasets: dict[str, Splits] = {}
    for path in paths:
        root = make_absolute(path)
        if not root.is_dir():
            message = "the path is not a directory; give the one with train.csv or with class directories"
            raise InputError.from_location(path, None, message, "not_found")
        for directory in find_split_directories(root) or [root]:
            if directory.name in datasets:
                message = f"another data set is also named {directory.name}; rename one"
                raise InputError.from_location(directory, None, message)
            datasets[directory.name] = _read_dataset(directory, root, options)
    if not datasets:
        raise InputError("give at least one directory of split files or of class directories")
    if options.images and not any(file.name for splits in datasets.values() for file in splits.files):
        raise SettingError(
            "--images is for the paths in train.csv and test.csv; class directories contain their images"
        )
    splits = _merge_datasets(dict(sorted(datasets.items())))
    repeats = pl.concat([splits.train, splits.test]).select("path", "dataset").filter(pl.col("path").is_duplicated())
    if repeats.height:
        image, names = repeats.group_by("path", maintain_order=True).agg(pl.col("dataset").unique().sort()).row(0)
        if len(names) > 1:
            raise InputError(f"{' and '.join(names)} both name {image}; give --images DATASET=DIR for each")
        raise InputError(f"{image} is in both train and test of {names[0]}, which would leak its label")
    return splits


def find_split_directories(directory: Path, max_depth: int = 3) -> list[Path]:
    """Return the directories that contain a train.csv, at or below `directory`."""
    subdirectories, files = _scan_directory(directory)
    if "train.csv" in map(str.lower, files):
        return [directory]
    if not max_depth:
        return []
    return [path for name in subdirectories for path in find_split_directories(directory / name, max_depth - 1)]


def list_labeled_images(directory: Path, root: Path, options: ReadOptions) -> tuple[pl.DataFrame, bool]:
    """Return the `name`, `path`, `classes` and `split` of each image, and whether the classes have names.

    `root` is the path that the user gave, which is the fallback directory for the image paths in split files.
    """
    entries = list_entries(directory)
    if "train.csv" not in entries and "train" not in entries:
        classes = _list_images_by_class(directory)
        rows = [(str(path.relative_to(directory)), str(path), [name], "") for name in classes for path in classes[name]]
        return pl.DataFrame(rows, ["name", "path", "classes", "split"], orient="row"), True
    splits = _read_dataset(directory, root, options)
    names = pl.col("labels").list.sort().list.eval(pl.element().replace_strict(dict(enumerate(splits.classes))))
    train = splits.train.select("name", "path", classes=names, split=pl.lit("train"))
    test = splits.test.select("name", "path", classes=names, split=pl.lit("test"))
    return pl.concat([train, test]), not splits.unnamed_datasets


def list_entries(directory: Path) -> dict[str, Path]:
    """Return the paths of the non-hidden entries of `directory` by lowercase name."""
    return {name.lower(): directory / name for names in _scan_directory(directory) for name in names}


def _scan_directory(directory: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the non-hidden subdirectories and files."""
    try:
        with os.scandir(directory) as iterator:
            entries = sorted((item.name, item.is_dir()) for item in iterator if not item.name.startswith((".", "__")))
    except OSError as error:
        raise make_read_error(directory, error) from error
    return [name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def _merge_datasets(datasets: dict[str, Splits]) -> Splits:
    name_counts = Counter(name for splits in datasets.values() for name in splits.classes)
    merged = Splits(pl.DataFrame(), pl.DataFrame(), [], [])
    for dataset, splits in datasets.items():
        columns = {
            "id": pl.lit(f"{dataset}/") + pl.col("name"),
            "dataset": pl.lit(dataset),
            "path": pl.col("path"),
            "labels": pl.col("labels") + len(merged.classes),
        }
        merged = Splits(
            merged.train.vstack(splits.train.select(**columns)),
            merged.test.vstack(splits.test.select(**columns)),
            merged.classes + [name if name_counts[name] == 1 else f"{name} ({dataset})" for name in splits.classes],
            merged.files + [replace(file, name=f"{dataset}/{file.name}") for file in splits.files],
            merged.unnamed_datasets + splits.unnamed_datasets,
        )
    return merged


def _read_dataset(directory: Path, root: Path, options: ReadOptions) -> Splits:
    entries = list_entries(directory)
    if "train.csv" not in entries:
        return _read_class_directories(directory, entries)
    paths = [entries.get(name, directory / name) for name in ("train.csv", "test.csv")]
    classes = _read_class_names(entries["classes.txt"], options.encoding) if "classes.txt" in entries else None
    frames = [_read_split_file(path, classes, options.encoding) for path in paths]
    sample_names = [name for frame in frames for name in frame["name"].head(8)]
    image_root, _ = find_dataset_root(directory.name, sample_names, options)
    image_root = image_root or find_image_root([directory], sample_names, os.path.exists) or root
    train, test = (
        frame.with_columns(path=pl.Series([make_image_path(image_root, name) for name in frame["name"]]))
        for frame in frames
    )
    files = [_describe_file(paths[0], train.height), _describe_file(paths[1], test.height)]
    max_label = pl.concat(frames).select(pl.col("labels").list.max().max()).item()
    if not classes:
        return Splits(
            train, test, [str(label) for label in range(max_label + 1)], files, unnamed_datasets=[directory.name]
        )
    if max_label == len(classes) - 2:
        message = f"no image has the last class. If {classes[0]!r} is a title, remove it: it shifts every name"
        logger.warning("%s: %s.", entries["classes.txt"], message)
    return Splits(train, test, classes, [*files, _describe_file(entries["classes.txt"], 0)])


def _describe_file(path: Path, image_count: int) -> InputFile:
    return InputFile(path.name, str(path), "splits", compute_file_digest(path), image_count)


def _read_lines(path: Path, encoding: str) -> list[str]:
    read_file_head(path)  # raises for a Git LFS pointer
    with open_text(path, encoding) as file:
        return file.read().rstrip().split("\n")


def _read_class_names(path: Path, encoding: str) -> list[str]:
    names = [" ".join(line.split()) for line in _read_lines(path, encoding)]
    if "" in names:
        message = "the line is blank, but labels are line indices; remove it"
        raise InputError.from_location(path, names.index("") + 1, message)
    name_counts = Counter(names)
    return [name if name_counts[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]


def _read_split_file(path: Path, classes: list[str] | None, encoding: str) -> pl.DataFrame:
    line = pl.col("line")
    rows = (
        pl.DataFrame({"line": _read_lines(path, encoding)})
        .with_row_index("row", offset=1)
        .filter(line.str.contains(r'[^\s,;"|]'))
        .filter(~line.str.contains(_TOTAL_PATTERN))
        .with_columns(line.str.extract_groups(_ROW_PATTERN).struct.unnest())
        # Skip a leading title or header.
        .filter((pl.col("path").is_not_null() | line.str.contains(_IMAGE_PATTERN)).cum_max())
        .with_columns(
            name=pl.col("path").str.replace_all("\\", "/", literal=True).str.replace_all('""', '"', literal=True),
            labels=pl.col("labels").str.extract_all(r"[\d.]+").cast(pl.List(pl.Float64)).cast(_SCHEMA["labels"]),
        )
    )
    if rows.is_empty():
        raise InputError.from_location(path, None, "the file has no row of the form path,label")
    class_count = len(classes) if classes else MAX_CLASSES
    limit = f"classes.txt names {class_count:,} classes" if classes else f"the limit is {class_count:,} classes"
    checks = {
        "the row must be a path, a comma, and one or more space-separated class indices": pl.col("path").is_null(),
        f"labels count from 0, and {limit}": pl.col("labels").list.max() >= class_count,
        "an earlier row names the same image; give all its labels in one row": ~pl.col("name").is_first_distinct(),
    }
    for message, is_invalid in checks.items():
        for row, text in rows.filter(is_invalid).head(1).select("row", "line").iter_rows():
            raise InputError.from_location(path, row, f"{text[:200]!r}: {message}")
    return rows.select("name", pl.col("labels").list.unique(maintain_order=True))


def _read_class_directories(directory: Path, entries: dict[str, Path]) -> Splits:
    test_directory = next((entries[name] for name in ("test", "val", "valid", "validation") if name in entries), None)
    if "train" in entries and test_directory:
        train, test = _list_images_by_class(entries["train"]), _list_images_by_class(test_directory)
    elif "train" in entries or test_directory:
        message = "the directory must contain both a train directory and a test or val directory, or neither"
        raise InputError.from_location(directory, None, message)
    else:
        train, test = _split_images(directory, _list_images_by_class(directory))
        message = "%s has no split, so one image in %s of each class is held out for testing."
        logger.warning(message, directory, _IMAGES_PER_TEST_IMAGE)
    classes = sorted(train.keys() | test.keys())
    frames = []
    for images_by_class in (train, test):
        rows = [
            (image.relative_to(directory).as_posix(), [label], str(image))
            for label, name in enumerate(classes)
            for image in images_by_class.get(name, ())
        ]
        if not rows:
            raise InputError.from_location(directory, None, "no class has a second image to test on")
        frames.append(pl.DataFrame(rows, _SCHEMA, orient="row"))
    digest = compute_digest([frame["name"].to_list() for frame in frames])
    return Splits(frames[0], frames[1], classes, [InputFile("", str(directory), "splits", digest, frames[1].height)])


def _split_images(directory: Path, classes: _ImagesByClass) -> tuple[_ImagesByClass, _ImagesByClass]:
    """Split by name hash, so that every run and seed has the same test images. Duplicated images stay in train."""
    paths = [image for images in classes.values() for image in images]
    same_size = find_duplicates(paths, _get_file_size)  # only these files need to be read
    duplicates = find_duplicates({*same_size, *same_size.values()}, _try_file_digest)
    duplicated = {*duplicates, *duplicates.values()}
    train, test = {}, {}
    for name, images in classes.items():
        candidates = [image for image in images if image not in duplicated]
        candidates.sort(key=lambda image: hashlib.sha256(image.relative_to(directory).as_posix().encode()).digest())
        test_count = (len(images) + _IMAGES_PER_TEST_IMAGE - 2) // _IMAGES_PER_TEST_IMAGE
        test[name] = sorted(candidates[:test_count])
        train[name] = sorted({*images} - {*test[name]})
    return train, test


def _get_file_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None  # reported when the images are loaded


def _try_file_digest(path: Path) -> str | None:
    reject_special_file(path)
    try:
        return compute_file_digest(path)
    except OSError:
        return None


def _list_images_by_class(directory: Path) -> _ImagesByClass:
    images_by_class = {}
    skipped_files = []
    for name in _scan_directory(directory)[0]:
        files = _list_files(directory / name)
        require_utf8_paths(map(str, files))
        image_mask = pl.Series([path.suffix for path in files], dtype=pl.String).str.contains(_IMAGE_PATTERN)
        skipped_files += [path for path, is_image in zip(files, image_mask, strict=True) if not is_image]
        if image_mask.any():
            images_by_class[name] = [path for path, is_image in zip(files, image_mask, strict=True) if is_image]
    if len(images_by_class) < 2:
        message = "the directory contains neither a train.csv nor two or more class directories with images"
        raise InputError.from_location(directory, None, message)
    if skipped_files:
        logger.warning("Skipped files without an image suffix: %s", format_list(skipped_files, 3))
    return images_by_class


def _list_files(directory: Path) -> list[Path]:
    """Return the files at any depth. Unlike `iter_images`, this is sorted and raises for an unreadable directory."""
    subdirectories, names = _scan_directory(directory)
    files = [directory / name for name in names]
    for name in subdirectories:
        if not (directory / name).is_symlink():
            files += _list_files(directory / name)
    return files
