"""The settings of `eyechart.build` and `eyechart.audit`."""

from typing import Any, Literal

from eyechart.config.common import DATA_SECTION, OUTPUT_SECTION, DatasetSettings, ImageSettings, SeedSettings
from eyechart.config.fields import Count, declare_setting
from eyechart.config.model import ApiModelSettings, DeviceSettings, TokenLimitSettings

_MODELS = "Models"


class BuildSettings(DeviceSettings, ApiModelSettings, TokenLimitSettings, SeedSettings, ImageSettings):
    """The model settings apply to the `translate` model."""

    recipe: str | None = declare_setting(None, "FILE", "A TOML recipe, or the name of a bundled one.", DATA_SECTION)
    taxonomy: str | None = declare_setting(None, "FILE", "A table of the levels above each class.", DATA_SECTION)
    attributes: str | None = declare_setting(
        None, "FILE", "A table of each class's or image's attributes.", DATA_SECTION
    )
    lang: list[str] = declare_setting(
        [], "LANG", "A language to write. Default: the recipe's.", DATA_SECTION, is_comma_separated=True
    )
    per_entity: Count | None = declare_setting(None, "N", "Use at most N images per entity or class.", DATA_SECTION)
    format: str = declare_setting("native", "NAME", "The benchmark whose file layout to write.", OUTPUT_SECTION)
    photos: Literal["copy", "link", "keep"] = declare_setting(
        "copy", None, "Copy or link the images under neutral names, or keep their paths.", OUTPUT_SECTION
    )
    overwrite: bool = declare_setting(False, None, "Replace a previous build in the directory.", OUTPUT_SECTION)
    hard: Any = declare_setting(None, "ENCODER", "Use the nearest classes under this encoder as distractors.", _MODELS)
    translate: Any = declare_setting(None, "MODEL", "Fill in missing languages with this model.", _MODELS)


class AuditSettings(DatasetSettings):
    skip_photos: bool = declare_setting(False, None, "Check only the text, without opening the images.")
