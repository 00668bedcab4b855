"""The settings of `eyechart.synthesize`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from eyechart.config.common import DATA_SECTION, OUTPUT_SECTION, ReportSettings, SeedSettings
from eyechart.config.fields import Proportion, declare_setting
from eyechart.config.model import ClientSettings, CostLimitSettings

MAX_BUDGET, MAX_DEPTH = 2000, 32
_SEARCH, _JUDGE = "Search", "Judge"
_Count = Annotated[int, Meta(ge=1, le=10_000)]
_BatchSize = Annotated[int, Meta(ge=1, le=16)]
_Weight = Annotated[float, Meta(ge=0, le=100)]


def _declare_key(default: Any, help: str) -> Any:
    """Declare a setting that is a keyword and a config key, but not a flag."""
    return declare_setting(default, None, help, has_flag=False)


class Level(Struct, kw_only=True, forbid_unknown_fields=True):
    """One level of the chains."""

    name: Annotated[str, Meta(min_length=1)]
    description: Annotated[str, Meta(min_length=1)]
    words: _Count = 50  # per answer; enforced as a limit of 10 characters per word
    chains: _Count | None = None  # selected chains that may share one of its steps; by default 2 at level 1, else 1
    max_nodes: _Count | None = None  # accepted steps at this level
    max_children: _Count | None = None  # accepted steps under one of its steps


class SearchSettings(SeedSettings):
    """The settings that a TOML config may contain and that synthesis.json records as `recipe`."""

    levels: Annotated[list[Level], Meta(max_length=MAX_DEPTH)] = _declare_key([], "The levels of a chain.")
    depth: Annotated[int, Meta(ge=1, le=MAX_DEPTH)] | None = declare_setting(
        None, "N", "Steps in a chain. Default: 3, or all of a config's levels.", _SEARCH
    )
    focus: str | None = declare_setting(None, "NAME", "implication, aesthetic, affective or an aspect of one.", _SEARCH)
    prompts: dict[str, str] = _declare_key({}, "Replacements of the prompt templates, by name.")
    top_k: Annotated[int, Meta(ge=1, le=200)] = declare_setting(10, "N", "Chains to select per image.", _SEARCH)

    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] = declare_setting(
        32, "N", "Maximum calls per image, excluding those that write or check options.", _SEARCH
    )
    siblings: _BatchSize = declare_setting(5, "N", "Maximum candidates generated in one call.", _SEARCH)
    judge_together: _BatchSize = _declare_key(2, "Maximum expansions that share one judge call.")
    nodes_at_once: _BatchSize = _declare_key(4, "Maximum expansions that await the judge at a time.")
    exploration: _Weight = _declare_key(0.1, "The exploration constant of UCB.")
    review_share: Proportion = _declare_key(0.2, "Proportion of the surplus calls that rejudge borderline steps.")
    temperature: _Weight = declare_setting(0.8, "T", "The generator's sampling temperature.", _SEARCH)
    judge_temperature: _Weight = _declare_key(0.2, "The judge's sampling temperature.")

    acceptance: Proportion = declare_setting(0.65, "SCORE", "The minimum mean of a step's three scores.", _SEARCH)
    floor: Proportion = _declare_key(0.5, "The minimum of each score, capped at `acceptance`.")
    high: Proportion = _declare_key(0.85, "The minimum mean reward of a high-quality parent.")
    medium: Proportion = _declare_key(0.6, "The minimum mean reward of a medium-quality parent.")
    multipliers: tuple[_Weight, _Weight, _Weight] = _declare_key(
        (1.0, 1.0, 0.6), "Relative candidate counts under high-, medium- and low-quality parents."
    )
    max_similarity: Proportion = _declare_key(0.85, "The maximum similarity to a sibling.")
    question_similarity: Proportion = _declare_key(0.85, "A duplicate step reaches this and `answer_similarity`.")
    answer_similarity: Proportion = _declare_key(0.85, "A duplicate step reaches this and `question_similarity`.")
    max_children: _Count | None = _declare_key(None, "Maximum accepted steps under one step.")
    max_nodes: _Count | None = _declare_key(None, "Maximum accepted steps in a tree.")
    prune_below: Proportion = _declare_key(0.5, "Prune steps below this mean reward, capped at `acceptance`.")
    patience: _Count = _declare_key(3, "Consecutive failed expansions that close a node, scaled by its quota.")

    answers: Literal["mixed", "free", "choice"] = declare_setting(
        "mixed", None, "The answer format; mixed has options in the benchmark only.", OUTPUT_SECTION
    )
    drop_blind: bool = declare_setting(False, None, "Drop steps that are answerable without the image.", OUTPUT_SECTION)
    test_share: Proportion = declare_setting(0.1, "SHARE", "Proportion of the images to hold out.", OUTPUT_SECTION)


class SynthesisSettings(CostLimitSettings, ClientSettings, ReportSettings, SearchSettings):
    """The model settings apply to the generator. `max_cost` covers both models."""

    exclude: list[str] = declare_setting(
        [], "BENCHMARK", "Exclude this benchmark's images and their near-duplicates.", DATA_SECTION
    )
    exclude_images: list[str] = declare_setting([], "[DATASET=]DIR", "The --images of that benchmark.", DATA_SECTION)
    allow_images: list[str] = declare_setting(
        [], "DIR", "Also accept images in DIR, outside a JSON list's directory.", DATA_SECTION
    )
    judge: Any = declare_setting(None, "NAME", "The model that scores the steps. Default: the generator.", _JUDGE)
    judge_settings: dict[str, Any] = declare_setting(
        {}, "KEY=VALUE", "A model setting of the judge, such as price_in=2.5.", _JUDGE, aliases=("--judge-setting",)
    )
