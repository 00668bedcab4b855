"""Lookup of benchmarks, scorers and backends by a built-in name, an entry point or `package.module:name`."""

import difflib
import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from eyechart.errors import SettingError, format_exception, format_list
from eyechart.files import compute_digest, get_cache_directory, write_atomically


def is_object_reference(text: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", text) is not None


def import_object(reference: str) -> Any:
    """Import `package.module:name`. As with `python -m`, the working directory is searched too."""
    module_name, _, attribute = reference.partition(":")
    _add_working_directory()
    return getattr(importlib.import_module(module_name), attribute)


def _add_working_directory() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _get_approval_path(reference: str) -> Path:
    """Return a marker file that is specific to the location of the top-level module, which is not imported."""
    _add_working_directory()
    try:
        spec = importlib.util.find_spec(re.split("[.:]", reference)[0])
    except ValueError:  # a module without a spec, such as __main__
        spec = None
    location = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return get_cache_directory() / "approved-modules" / compute_digest([reference, location])


@dataclass(frozen=True)
class Registry:
    """The named objects of one kind. Nothing is imported before it is requested."""

    kind: str  # "benchmark" has the entry point group "eyechart.benchmarks"
    builtins: Mapping[str, str]  # name -> `package.module:name`

    def find_reference(self, name: str) -> str | None:
        """Return the `package.module:name` registered as `name`. A built-in name takes precedence."""
        return self.builtins.get(name) or self._read_entry_points().get(name)

    def list_names(self) -> list[str]:
        return list({**self.builtins, **self._read_entry_points()})

    def load_object(self, name: str) -> Any:
        """Import the object that a registered name or a `package.module:name` denotes. Raises SettingError."""
        reference = name if is_object_reference(name) else self.find_reference(name)
        if reference is None:
            names = self.list_names()
            matches = difflib.get_close_matches(name.lower(), names, n=1)
            hint = f"did you mean {matches[0]}?" if matches else f"use package.module:name or {format_list(names, 30)}"
            raise SettingError(f"unknown {self.kind} {name!r}; {hint}")
        try:
            loaded_object = import_object(reference)
        except Exception as error:
            raise SettingError(f"cannot import the {self.kind} {reference} ({format_exception(error)})") from error
        if is_object_reference(name):
            with write_atomically(_get_approval_path(name)) as temporary_path:
                temporary_path.write_text(name, encoding="utf-8")
        return loaded_object

    def is_approved(self, name: str) -> bool:
        """Whether a name from a data file may be loaded: it is installed, or the user has requested that module."""
        return _get_approval_path(name).is_file() if is_object_reference(name) else name in self.list_names()

    def _read_entry_points(self) -> dict[str, str]:
        return {entry.name: entry.value for entry in metadata.entry_points(group=f"eyechart.{self.kind}s")}
