"""The directory of a built benchmark, which is written atomically and replaces only a previous build."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path

from msgspec import Struct

from eyechart.building.generator import TaskStatistics
from eyechart.building.recipes.registry import WRITERS
from eyechart.building.translation import Translations
from eyechart.building.writer import NativeWriter
from eyechart.errors import InputError, format_list
from eyechart.storage.output_directory import OutputDirectory, commit_output, stage_output

MANIFEST_NAME = "build.json"
_RELEASED_PATTERNS = {"quesion_info": "*.json", "human-oriented": "**/*.jsonl"}  # question files of 0.1.0, by entry


class BuildManifest(Struct, kw_only=True):
    format: str
    seed: int
    languages: list[str]
    total: int  # questions in all languages
    tasks: list[TaskStatistics]
    encoder: str | None = None
    translator: str | None = None
    machine_translations: Translations = {}
    photos_left_out: dict[str, list[str]] = {}  # by reason
    photos: dict[str, str] = {}  # name in the benchmark -> name in the source
    entries: list[str] = []  # the top-level files and directories that the build wrote
    files: list[str] = []  # the question files that it wrote


class _PreviousManifest(Struct):
    entries: list[str]
    format: str = "native"
    photos: dict[str, str] = {}
    files: list[str] | None = None  # release 0.1.0 did not record them


class BuildDirectory(OutputDirectory[_PreviousManifest]):
    command = "build"
    manifest_name = MANIFEST_NAME
    manifest_type = _PreviousManifest
    _unrecorded_names: Sequence[str] = ()  # question files that either release 0.1.0 or the user wrote

    def list_previous_entries(self, overwrite: bool) -> list[Path]:
        """Return the files of the previous build, with each directory that contains no other file as one entry."""
        previous = self.read_previous_manifest()
        if previous is None:
            return []
        if not overwrite:
            raise self.make_conflict_error("the directory contains a benchmark, which --overwrite would replace")
        image_root = WRITERS.get(previous.format, NativeWriter).image_root
        names = {MANIFEST_NAME, *(posixpath.join(image_root, name) for name in previous.photos)}
        if previous.files is None:
            patterns = [f"{name}/{_RELEASED_PATTERNS[name]}" for name in previous.entries if name in _RELEASED_PATTERNS]
            paths = sorted(path for pattern in patterns for path in self.path.glob(pattern))
            self._unrecorded_names = [path.relative_to(self.path).as_posix() for path in paths]
            names.update(previous.entries, self._unrecorded_names)
        else:
            names.update(previous.files)
        directory_names = {parent for name in set(map(posixpath.dirname, names)) for parent in _list_parents(name)}
        owned_names, _ = _find_owned_entries(self.path, "", names, directory_names)
        return [self.path / name for name in owned_names]

    @contextmanager
    def stage_entries(self, previous_entries: list[Path]) -> Iterator[Path]:
        """Yield a temporary directory, whose entries replace `previous_entries` if the block completes."""
        self.remove_stale_files()
        with stage_output(self.path) as staging_directory:
            yield staging_directory
            # The user may have added files while the build ran.
            obsolete_paths = set(self.list_previous_entries(overwrite=True) if previous_entries else ())
            if names := [name for name in self._unrecorded_names if not (staging_directory / name).is_file()]:
                message = f"{MANIFEST_NAME} does not record whether the previous build wrote {format_list(names)}"
                raise self.make_conflict_error(f"{message}, which must be moved or deleted first")
            staged_paths = dict(_pair_entries(staging_directory, self.path, obsolete_paths))
            commit_output(staged_paths, obsolete_paths=obsolete_paths)


def list_files(directory: Path) -> list[str]:
    """Return the relative path of each file at any depth below `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def require_sources_outside(previous_entries: Iterable[Path], source_paths: Iterable[str]) -> None:
    """Raise InputError if removing `previous_entries` would remove one of `source_paths`, or the target of its link."""
    resolve_directory = cache(Path.resolve)
    removed_paths: set[str] = set()
    for entry in previous_entries:
        removed_paths |= {str(entry), str(resolve_directory(entry.parent) / entry.name)}
    for path in source_paths if removed_paths else ():
        if not removed_paths.isdisjoint([*_list_parents(path), *_list_parents(os.path.realpath(path))]):
            message = "--overwrite would remove this source image; use another --out"
            raise InputError.from_location(path, None, message, "output_conflict")


def _list_parents(path: str) -> list[str]:
    """Return `path` and its ancestors."""
    return list(accumulate(path.split("/"), "{}/{}".format))


def _find_owned_entries(root: Path, prefix: str, names: Set[str], directory_names: Set[str]) -> tuple[list[str], bool]:
    """Return the entries below `prefix` that consist only of files in `names`, and whether there is no other entry."""
    owned_names = []
    is_complete = True
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            name = prefix + entry.name
            if name in directory_names and entry.is_dir(follow_symlinks=False):
                child_names, is_owned = _find_owned_entries(root, f"{name}/", names, directory_names)
            else:
                child_names, is_owned = [], name in names and not entry.is_dir()
            owned_names += [name] if is_owned else child_names
            is_complete = is_complete and is_owned
    return owned_names, is_complete


def _pair_entries(staging_directory: Path, directory: Path, obsolete_paths: Set[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield (destination, staged path) pairs. A rebuild merges into the directories that contain the user's files."""
    for staged_path in sorted(staging_directory.iterdir()):
        destination = directory / staged_path.name
        is_kept_directory = destination not in obsolete_paths and destination.is_dir(follow_symlinks=False)
        if obsolete_paths and is_kept_directory and staged_path.is_dir():
            yield from _pair_entries(staged_path, destination, obsolete_paths)
        else:
            yield destination, staged_path
