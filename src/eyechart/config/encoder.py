"""The settings of `eyechart.probe` and `eyechart.retrieve`."""

from collections.abc import Set
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from eyechart.config.common import DATA_SECTION, VARIATION_SECTION, EvaluationSettings
from eyechart.config.fields import Count, declare_setting
from eyechart.config.model import LocalModelSettings, WorkerConfig
from eyechart.errors import SettingError, format_flag

_HEAD = "Features and head"
_PAPER_VIEW_COUNT = 10
# By setting: whether it applies, and the requirement to name in the error if it does not.
_Requirements = dict[str, tuple[bool, str]]


class RetrievalSettings(WorkerConfig, LocalModelSettings, EvaluationSettings):
    shots: Count | None = declare_setting(None, "N", "Use a seeded sample of N train images per class.", DATA_SECTION)
    features: str | None = declare_setting(
        None, "A+B", "cls, cls2, patches or pooled; before or after a projector.", _HEAD
    )
    protocol: Literal["standard", "paper"] = declare_setting(
        "standard", None, "paper reproduces published figures, and selects the head on the test set.", _HEAD
    )
    views: Annotated[int, Meta(ge=0, le=1000)] = declare_setting(
        0, "N", f"Augmented views of each train image. Default: 0, or {_PAPER_VIEW_COUNT} for paper.", _HEAD
    )
    iterations: Count = declare_setting(10_000, "N", "Training steps of the paper protocol.", _HEAD)

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        for name, (is_applicable, requirement) in self._get_requirements().items():
            if name in explicit_names and not is_applicable:
                raise SettingError(f"{format_flag(name)} applies only with {requirement}")
        settings = super().resolve_values(explicit_names)
        if self.protocol == "paper" and "views" not in explicit_names:
            return replace(settings, views=_PAPER_VIEW_COUNT)
        return settings

    def _get_requirements(self) -> _Requirements:
        return dict.fromkeys(("iterations", "views"), (self.protocol == "paper", "--protocol paper"))


class EncoderSettings(RetrievalSettings):
    """The settings of a probe. A retrieval run uses them too, with the defaults of those declared here."""

    l2: Annotated[float, Meta(gt=0, le=1e9)] | None = declare_setting(
        None, "PENALTY", "The L2 penalty. Default: selected on a validation split.", _HEAD
    )
    zero_shot: bool = declare_setting(False, None, "Classify with the text tower, without training.", _HEAD)
    prompt: list[str] = declare_setting([], "TEXT", "A zero-shot prompt with {name}; several are averaged.", _HEAD)
    pgd: list[Annotated[float, Meta(gt=0, le=255)]] = declare_setting(
        [], "N,...", "Also attack each pixel by at most N of 255 levels.", VARIATION_SECTION, is_comma_separated=True
    )
    pgd_steps: Annotated[int, Meta(ge=1, le=1000)] = declare_setting(10, "N", "Steps of the attack.", VARIATION_SECTION)

    def list_view_names(self) -> list[str]:
        """Return the views to train on, where "" is the original image. The paper protocol omits the original."""
        augmented_views = [f"view {index + 1}, seed {self.seed}" for index in range(self.views)]
        return augmented_views if augmented_views and self.protocol == "paper" else ["", *augmented_views]

    def to_manifest_dict(self) -> dict[str, Any]:
        values = super().to_manifest_dict()
        values["iterations"] = self.iterations if self.protocol == "paper" else None
        values["pgd_steps"] = self.pgd_steps if self.pgd else None
        return values

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        settings = super().resolve_values(explicit_names)
        if any("{name}" not in prompt for prompt in self.prompt):
            raise SettingError("--prompt must contain {name}, the placeholder of the class name")
        return settings

    def _get_requirements(self) -> _Requirements:
        is_paper = self.protocol == "paper"
        return super()._get_requirements() | {
            **dict.fromkeys(("views", "shots", "features"), (not self.zero_shot, "a trained head")),
            "protocol": (not (self.zero_shot and is_paper), "a trained head"),
            "l2": (not self.zero_shot and not is_paper, "a head trained under the standard protocol"),
            "prompt": (self.zero_shot, "--zero-shot"),
            "pgd_steps": (bool(self.pgd), "--pgd"),
        }
