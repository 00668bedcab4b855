"""Removal of the temporary files and staging directories that killed commands leave behind."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from eyechart.files import get_cache_directory

STAGING_PREFIX = ".eyechart-staging-"
STAGING_LOCK_NAME = "lock"
STAGING_OUTPUT_NAME = "output"  # created only after the lock is held

_TEMPORARY_FILE = re.compile(r"\.[0-9a-f]{8}\.(.+)")  # as `write_atomically` names it
_RELEASED_STAGING_DIRECTORY = re.compile(r"\.eyechart-(?=.*\d)[a-z0-9_]{8}")  # a digit, so that no word matches
_MAX_FILE_IDLE_SECONDS = 3600
_MAX_DIRECTORY_IDLE_SECONDS = 24 * 3600


def remove_temporary_files(directory: Path, patterns: Sequence[str] = ("*",)) -> None:
    """Remove the temporary files in `directory` whose final name matches one of `patterns`.

    Their writers hold no lock, so a file counts as stale only when it has not been modified for an hour.
    """
    for name in _list_hidden_names(directory):
        match = _TEMPORARY_FILE.fullmatch(name)
        if match and any(fnmatchcase(match[1], pattern) for pattern in patterns):
            with suppress(OSError):
                if _is_idle(directory / name, _MAX_FILE_IDLE_SECONDS):
                    (directory / name).unlink()


def remove_staging_directories(directory: Path) -> None:
    """Remove the staging directories in `directory` whose process has ended."""
    for name in _list_hidden_names(directory):
        path = directory / name
        with suppress(OSError):  # includes the Timeout of a lock that a live process holds
            if not path.is_symlink() and path.is_dir() and _is_stale_staging_directory(path):
                shutil.rmtree(path)


def clean_cache() -> None:
    """Remove the cache's stale temporary files. The extracted images can be millions, so they are listed once a day."""
    cache_directory = get_cache_directory()
    directories = [cache_directory, cache_directory / "approved-modules", *cache_directory.glob("features/*/")]
    marker_path = cache_directory / "images" / ".cleaned"
    with suppress(OSError):
        if not marker_path.exists() or _is_idle(marker_path, _MAX_DIRECTORY_IDLE_SECONDS):
            marker_path.touch()
            directories += cache_directory.glob("images/[0-9a-f][0-9a-f]/")
    for directory in directories:
        remove_temporary_files(directory)


def _is_stale_staging_directory(path: Path) -> bool:
    if path.name.startswith(STAGING_PREFIX):
        if not (path / STAGING_OUTPUT_NAME).is_dir():
            return _is_idle(path, _MAX_DIRECTORY_IDLE_SECONDS)
        with FileLock(path / STAGING_LOCK_NAME, timeout=0):
            return True
    # Release 0.1.0 held no lock.
    if not _RELEASED_STAGING_DIRECTORY.fullmatch(path.name):
        return False
    if get_cache_directory().resolve().is_relative_to(path.resolve()):
        return False
    return all(_is_idle(entry, _MAX_DIRECTORY_IDLE_SECONDS) for entry in (path, *path.rglob("*")))


def _is_idle(path: Path, min_seconds: float) -> bool:
    return time.time() - path.lstat().st_mtime > min_seconds


def _list_hidden_names(directory: Path) -> list[str]:
    try:
        return [name for name in os.listdir(directory) if name[0] == "."]  # noqa: PTH208 (pathlib is slow)
    except OSError:
        return []
