"""Derivation of command-line flags from the declarations in `eyechart.config`."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

import typer

from eyechart.config.fields import Settings, SettingSpec
from eyechart.errors import SettingError, format_flag

_Command = Callable[..., None]


def add_setting_flags(settings_type: type[Settings]) -> Callable[[_Command], _Command]:
    """Return a decorator that replaces a command's `**settings` with a flag for each setting.

    The command receives only the flags that were given, so that a default never overrides a config file.
    """
    specs = {name: spec for name, spec in settings_type.get_specs().items() if spec.has_flag}

    def decorate_command(command: _Command) -> _Command:
        @wraps(command)
        def invoke_command(*, context: typer.Context, **arguments: Any) -> None:
            for name, spec in specs.items():
                value = arguments.pop(name)
                source = context.get_parameter_source(name)
                if source and source.name != "DEFAULT":
                    arguments[name] = _parse_value(spec, value)
            command(**arguments)

        *parameters, _ = inspect.signature(command).parameters.values()
        parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        parameters += map(_make_parameter, specs.values())
        vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke_command

    return decorate_command


def _make_parameter(spec: SettingSpec) -> inspect.Parameter:
    flag = format_flag(spec.name)
    value_type = _get_scalar_type(spec.value_type)
    default, help_text = spec.default, spec.help
    if isinstance(default, list | dict):
        value_type, default, help_text = list[str], None, f"{help_text} Repeatable."
    elif default is True:
        flag = f" /--no-{flag.removeprefix('--')}"
    option = typer.Option(
        flag,
        *spec.aliases,
        metavar="|".join(spec.choices) or spec.metavar,
        help=help_text,
        rich_help_panel=spec.section,
        show_default=value_type is not bool and "Default" not in help_text,
    )
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _get_scalar_type(value_type: Any) -> Any:
    """Return the bool, int or float inside an Annotated, optional or list type, or else str."""
    while get_origin(value_type):
        value_type = get_args(value_type)[0]
    return value_type if value_type in (bool, int, float) else str


def _parse_value(spec: SettingSpec, value: Any) -> Any:
    if isinstance(spec.default, dict):
        pairs = dict(_split_pair(spec.name, text) for text in value)
        has_json_values = get_args(spec.value_type)[1] is Any
        return {key: _parse_json(text) for key, text in pairs.items()} if has_json_values else pairs
    if spec.is_comma_separated:
        items = [item.strip() for text in value for item in text.split(",") if item.strip()]
        if not items:
            raise SettingError(f"{format_flag(spec.name)} must not be empty")
        try:
            return list(map(_get_scalar_type(spec.value_type), items))
        except ValueError as error:
            raise SettingError(f"{format_flag(spec.name)} takes numbers, such as 1 or 0.5,2") from error
    return value


def _split_pair(name: str, text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise SettingError(f"{format_flag(name)} takes KEY=VALUE, not {text!r}")
    return key, value


def _parse_json(text: str) -> Any:
    """Return the JSON value of `text`, or `text` itself if it is not JSON."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text
