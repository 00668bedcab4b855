"""Collects, deduplicates, filters and splits the images to search."""

# ruff: noqa: PTH113 (os.path.isfile never raises)

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from eyechart.benchmarks.dataset import read_dataset
from eyechart.benchmarks.read_options import make_read_options
from eyechart.config.common import ImageSettings
from eyechart.config.synthesis import SynthesisSettings
from eyechart.errors import InputError, format_list
from eyechart.files import compute_digest, make_absolute, read_json
from eyechart.media.confinement import ImageScope
from eyechart.media.duplicates import find_duplicates
from eyechart.media.near_duplicates import compute_fingerprints, find_near_pairs, group_duplicates
from eyechart.media.paths import find_image_root, iter_images, make_image_path, require_utf8_paths
from eyechart.media.special_files import SPECIAL_FILE_MESSAGE, is_special_file, reject_special_file
from eyechart.models.base import MetadataStore
from eyechart.runner.image_confinement import require_confined_images
from eyechart.storage.pixel_digests import find_pixel_digests
from eyechart.synthesis.config import SearchConfig

logger = logging.getLogger(__name__)

Split = Literal["train", "test"]


@dataclass(frozen=True)
class InputImage:
    path: str
    digest: str  # of the pixels, which identifies the tree and the requests
    split: Split
    file_digest: str


@dataclass
class InputImageSet:
    usable: list[InputImage] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # error messages by path
    skipped: dict[str, str] = field(default_factory=dict)  # reasons by path


def list_excluded_images(settings: SynthesisSettings) -> list[str]:
    """Return the image paths of the `exclude` benchmarks. Raises InputError if a file is missing."""
    options = make_read_options(ImageSettings(images=settings.exclude_images))
    frames = [read_dataset([benchmark], options).questions for benchmark in settings.exclude]
    paths = sorted({path for frame in frames for path in frame["images"].explode().drop_nulls()})
    if missing := [path for path in paths if not os.path.isfile(path)]:
        message = f"{len(missing):,} images are missing, so their duplicates cannot be excluded"
        raise InputError(f"--exclude: {message} ({format_list(missing, 3)}); set --exclude-images", code="not_found")
    return paths


def require_confined_lists(sources: Sequence[str | Path], allowed_directories: Sequence[str]) -> None:
    """Raise InputError if a JSON list among `sources` names an image outside its directory and the allowed ones."""
    for source in sources:
        path = make_absolute(source)
        if path.suffix.lower() == ".json" and not path.is_dir():
            require_confined_images(path, _iter_paths(source), ImageScope([path.parent, *allowed_directories]))


def collect_images(
    sources: Sequence[str | Path], excluded_paths: Sequence[str], config: SearchConfig, store: MetadataStore
) -> InputImageSet:
    """`sources` are files, directories or JSON lists of paths. Raises InputError if no image is usable."""
    paths = sorted({path for source in sources for path in _iter_paths(source)})
    require_utf8_paths(paths)
    digests = store.get_file_digests([path for path in paths if os.path.isfile(path)])
    duplicates = find_duplicates(paths, digests.get)
    images = InputImageSet(
        failed={
            path: SPECIAL_FILE_MESSAGE if is_special_file(path) else "the file does not exist"
            for path in paths
            if path not in digests
        },
        skipped={path: f"the same file as {original}" for path, original in duplicates.items()},
    )
    paths = [path for path in paths if path in digests and path not in duplicates]
    fingerprints = compute_fingerprints(paths)
    for index, error in sorted(fingerprints.errors.items()):
        images.failed[paths[index]] = error.removeprefix(f"{paths[index]}: ")
    groups = group_duplicates(fingerprints)
    excluded_fingerprints = compute_fingerprints(excluded_paths)
    if errors := sorted(excluded_fingerprints.errors.values()):
        logger.warning("--exclude ignores these unreadable images: %s.", format_list(errors, 3))
    pairs = find_near_pairs(fingerprints, excluded_fingerprints)
    excluded_groups = {groups[index]: excluded_paths[excluded_index] for index, excluded_index in pairs}
    min_digests: dict[int, str] = {}  # by group
    for path, group in zip(paths, groups, strict=True):
        if group in excluded_groups:
            images.skipped[path] = f"a duplicate of the excluded image {excluded_groups[group]}"
        elif path not in images.failed:
            min_digests[group] = min(min_digests.get(group, digests[path]), digests[path])
    if not min_digests:
        reasons = [f"{path}: {reason}" for path, reason in (images.failed | images.skipped).items()]
        raise InputError(f"no usable image: {format_list(reasons, 3)}" if reasons else "specify at least one image")
    splits = _assign_splits(min_digests, config)
    pixel_digests = digests | find_pixel_digests(digests)
    for path, group in zip(paths, groups, strict=True):
        if group in splits:
            images.usable.append(InputImage(path, pixel_digests[path], splits[group], digests[path]))
    return images


def _iter_paths(source: str | Path) -> Iterator[str]:
    path = Path(make_image_path(".", os.fspath(Path(source).expanduser())))
    if path.is_dir():
        image_paths = list(iter_images(str(path)))
        if not image_paths:
            raise InputError.from_location(source, None, "the directory contains no images", "not_found")
        yield from image_paths
    elif path.suffix.lower() == ".json":
        reject_special_file(path)
        for entry in read_json(path, list[str]):  # relative to the working directory, or else to the list
            yield make_image_path(find_image_root([Path()], [entry], os.path.exists) or path.parent, entry)
    else:
        yield str(path)


def _assign_splits(digests: dict[int, str], config: SearchConfig) -> dict[int, Split]:
    """Split the groups by digest, so that adding images moves no others, unless a split would be empty."""
    draws = {group: int(compute_digest([config.seed, digest])[:12], 16) / 16**12 for group, digest in digests.items()}
    if len(draws) == 1:
        return dict.fromkeys(draws, "test" if config.test_share == 1 else "train")
    splits: dict[int, Split] = {group: "test" if draw < config.test_share else "train" for group, draw in draws.items()}
    if 0 < config.test_share < 1:
        splits[min(draws, key=draws.__getitem__)] = "test"
        splits[max(draws, key=draws.__getitem__)] = "train"
    return splits
