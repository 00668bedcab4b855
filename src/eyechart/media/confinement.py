"""The test of whether an image is inside a set of directories, after symbolic links are resolved."""

# These functions run once per image. os.path is several times faster than pathlib.
# ruff: noqa: PTH114, PTH115, PTH118

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from eyechart.files import get_cache_directory

_MAX_LINK_COUNT = 64  # above the limit of every operating system, so a longer chain cannot be opened


def get_image_cache_directory() -> Path:
    """Return the directory of the images that were extracted from tables."""
    return Path(os.path.abspath(get_cache_directory()), "images")  # noqa: PTH100


def find_hub_snapshot(path: Path) -> Path | None:
    """Return the root directory of the Hub dataset that is or contains `path`, if any."""
    for directory in (path, *path.parents):
        if directory.parent.name == "snapshots" and directory.parent.parent.name.startswith("datasets--"):
            return directory
    return None


class ImageScope:
    """The directories whose images a question file may name. The image cache is always one of them."""

    def __init__(self, directories: Iterable[Path | str]) -> None:
        roots = [get_image_cache_directory()]
        for directory in directories:
            root = Path(directory).expanduser()
            roots.append(root)
            if snapshot := find_hub_snapshot(root):  # its files link to the blobs of the dataset or of the Hub cache
                roots += [snapshot.parents[1] / "blobs", snapshot.parents[2] / "blobs"]
        self._prefixes = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        self._inspect_directory = cache(_inspect_directory)

    def find_external_target(self, path: str) -> str | None:
        """Return the real path of the file at `path` if it is outside the directories, and otherwise None."""
        for _ in range(_MAX_LINK_COUNT):
            name = path.rpartition(os.sep)[2]
            real_parent, has_links = self._inspect_directory(path.removesuffix(name))
            path = real_parent + name
            if not (has_links and os.path.islink(path)):
                return None if path.startswith(self._prefixes) else path
            path = os.path.join(real_parent, os.readlink(path))
        return path


def _inspect_directory(directory: str) -> tuple[str, bool]:
    """Return the real path with a trailing separator, and whether the directory may contain symbolic links."""
    if "\0" in directory:
        return directory, False  # no file in it can be opened
    real_path = os.path.join(os.path.realpath(directory), "")
    try:
        with os.scandir(real_path) as entries:  # one listing is faster than an lstat of each image
            return real_path, any(entry.is_symlink() for entry in entries)
    except OSError:
        return real_path, True
