"""The schema of a recipe file: its tables, fields, tasks and distractor rules."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from eyechart.datasets.columns import normalize_column_name
from eyechart.errors import InputError, format_list
from eyechart.files import read_toml
from eyechart.types import LETTERS

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
MAIN_SOURCE = ""  # the name of the table that questions are about


def ensure_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


class TableConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    file: str = ""
    key: str = ""  # the column that identifies an entity
    image_template: str = msgspec.field(name="photos", default="")  # a path with {column} or {key} placeholders
    json_key: str = msgspec.field(name="under", default="")  # the JSON member that contains the entities
    value_column: str = msgspec.field(name="holds", default="")  # the column for its values, if they are not records


class FieldConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    column: str | list[str] = []  # the first one present is used
    file: str = ""  # another table with the same keys, whose cells take precedence
    match: str = ""  # a regular expression whose first match is the value
    separator: str = ""  # between several values in one cell
    is_language_neutral: bool = msgspec.field(name="shared", default=False)
    is_free_text: bool | None = msgspec.field(name="prose", default=None)


class DistractorRule(Struct, kw_only=True, forbid_unknown_fields=True):
    shared_fields: str | list[str] = msgspec.field(name="same", default=[])  # later ones are fallbacks
    source: str = msgspec.field(name="from", default=MAIN_SOURCE)
    fallback_source: str = msgspec.field(name="otherwise", default=MAIN_SOURCE)
    count: Annotated[int, Meta(ge=1, lt=len(LETTERS))] = 1


class TaskConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    kind: Literal["choice", "image_choice", "yesno", "pair", "short"] = "choice"
    field: str = ""
    # For labeled images: expand to one task per field of this type.
    field_type: Literal["level", "attribute"] | None = msgspec.field(name="each", default=None)
    templates: dict[str, str | list[str]] = msgspec.field(name="ask")  # by language
    distractors: list[DistractorRule] = []
    allow_imageless: bool = msgspec.field(name="unpictured", default=False)  # as distractors
    tags: dict[str, str] = {}

    @property
    def subject(self) -> str:
        return self.tags.get("level") or self.tags.get("attribute") or self.field

    def get_templates(self, language: str) -> list[str]:
        return ensure_list(self.templates.get(language, []))

    def get_all_templates(self) -> list[str]:
        return [template for language in self.templates for template in self.get_templates(language)]

    def expand_rules(self) -> list[DistractorRule]:
        """Return one rule per distractor."""
        rules = [rule for rule in self.distractors or [DistractorRule(count=3)] for _ in range(rule.count)]
        return rules if self.kind in ("choice", "image_choice") else rules[:1]

    def get_placeholders(self) -> list[str]:
        names = {name for template in self.get_all_templates() for name in PLACEHOLDER.findall(template)}
        return sorted(names - {"value", "field"})

    def get_field_names(self) -> list[str]:
        shared_fields = [name for rule in self.distractors for name in ensure_list(rule.shared_fields)]
        return [name for name in (self.field, *self.get_placeholders(), *shared_fields) if name]


class BuildConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    languages: list[str] = []  # the first is the default for unmarked text
    entity_tag: Literal["entity", "site", "class"] = msgspec.field(name="label", default="entity")
    null_values: list[str] = msgspec.field(name="absent", default=[])
    synonyms: list[list[str]] = []  # never offered together
    catalogue: TableConfig | None = None  # None for labeled images
    distractor_tables: dict[str, TableConfig] = msgspec.field(name="others", default={})
    fields: dict[str, FieldConfig] = {}
    tasks: Annotated[list[TaskConfig], Meta(min_length=1)]

    def get_field_names(self) -> list[str]:
        return list(dict.fromkeys(name for task in self.tasks for name in task.get_field_names()))

    def is_free_text(self, field: str) -> bool:
        """By default, every field of a catalogue except `name` is free text."""
        field = normalize_column_name(field)
        config = next((config for name, config in self.fields.items() if normalize_column_name(name) == field), None)
        if config and config.is_free_text is not None:
            return config.is_free_text
        return self.catalogue is not None and field != "name"


def read_recipe(path: Path) -> BuildConfig:
    """Read and validate a recipe, and fill in its default languages and task names."""
    try:
        recipe = msgspec.convert(read_toml(path), BuildConfig)
    except msgspec.ValidationError as error:
        raise InputError.from_location(path, None, str(error).replace("$.", "")) from error
    recipe.languages = recipe.languages or list(recipe.tasks[0].templates)
    for name, config in recipe.fields.items():
        try:
            re.compile(config.match)
        except re.error as error:
            message = f"`match` of {name} is not a regular expression ({error})"
            raise InputError.from_location(path, None, message) from error
    for task_number, task in enumerate(recipe.tasks, start=1):
        task.name = task.name or task.field or str(task.field_type)
        if task_error := _find_task_error(task, recipe):
            raise InputError.from_location(path, None, f"task {task_number}: {task_error}")
    return recipe


def _find_task_error(task: TaskConfig, recipe: BuildConfig) -> str | None:
    templates = task.get_all_templates()
    needs_value = task.kind in ("image_choice", "yesno", "pair")
    if bool(task.field) == bool(task.field_type) or (task.field_type and recipe.catalogue):
        return "set either `field` or, for labeled images, `each`"
    if not templates or not all(map(str.strip, templates)):
        return '`ask` needs a template, such as ask.en = "What is this?"'
    if any(("{value}" in template) != needs_value for template in templates):
        return f"templates of kind {task.kind} {'must' if needs_value else 'must not'} contain {{value}}"
    if normalize_column_name(task.field) in map(normalize_column_name, task.get_placeholders()):
        return f"{{{task.field}}} in a template would reveal the answer"
    if len(task.expand_rules()) >= len(LETTERS):
        return f"a question takes at most {len(LETTERS) - 1} distractors"
    for source in (name for rule in task.distractors for name in (rule.source, rule.fallback_source)):
        if source != MAIN_SOURCE and source not in recipe.distractor_tables:
            return f"`{source}` is not in [others]: {format_list(list(recipe.distractor_tables)) or 'there are none'}"
    return None
