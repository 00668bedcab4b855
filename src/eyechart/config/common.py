"""The groups of settings that several commands share, apart from the model's."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from eyechart.config.fields import Count, Role, Settings, declare_setting

DATA_SECTION, VARIATION_SECTION, OUTPUT_SECTION = "Data", "Variations", "Output"
AnswerEncoding = Literal["letter", "index", "index1", "text", "yesno"]


class ImageSettings(Settings):
    images: list[str] = declare_setting(
        [], "[DATASET=]DIR", "The directory that image paths are relative to.", DATA_SECTION, role=Role.EXECUTION
    )
    encoding: str | None = declare_setting(
        None, "NAME", "The encoding of data files without a byte-order mark. Default: UTF-8.", DATA_SECTION
    )


class DatasetSettings(ImageSettings):
    column: dict[str, str] = declare_setting(
        {}, "ROLE=NAME", "Read a role, such as question, from the column NAME. ignore=NAME skips one.", DATA_SECTION
    )
    columns: str | None = declare_setting(
        None, "FILE", "Read the column mapping from a TOML file.", DATA_SECTION, role=Role.INDIRECT
    )
    answer_as: AnswerEncoding | None = declare_setting(
        None, None, "How a table's answers are written. Default: detected.", DATA_SECTION
    )


class SeedSettings(Settings):
    seed: Annotated[int, Meta(ge=0, le=2**62)] = declare_setting(0, "N", "The seed of every random choice.")


class ReportSettings(Settings):
    thumbnails: bool = declare_setting(
        True, None, "Omit the images from the report.", OUTPUT_SECTION, role=Role.EXECUTION
    )


class BenchmarkSettings(Settings):
    benchmark: Any = declare_setting(
        None, "NAME", "The benchmark: a name or package.module:name. Default: detected.", role=Role.UNRECORDED
    )


class ScoringSettings(BenchmarkSettings):
    scorer: Any = declare_setting(
        None, "NAME", "Replace the benchmark's scorer: a name or package.module:name.", role=Role.UNRECORDED
    )


class EvaluationSettings(ReportSettings, SeedSettings, ImageSettings):
    """Shared by the commands that write a run directory."""

    limit: Count | None = declare_setting(None, "N", "Evaluate a seeded random sample of N images.", DATA_SECTION)
    corrupt: list[str] = declare_setting(
        [],
        "KIND[=N,...]",
        "Also evaluate after blur, noise, jpeg, background, hue or saturation, at strength N.",
        VARIATION_SECTION,
    )
    masks: str | None = declare_setting(
        None, "DIR", "Object masks for background, hue and saturation.", VARIATION_SECTION, role=Role.INDIRECT
    )


class ReportCommandSettings(ReportSettings, BenchmarkSettings):
    """The settings of `eyechart.report`."""
