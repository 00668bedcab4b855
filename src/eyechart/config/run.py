"""The settings of `eyechart.run`."""

from collections.abc import Set
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from eyechart.config.common import DATA_SECTION, VARIATION_SECTION, DatasetSettings, EvaluationSettings, ScoringSettings
from eyechart.config.fields import Amount, Count, Proportion, Role, declare_setting
from eyechart.config.model import GENERATION_SECTION, ClientSettings, CostLimitSettings
from eyechart.errors import SettingError, format_flag
from eyechart.types import NEUTRAL_SAMPLING, SamplingParams

ANSWER_PLACEHOLDER = "{answer}"
_PROMPT = "Prompt"


class RunSettings(CostLimitSettings, ClientSettings, EvaluationSettings, DatasetSettings, ScoringSettings):
    """Each attribute is a keyword of `eyechart.run` and a flag of `eyechart run`."""

    fresh: bool = declare_setting(False, None, "Ignore stored replies and request them again.", role=Role.EXECUTION)
    lang: list[str] = declare_setting([], "LANG", "Select this language.", DATA_SECTION, is_comma_separated=True)
    questions: list[str] = declare_setting(
        [], "TASK", "Select this task, such as q1.", DATA_SECTION, is_comma_separated=True
    )
    margin: Annotated[float, Meta(gt=0, le=1e9)] | None = declare_setting(
        None, "POINTS", "Sample until the primary metric is known within ±POINTS.", DATA_SECTION
    )
    allow_images: list[str] = declare_setting(
        [], "DIR", "Also accept images in DIR, outside the data directory.", DATA_SECTION, role=Role.EXECUTION
    )

    circular: bool = declare_setting(False, None, "Also evaluate every rotation of the options.", VARIATION_SECTION)
    blind: bool = declare_setting(False, None, "Also evaluate without the images.", VARIATION_SECTION)
    hint: bool = declare_setting(False, None, "Also evaluate with a hint at a wrong answer.", VARIATION_SECTION)
    hint_text: str | None = declare_setting(None, "TEXT", "A custom hint, which contains {answer}.", VARIATION_SECTION)

    context_mode: bool = declare_setting(
        False, None, "Show a chain's later steps the model's earlier answers.", _PROMPT, aliases=("--context_mode",)
    )
    wording: str | None = declare_setting(
        None, "FILE", "Replace the prompt templates from a TOML file.", _PROMPT, role=Role.INDIRECT
    )
    system: str | None = declare_setting(None, "TEXT", "A system prompt that replaces the benchmark's.", _PROMPT)
    collage: bool = declare_setting(False, None, "Combine a question's images into one lettered grid.", _PROMPT)
    max_pixels: Count | None = declare_setting(None, "N", "Downscale each image to at most N pixels.", _PROMPT)

    method: Literal["generate", "likelihood"] = declare_setting(
        "generate", None, "Generate a reply, or compare the likelihoods of the options.", GENERATION_SECTION
    )
    temperature: Amount = declare_setting(0.0, "T", "The sampling temperature; 0 is greedy.", GENERATION_SECTION)
    top_p: Annotated[float, Meta(gt=0, le=1)] = declare_setting(
        1.0, "P", "Sample from the likeliest tokens whose probabilities sum to P.", GENERATION_SECTION
    )
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] = declare_setting(
        0, "K", "Sample from the K likeliest tokens; 0 is no limit.", GENERATION_SECTION
    )
    min_p: Proportion = declare_setting(
        0.0, "P", "Exclude tokens below P times the highest probability.", GENERATION_SECTION
    )
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = declare_setting(
        0.0, "X", "Subtract X from the logits of tokens in the reply.", GENERATION_SECTION
    )
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e9)] = declare_setting(
        1.0, "X", "Above 1, penalize tokens that are in the prompt or the reply.", GENERATION_SECTION
    )
    stop: list[str] = declare_setting([], "TEXT", "End the reply before this text.", GENERATION_SECTION)

    def to_sampling_params(self) -> SamplingParams:
        values: dict[str, Any] = {name: getattr(self, name) for name in NEUTRAL_SAMPLING} | {"stop": tuple(self.stop)}
        return SamplingParams(self.max_tokens, self.temperature, self.seed if self.temperature else 0, **values)

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        if self.max_cost and self.price_in is None:
            raise SettingError("--max-cost needs both --price-in and --price-out, each per million tokens")
        if self.hint_text is not None and ANSWER_PLACEHOLDER not in self.hint_text:
            raise SettingError(f"--hint-text must contain {ANSWER_PLACEHOLDER}, the placeholder of the wrong answer")
        for text in self.stop:
            if not text:
                raise SettingError("--stop must not be an empty string, which would end every reply at its start")
            if text.encode(errors="replace").decode() != text:
                raise SettingError(f"--stop must be valid Unicode, not {text!r}")
        for name in ("top_p", "top_k", "min_p"):
            if self.temperature == 0 and getattr(self, name) != NEUTRAL_SAMPLING[name]:
                raise SettingError(f"{format_flag(name)} has no effect on greedy decoding; set --temperature above 0")
        return replace(super().resolve_values(explicit_names), hint=self.hint or self.hint_text is not None)
