"""The positional arguments of the functions."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Paths = str | Path | Iterable[str | Path]


def flatten_paths(arguments: Iterable[Any]) -> list[Any]:
    """Return the arguments with each nested iterable expanded. Strings and paths are single items."""
    items = []
    for argument in arguments:
        is_collection = isinstance(argument, Iterable) and not isinstance(argument, str | os.PathLike)
        items += flatten_paths(argument) if is_collection else [argument]
    return items
