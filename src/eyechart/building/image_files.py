"""Selection of a benchmark's images, and their copies under names that do not reveal the label."""

import logging
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from eyechart.building.entities import SourceData
from eyechart.config.build import BuildSettings
from eyechart.errors import InputError, format_list
from eyechart.files import compute_digest
from eyechart.media.duplicates import find_duplicates
from eyechart.storage.reply_store import ReplyStore

logger = logging.getLogger(__name__)


class ImageSelection(NamedTuple):
    has_files: bool  # False if no image of the source exists on this machine
    hashed_names: dict[str, str]  # by path; empty if the images are not copied or linked
    excluded_names: dict[str, list[str]]  # by reason, which is a key in build.json


def select_images(data: SourceData, settings: BuildSettings) -> ImageSelection:
    """Remove the unusable images, and those beyond `settings.per_entity`, from `data.entities`."""
    if any(map(os.path.isfile, data.image_names)):
        selection = _filter_images(data)
    else:
        selection = ImageSelection(has_files=False, hashed_names={}, excluded_names={})
        logger.warning("No image exists here, so the questions use the names in the source. Run with --images.")
    if settings.per_entity:
        _sample_images(data, settings.per_entity, settings.seed)
    return selection._replace(hashed_names={}) if settings.photos == "keep" else selection


def _filter_images(data: SourceData) -> ImageSelection:
    paths = [path for entity in data.entities for path in entity.image_paths]
    owners = [entity for entity in data.entities for _ in entity.image_paths]
    with ReplyStore() as store:
        digests = store.get_file_digests(paths)
    duplicates = find_duplicates(range(len(paths)), lambda index: digests.get(paths[index]))
    conflicting_digests = {
        digests[paths[index]]
        for index, first_index in duplicates.items()
        if (owners[index].source, owners[index].key) != (owners[first_index].source, owners[first_index].key)
    }
    for entity in data.entities:
        entity.image_paths = []
    hashed_names = {}
    excluded = defaultdict(list)
    for index, path in enumerate(paths):
        digest = digests.get(path)
        if digest is None:
            excluded["missing"].append(path)
        elif digest in conflicting_digests:
            excluded["under two labels"].append(path)
        elif index in duplicates:
            excluded["a copy of another"].append(path)
        else:
            owners[index].image_paths.append(path)
            hashed_names[path] = digest[:20] + os.path.splitext(path)[1].lower()  # noqa: PTH122 (pathlib is slow)
    for reason, paths in excluded.items():
        logger.warning("Images excluded as %s: %s.", reason, format_list(paths, 3))
        excluded[reason] = [data.image_names[path] for path in paths]
    if not hashed_names:
        raise InputError("all images were excluded", code="no_questions")
    return ImageSelection(True, hashed_names, dict(excluded))


def _sample_images(data: SourceData, max_count: int, seed: int) -> None:
    """Keep a seeded sample of at most `max_count` images per label."""
    paths_by_label: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entity in data.entities:
        paths_by_label[entity.source, entity.key] += entity.image_paths
    keys = data.image_names | data.sampling_keys
    selected_paths = set()
    for paths in paths_by_label.values():
        selected_paths.update(sorted(paths, key=lambda path: compute_digest([seed, keys[path]]))[:max_count])
    for entity in data.entities:
        entity.image_paths = [path for path in entity.image_paths if path in selected_paths]


def copy_images(names: dict[str, str], directory: Path, use_links: bool) -> None:
    """Copy or link each path in `names` to its name in `directory`."""
    for parent in {name.rpartition("/")[0] for name in names.values()}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
    copy_file = os.symlink if use_links else shutil.copyfile
    for path, name in names.items():
        copy_file(path, f"{directory}{os.sep}{name}")
