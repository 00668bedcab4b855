"""Selection of the image root of each of FG-BMK's data sets."""

from collections.abc import Sequence
from pathlib import Path

from eyechart.benchmarks.fgbmk.question_source import detect_dataset, parse_source_path
from eyechart.benchmarks.fgbmk.rows import Row
from eyechart.datasets.image_roots import find_dataset_root, list_subdirectories
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError
from eyechart.files import read_json_lines


def select_image_root(path: Path, dataset: str, image_names: Sequence[str], options: ReadOptions) -> Path:
    """Return the image root for the question file at `path`, from a sample of its `image_names`."""
    root, is_shared = find_dataset_root(dataset, image_names, options)
    if root is None:
        return path.parent
    # An image in a shared root may belong to another data set that uses the same name.
    if is_shared and any(detect_dataset(name) != dataset for name in image_names):
        _validate_unique_names(path, dataset, root, options.encoding)
    return root


def _validate_unique_names(path: Path, dataset: str, root: Path, encoding: str | None) -> None:
    _, directory = parse_source_path(path)
    if directory is None:
        return
    siblings = [sibling for sibling in list_subdirectories(directory.parent) if sibling != directory]
    other_paths = sorted(file for sibling in siblings for file in sibling.rglob("*.jsonl"))
    names = {row.image for _, row in read_json_lines(path, Row, encoding)} if other_paths else set()
    for other_path in other_paths:
        try:
            rows = read_json_lines(other_path, Row, encoding)
            name = next((row.image for _, row in rows if row.image in names), None)
        except InputError:
            continue  # reported if that file is part of the run
        if name is not None:
            other_dataset = other_path.relative_to(directory.parent).parts[0]
            message = f"{dataset} and {other_dataset} both have an image {name}, and {root} can contain only one"
            raise InputError.from_location(path, None, f"{message}; give --images {dataset}=DIR")
