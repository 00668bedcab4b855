"""Resolution of the image paths that data files contain. Each reader supplies its candidate root directories."""

# Several of these functions run once per row. os.path is several times faster than pathlib.
# ruff: noqa: PTH100, PTH110, PTH113, PTH118

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from eyechart.errors import InputError, format_list
from eyechart.media.images import IMAGE_SUFFIX_PATTERN

_IMAGE_SUFFIX = re.compile(f"{IMAGE_SUFFIX_PATTERN}$")
_SEPARATOR = re.compile(r"[/\\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def make_image_path(directory: Path | str, relative_path: str) -> str:
    """Return the absolute path of an image. `relative_path` may use either kind of separator."""
    return os.path.abspath(os.path.join(directory, relative_path.replace("\\", "/")))


def split_path(path: str) -> list[str]:
    """Return the non-empty components of a path with either kind of separator."""
    return [component for component in _SEPARATOR.split(path) if component]


def has_image_suffix(name: str) -> bool:
    """Trailing quotes, brackets and spaces are ignored, as in the cell `['a.jpg']`."""
    return _IMAGE_SUFFIX.search(name[-8:].rstrip("'\"] ")) is not None


def find_image_root(
    candidates: Iterable[Path], relative_paths: Sequence[str], exists: Callable[[str], bool] = os.path.isfile
) -> Path | None:
    """Return the first candidate directory in which `exists` is true of any of `relative_paths`, or None."""
    for root in candidates:
        if any(exists(make_image_path(root, relative_path)) for relative_path in relative_paths):
            return root
    return None


def resolve_image_path(roots: Sequence[Path | str], relative_path: str, suffixes: Sequence[str] = ("",)) -> str:
    """Return the absolute path of the first file that exists, trying each suffix in each root directory.

    If none exists, return the first candidate. A single candidate is returned without accessing the file system.
    """
    if len(roots) > 1 or len(suffixes) > 1:
        for root in roots:
            for suffix in suffixes:
                path = make_image_path(root, relative_path + suffix)
                if os.path.isfile(path):
                    return path
    return make_image_path(roots[0], relative_path + suffixes[0])


def iter_images(path: str) -> Iterator[str]:
    """Yield `path` if it is a file, or else the images at any depth below it, unsorted and without hidden entries."""
    if os.path.isfile(path):
        yield path
    for parent, directories, files in os.walk(path):
        directories[:] = [name for name in directories if not name.startswith((".", "__"))]
        yield from (f"{parent}{os.sep}{name}" for name in files if name[0] != "." and has_image_suffix(name))


def require_utf8_paths(paths: Iterable[str]) -> None:
    """Raise InputError for paths with undecodable bytes, which no output file can store."""
    if invalid_paths := [ascii(path) for path in paths if _SURROGATE.search(path)]:
        raise InputError(f"These names are not UTF-8; rename them: {format_list(invalid_paths, 3)}")


class ImageResolver:
    """Finds images by name, ignoring letter case, separators, Unicode normalization and a missing suffix.

    Names are looked up in `root`, then in those of its subdirectories whose lowercase name is in `subdirectories`.
    """

    def __init__(self, root: Path, subdirectories: Sequence[str] = ()) -> None:
        self.missing_names: list[str] = []
        self._get_index = cache(_index_directory)
        root_index = self._get_index(str(root))
        self._roots = [str(root), *(path for name in subdirectories for path in root_index.get(name, ()))]

    def find_images(self, name: str) -> list[str]:
        """Return the image, or the images of the directory, that `name` refers to, or add it to `missing_names`."""
        components = split_path(name)
        if components and components[-1].strip("."):  # "/" or "." refers to no image, not to every image below it
            for root in self._roots:
                paths = [os.sep if name.startswith("/") else root]
                for component in components:
                    paths = [child for path in paths for child in self._find_children(path, component)]
                if image_paths := [image_path for path in paths for image_path in iter_images(path)]:
                    require_utf8_paths(image_paths)
                    return image_paths
        self.missing_names.append(name)
        return []

    def _find_children(self, directory: str, name: str) -> list[str]:
        exact_path = os.path.abspath(os.path.join(directory, name))
        if os.path.exists(exact_path):
            return [exact_path]
        return self._get_index(directory).get(_normalize_name(name), [])


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Return the paths of a directory's entries by normalized name. An image is also listed without its suffix."""
    paths_by_name: dict[str, list[str]] = {}
    _, directories, files = next(os.walk(directory), ("", [], []))
    for name in sorted(directories + files):
        aliases = {name, name.rpartition(".")[0]} if has_image_suffix(name) else {name}
        for alias in aliases:
            paths_by_name.setdefault(_normalize_name(alias), []).append(f"{directory}{os.sep}{name}")
    return paths_by_name
