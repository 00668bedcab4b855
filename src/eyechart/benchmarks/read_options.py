"""From a command's settings to the options of the readers."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eyechart.benchmarks.base import Benchmarks
from eyechart.benchmarks.registry import get_builtin_benchmarks
from eyechart.config.common import DatasetSettings, ImageSettings, ScoringSettings
from eyechart.config.fields import Settings
from eyechart.datasets.columns import read_column_mapping
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError, SettingError, format_list
from eyechart.files import read_toml


def make_read_options(settings: ImageSettings) -> ReadOptions:
    """Validate the directories and read the files that `settings` names."""
    options = ReadOptions(
        images=_parse_image_directories(settings.images),
        encoding=_parse_encoding(settings.encoding or "utf-8"),
        allows_structured_answers=not _uses_default_scorer(settings),
    )
    if isinstance(settings, DatasetSettings):
        columns, answer_as = read_column_mapping(Path(settings.columns)) if settings.columns else ({}, None)
        options = replace(options, columns={**columns, **settings.column}, answer_as=settings.answer_as or answer_as)
    return options


def _parse_encoding(name: str) -> str:
    try:
        b"text".decode(name, errors="replace")  # also rejects codecs that do not produce text, such as base64
    except (LookupError, ValueError) as error:
        raise SettingError(f"--encoding {name}: unknown encoding; examples are cp1252, gbk and shift_jis") from error
    return codecs.lookup(name).name


def _uses_default_scorer(settings: Settings) -> bool:
    if not isinstance(settings, ScoringSettings):
        return False
    return settings.scorer in (None, "default") and settings.benchmark in (None, "native", "table")


def _parse_image_directories(arguments: Sequence[str]) -> dict[str | None, Path]:
    directories: dict[str | None, Path] = {}
    for argument in arguments:
        dataset, path = None, argument
        if "=" in argument and not Path(argument).is_dir():
            dataset, _, path = argument.partition("=")
        if dataset in directories:
            raise SettingError(f"--images {argument}: pass one directory for all, or DATASET=DIR once per dataset")
        directories[dataset] = Path(path).expanduser().absolute()
        if not directories[dataset].is_dir():
            raise SettingError(f"--images {argument}: no such directory")
    return directories


def read_prompt_templates(path: Path, custom_benchmarks: Benchmarks) -> dict[str, dict[str, str]]:
    """Read a `--wording` file, which has a TOML table of prompt templates for each benchmark."""
    benchmarks = {**get_builtin_benchmarks(), **custom_benchmarks}
    tables = read_toml(path)
    for name, templates in tables.items():
        if name not in benchmarks or not isinstance(templates, dict):
            valid_names = [f"[{benchmark.name}]" for benchmark in benchmarks.values() if benchmark.prompt_templates]
            raise InputError.from_location(path, None, f"`{name}` is not one of the tables {format_list(valid_names)}")
        defaults = benchmarks[name].prompt_templates
        for key, text in templates.items():
            if key not in defaults or not isinstance(text, str):
                message = f"[{name}] takes texts for {format_list(list(defaults), 30)}, not `{key}`"
                raise InputError.from_location(path, None, message)
            if missing := [name for name in re.findall(r"\{\w+\}", defaults[key]) if name not in text]:
                raise InputError.from_location(path, None, f"[{name}] `{key}` must contain {format_list(missing)}")
    return tables
