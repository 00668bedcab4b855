"""The declaration of a setting, from which its keyword, flag, help text, config key and role in a run all derive."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Literal, Self, dataclass_transform, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from eyechart.errors import SettingError, format_flag

Count = Annotated[int, Meta(ge=1, le=2**31)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Proportion = Annotated[float, Meta(ge=0, le=1)]


class Role(Enum):
    """How a setting's value relates to the identity of a run."""

    FINGERPRINT = auto()  # another value makes another run
    INDIRECT = auto()  # can change replies, but counts through the model's identity or the content of a file
    EXECUTION = auto()  # cannot change a reply
    UNRECORDED = auto()  # like INDIRECT, but kept out of run.json: it may be an object or contain a password


@dataclass(frozen=True)
class SettingSpec:
    name: str
    value_type: Any
    default: Any
    metavar: str | None  # the value's name in --help
    help: str
    section: str | None = None  # the heading in --help
    role: Role = Role.FINGERPRINT
    has_flag: bool = True
    aliases: tuple[str, ...] = ()  # further spellings of the flag
    is_comma_separated: bool = False  # the flag also takes several values as `a,b`

    @property
    def choices(self) -> tuple[str, ...]:
        candidates = (self.value_type, *get_args(self.value_type))
        return next((get_args(candidate) for candidate in candidates if get_origin(candidate) is Literal), ())

    def convert_value(self, value: Any) -> Any:
        """Return `value` as `value_type`. A single item may stand for a list, and a path for a string."""
        if self.value_type is Any:
            return value
        if get_origin(self.value_type) is list:
            value = _convert_to_list(value)
        try:
            return msgspec.convert(msgspec.to_builtins(value, enc_hook=_convert_to_builtin), self.value_type)
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            label = format_flag(self.name) if self.has_flag else f"`{self.name}`"
            if self.choices:
                raise SettingError(f"{label} must be one of {', '.join(self.choices)}, not {value!r}") from error
            if isinstance(value, int | float) and (requirement := _describe_range(self.value_type)):
                raise SettingError(f"{label} must be {requirement}, not {value}") from error
            # The value is omitted, since it may contain a key.
            raise SettingError(f"invalid value for {label}: {str(error).replace('$', self.name)}") from error


def declare_setting(default: Any, metavar: str | None, help: str, section: str | None = None, **options: Any) -> Any:
    """Return a field of a `Settings` class. `options` are the remaining attributes of `SettingSpec`."""
    metadata = {"default": default, "metavar": metavar, "help": help, "section": section, **options}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Each subclass is a frozen dataclass. A command's settings inherit from the groups that it accepts."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, repr=False)(cls)  # a repr could show a password in `base_url`

    @classmethod
    @cache
    def get_specs(cls) -> Mapping[str, SettingSpec]:
        hints = get_type_hints(cls, include_extras=True)
        fields = vars(cls).get("__dataclass_fields__", {}).values()
        return {field.name: SettingSpec(field.name, hints[field.name], **field.metadata) for field in fields}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Convert and validate keyword arguments. None selects the default. Raises SettingError."""
        specs = cls.get_specs()
        values = {}
        for name, value in keywords.items():
            if name not in specs:
                hint = "".join(f"; did you mean `{match}`?" for match in get_close_matches(name, specs, n=1))
                raise SettingError(f"unknown setting `{name}`{hint}")
            if value is not None:
                values[name] = specs[name].convert_value(value)
        return cls(**values).resolve_values({name for name, value in values.items() if value != []})

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Copy the values that `settings` has in common with this class."""
        return cls(**{name: getattr(settings, name) for name in cls.get_specs() if name in settings.get_specs()})

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        """Validate combinations of values, and return the settings with the implied values filled in."""
        return self

    def to_manifest_dict(self) -> dict[str, Any]:
        """Return the values that run.json records."""
        specs = self.get_specs()
        return {name: getattr(self, name) for name in specs if specs[name].role is not Role.UNRECORDED}

    def get_fingerprint_fields(self) -> dict[str, Any]:
        """Return the values that identify a run. Defaults are omitted, so a new setting changes no fingerprint."""
        specs = self.get_specs()
        defaults = type(self)().to_manifest_dict()
        return {
            name: value
            for name, value in self.to_manifest_dict().items()
            if specs[name].role is Role.FINGERPRINT and value != defaults[name]
        }


def _describe_range(value_type: Any) -> str | None:
    """Return, for example, "a number above 0 and at most 1" for a bounded numeric type."""
    for candidate in (value_type, *get_args(value_type)):
        if get_origin(candidate) is Annotated and get_args(candidate)[0] in (int, float):
            number_type, meta = get_args(candidate)
            bounds = {"above": meta.gt, "at least": meta.ge, "at most": meta.le}
            text = " and ".join(f"{relation} {bound:,.0f}" for relation, bound in bounds.items() if bound is not None)
            return f"{'an integer' if number_type is int else 'a number'} {text}"
    return None


def _convert_to_list(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _convert_to_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not supported")
