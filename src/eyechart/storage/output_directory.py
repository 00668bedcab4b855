"""Output directories: ownership through a manifest, locking, and all-or-nothing writes."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from eyechart.errors import InputError
from eyechart.files import compute_digest, get_cache_directory, read_json, write_json
from eyechart.storage.cleanup import (
    STAGING_LOCK_NAME,
    STAGING_OUTPUT_NAME,
    STAGING_PREFIX,
    clean_cache,
    remove_staging_directories,
    remove_temporary_files,
)


class OutputDirectory[Manifest]:
    """A directory that belongs to one command, as its manifest shows. Subclasses set the class attributes."""

    command: ClassVar[str]
    manifest_name: ClassVar[str]
    manifest_type: type[Manifest]
    owned_patterns: ClassVar[tuple[str, ...]] = ()  # glob patterns of the entries that the command writes
    max_format_version: ClassVar[int] = 1
    conflict_hint: ClassVar[str] = "use another --out"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()

    def has_manifest(self) -> bool:
        return (self.path / self.manifest_name).is_file()

    def read_manifest(self) -> Manifest:
        path = self.path / self.manifest_name
        if not self.has_manifest():
            message = f"not a {self.command} directory: it contains no {self.manifest_name}"
            raise InputError.from_location(self.path, None, message, "not_found")
        version = read_json(path, dict[str, Any]).get("format_version")
        if isinstance(version, int) and version > self.max_format_version:
            message = f"a newer eyechart wrote this file (format_version {version}); upgrade to open it"
            raise InputError.from_location(path, None, message, "unsupported_version")
        manifest: Manifest = read_json(path, self.manifest_type)
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / self.manifest_name, manifest)

    def read_previous_manifest(self) -> Manifest | None:
        """Return the manifest, or None if the directory is free. Raises InputError if it holds foreign files."""
        if self.has_manifest():
            return self.read_manifest()
        if self.path.exists() and not self.path.is_dir():
            raise self.make_conflict_error("the path is a file, not a directory")
        for pattern in self.owned_patterns:
            for path in self.path.glob(pattern):
                raise self.make_conflict_error(
                    f"it contains a {path.name} that `eyechart {self.command}` did not write"
                )
        return None

    @contextmanager
    def acquire_lock(self, timeout_seconds: float = 0) -> Iterator[None]:
        """Exclude other processes from the directory. The lock file is in the cache, so nothing is created here."""
        lock_path = get_cache_directory() / "locks" / f"{compute_digest(str(self.path.resolve()))}.lock"
        try:
            lock = FileLock(lock_path).acquire(timeout=timeout_seconds)
        except Timeout as error:
            raise self.make_conflict_error("another command is writing to it") from error
        with lock:
            self.remove_stale_files()
            yield

    def remove_stale_files(self) -> None:
        """Remove what killed commands left in this directory and in the cache."""
        clean_cache()
        remove_staging_directories(self.path)
        remove_temporary_files(self.path, (self.manifest_name, *self.owned_patterns))
        for pattern in self.owned_patterns:
            for subdirectory in self.path.glob(f"{pattern}/"):
                remove_temporary_files(subdirectory)

    def make_conflict_error(self, message: str) -> InputError:
        return InputError.from_location(self.path, None, f"{message}; {self.conflict_hint}", "output_conflict")


@contextmanager
def stage_output(destination: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory on the file system of `destination`. An OSError becomes an InputError."""
    parent = next(path for path in (destination, *destination.absolute().parents) if path.is_dir())
    for directory in {parent, destination.absolute().parent}:
        remove_staging_directories(directory)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent, ignore_cleanup_errors=True) as root,
            FileLock(Path(root, STAGING_LOCK_NAME)),  # tells other commands that the directory is in use
        ):
            staging_directory = Path(root, STAGING_OUTPUT_NAME)
            staging_directory.mkdir()
            yield staging_directory
    except OSError as error:
        message = f"the output cannot be written ({error.strerror or error})"
        is_staged_path = error.filename is None or STAGING_PREFIX in str(error.filename)
        raise InputError.from_location(destination if is_staged_path else error.filename, None, message) from error


def commit_output(
    staged_paths: Mapping[Path, Path],
    *,
    obsolete_paths: Collection[Path] = (),
    can_replace: Callable[[Path, Path], bool] = lambda destination, staged_path: False,
    hint: str = OutputDirectory.conflict_hint,
) -> None:
    """Move staged entries to their destinations, after checking all of them.

    Args:
        staged_paths: The staged file or directory for each destination.
        obsolete_paths: Entries of the previous output, which are removed.
        can_replace: Whether an existing file may be replaced by its staged path.
        hint: The remedy to name if a destination is occupied.
    """
    for destination, staged_path in staged_paths.items():
        is_occupied = os.path.lexists(destination) and destination not in obsolete_paths
        if is_occupied and (destination.is_dir() or not can_replace(destination, staged_path)):
            raise InputError.from_location(
                destination, None, f"the path exists with other content; {hint}", "output_conflict"
            )
    with tempfile.TemporaryDirectory(dir=next(iter(staged_paths.values())).parent) as trash_directory:
        for index, path in enumerate(obsolete_paths):
            shutil.move(path, Path(trash_directory, str(index)))
        for destination, staged_path in staged_paths.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged_path, destination)
