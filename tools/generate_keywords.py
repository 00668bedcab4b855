"""Write src/eyechart/api/keywords.py, from which a type checker knows each function's keywords: `make keywords`."""

from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from eyechart.config.build import AuditSettings, BuildSettings
from eyechart.config.common import ReportCommandSettings
from eyechart.config.encoder import EncoderSettings
from eyechart.config.fields import Settings
from eyechart.config.run import RunSettings
from eyechart.config.synthesis import SynthesisSettings

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "eyechart" / "api" / "keywords.py"
COMMAND_SETTINGS = (
    RunSettings,
    ReportCommandSettings,
    EncoderSettings,
    AuditSettings,
    BuildSettings,
    SynthesisSettings,
)
HEADER = '''"""The keywords of the functions, for type checkers. Generated from `eyechart.config` by `make keywords`."""

# fmt: off
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

Strings = str | Path | Iterable[str | Path] | Mapping[str, str | Path]

'''


def format_input_type(value_type):
    """Return the source text of the types that `SettingSpec.convert_value` accepts for `value_type`."""
    origin, arguments = get_origin(value_type), get_args(value_type)
    if origin in (Annotated, UnionType):
        return format_input_type(arguments[0])
    if origin is Literal:
        return "Literal[{}]".format(", ".join(f'"{choice}"' for choice in arguments))
    if origin is dict:
        return f"Mapping[str, {arguments[1].__name__}]"
    if origin is tuple:
        return "Iterable[float]"
    if origin is list:
        item_type = format_input_type(arguments[0])
        return {"str | Path": "Strings", "float": "float | Iterable[float]"}.get(item_type, "Iterable[Any]")
    return "str | Path" if value_type is str else value_type.__name__


def get_class_name(settings_type):
    return settings_type.__name__.removesuffix("Settings").removesuffix("Config") + "Keywords"


def format_class(settings_type):
    bases = [get_class_name(base) for base in settings_type.__bases__ if base is not Settings] or ["TypedDict"]
    inherited_names = {name for base in settings_type.__bases__ for name in base.get_specs()}
    lines = [f"class {get_class_name(settings_type)}({', '.join(bases)}, total=False):"]
    for name, spec in settings_type.get_specs().items():
        if name not in inherited_names:
            suffix = "" if spec.value_type is Any else " | None"
            lines.append(f"    {name}: {format_input_type(spec.value_type)}{suffix}")
    return "\n".join(lines if len(lines) > 1 else [f"{lines[0]} ..."])


def generate_source():
    groups = dict.fromkeys(group for command in COMMAND_SETTINGS for group in reversed(command.__mro__[:-2]))
    return HEADER + "".join(f"{format_class(group)}\n" for group in groups)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_source(), encoding="utf-8")
