"""Helpers for the readers and writers of other projects' result files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from eyechart.dataframes import add_tag_columns
from eyechart.errors import InputError, RowError
from eyechart.types import Answer

# An export stores the fields that its format lacks under this key or column, which the projects' tools ignore.
METADATA_KEY = "eyechart"
REPLY_FIELDS = ("finish_reason", "probabilities", "input_tokens", "output_tokens", "error")
_METADATA_FIELDS = ("id", "chain", "cluster", "tags", "prompt", "history", *REPLY_FIELDS)


def get_export_metadata(answer: Answer) -> dict[str, Any]:
    return {name: getattr(answer, name) for name in _METADATA_FIELDS}


def apply_export_metadata(answer: Answer, metadata: dict[str, Any] | str | None) -> Answer:
    """Return `answer` with the fields in `metadata`, which is a dict or its JSON. Raises RowError."""
    if not metadata:
        return answer
    try:
        fields = msgspec.json.decode(metadata, type=dict[str, Any]) if isinstance(metadata, str) else metadata
        overrides = {name: fields[name] for name in (*_METADATA_FIELDS, "reply") if name in fields}
        return msgspec.convert(msgspec.structs.asdict(answer) | overrides, Answer)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RowError(f"`{METADATA_KEY}` is malformed ({error})") from error


def partition_by_tags(answers: pl.DataFrame, *tags: str) -> dict[tuple[Any, ...], pl.DataFrame]:
    return add_tag_columns(answers, *tags).partition_by([f"tag:{tag}" for tag in tags], as_dict=True)


def sanitize_file_name(text: str | None) -> str:
    """Return `text` as one path component that is valid on every operating system."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", text or "").strip(". ") or "_"


def shorten_model_name(model: str) -> str:
    """Return `model` as a file name, without its provider, owner or directory."""
    return sanitize_file_name(Path(re.sub(r"^(openai|azure|gemini):", "", model)).name)


def resolve_output_paths(destination: Path, relative_paths: Sequence[Path]) -> list[Path]:
    """Return `relative_paths` inside `destination`, or `destination` itself if it has their suffix."""
    if destination.suffix.lower() != relative_paths[0].suffix:
        return [destination / relative_path for relative_path in relative_paths]
    if len(relative_paths) > 1:
        message = f"the run produces {len(relative_paths)} result files, so give a directory"
        raise InputError.from_location(destination, None, message, "invalid_setting")
    return [destination]
