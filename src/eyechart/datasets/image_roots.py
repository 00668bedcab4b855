"""Selection of the directory that a data set's image names are relative to, under `--images`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from eyechart.datasets.options import ReadOptions
from eyechart.media.paths import find_image_root

# The names under which well-known datasets are distributed, lowercase and without punctuation. The first is canonical.
_DATASET_NAMES = (
    ("cub", "cub200", "cub2002011"),
    ("aircraft", "fgvcaircraft", "fgvcaircraft2013b"),
    ("flowers102", "oxfordflowers102"),
    ("stanfordcar", "stanfordcars"),
    ("stanforddog", "stanforddogs"),
    ("inat2021", "inaturalist2021"),
    *((name,) for name in ("deepfashion", "food101", "mtarsi", "vegfru")),
)
_CANONICAL_NAMES = {name: names[0] for names in _DATASET_NAMES for name in names}


def find_dataset_root(dataset: str, image_names: Sequence[str], options: ReadOptions) -> tuple[Path | None, bool]:
    """Select the image root of `dataset` from a sample of its `image_names`.

    Returns:
        The root, or None without `--images`. If no candidate contains the images, the one that is expected to.
        Whether the images were found directly in the default `--images` directory, which all data sets share.
    """
    directory = options.get_image_directory(dataset)
    if directory is None:
        return None, False

    def get_canonical_name(name: str) -> str:
        normalized_name = re.sub(r"[\W_]", "", name.casefold())
        return _CANONICAL_NAMES.get(normalized_name, normalized_name)

    children = list_subdirectories(directory)
    matching_children = [child for child in children if get_canonical_name(child.name) == get_canonical_name(dataset)]
    is_explicit = any(name and name.casefold() == dataset.casefold() for name in options.images)
    parents = [*matching_children, directory] if is_explicit else matching_children
    candidates = [root for parent in parents for root in (parent, parent / "data")]  # FGVC-Aircraft uses `data`
    if root := find_image_root(candidates, image_names):
        return root, False
    if is_explicit:
        return directory, False
    if find_image_root([directory], image_names):
        return directory, True
    if matching_children:
        return matching_children[0], False
    has_other_datasets = any(get_canonical_name(child.name) in _CANONICAL_NAMES for child in children)
    return (directory / dataset if has_other_datasets else directory), False


def list_subdirectories(directory: Path) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            return sorted(Path(entry.path) for entry in entries if entry.is_dir())
    except OSError:
        return []  # the images in it are reported as missing later
