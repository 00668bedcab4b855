"""The validated settings of the search."""

import re
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, Self

from eyechart.config.synthesis import Level, SearchSettings
from eyechart.errors import SettingError, format_list
from eyechart.synthesis.prompts import ASPECTS, FOCUS_ALIASES, LEVELS, PROMPTS, TASKS

_REQUIRED_PLACEHOLDERS = {"{chain}", "{level}", "{candidates}", "{questions}"}


def make_default_levels(depth: int = len(LEVELS)) -> list[Level]:
    """A `depth` above 3 repeats the bridge level."""
    first, bridge, last = LEVELS
    rows = LEVELS[:depth] if depth <= len(LEVELS) else (first, *[bridge] * (depth - 2), last)
    return [Level(name=name, description=description, words=words) for name, description, words in rows]


class SearchConfig(SearchSettings):
    """`SearchSettings` with `levels`, `depth` and `focus` resolved. Levels count from 1; the root is level 0."""

    def resolve_values(self, explicit_names: Set[str] = frozenset()) -> Self:
        levels = (self.levels or make_default_levels(self.depth or len(LEVELS)))[: self.depth]
        depth = len(levels)
        if depth < (self.depth or 0):
            raise SettingError(f"--depth {self.depth}: `levels` has only {depth} entries")
        if self.budget < 2 * depth:
            raise SettingError(f"--budget {self.budget}: one chain of {depth} steps requires {2 * depth} calls")
        if (self.max_nodes or depth) < depth:
            raise SettingError(f"max_nodes {self.max_nodes}: one chain requires {depth} nodes")
        if self.medium > self.high or not max(self.multipliers):
            raise SettingError("`medium` must not be above `high`, and one of the `multipliers` must be above 0")
        _validate_prompts(self.prompts)
        return replace(self, levels=levels, depth=depth, focus=self.focus and _normalize_focus(self.focus))

    def get_sharing_limit(self, level: int) -> int:
        """Return how many selected chains may share one step of `level`."""
        if level == len(self.levels):
            return 1
        return self.levels[level - 1].chains or (2 if level == 1 else 1)

    def get_child_limit(self, level: int) -> int | None:
        return (self.levels[level - 1].max_children or self.max_children) if level else self.levels[0].max_nodes

    def get_answer_limit(self, level: int) -> int:
        """Return the character count at which an answer of `level` is too long."""
        return 10 * self.levels[level - 1].words

    def format_level(self, level: int) -> str:
        return f"{level}, {self.levels[level - 1].name}: {self.levels[level - 1].description}"

    def requires_options(self, split: str) -> bool:
        """`drop_blind` requires options in any answer format, since its check is multiple choice."""
        return self.drop_blind or self.answers == "choice" or (split == "test" and self.answers == "mixed")

    def get_fingerprint_fields(self) -> dict[str, Any]:
        """Return the settings that define steps and scores. Others may change on resuming."""
        return {
            "levels": [[level.name, level.description, level.words] for level in self.levels],
            **{name: getattr(self, name) for name in ("focus", "prompts", "seed", "acceptance", "floor")},
        }


def _normalize_focus(focus: str) -> str:
    name = "-".join(focus.lower().split())
    name = FOCUS_ALIASES.get(name, name)
    if name not in TASKS and name not in ASPECTS:
        raise SettingError(f"--focus {focus}: choose a task ({', '.join(TASKS)}) or an aspect ({', '.join(ASPECTS)})")
    return name


def _validate_prompts(prompts: Mapping[str, str]) -> None:
    for name, template in prompts.items():
        if name not in PROMPTS:
            raise SettingError(f"a key of `prompts` must be one of {', '.join(PROMPTS)}, not `{name}`")
        valid, used = (set(re.findall(r"\{\w+\}", text)) for text in (PROMPTS[name], template))
        if missing := sorted((valid & _REQUIRED_PLACEHOLDERS) - used):
            raise SettingError(f"prompt `{name}` must contain {format_list(missing)}")
        if unknown := sorted(used - valid):
            raise SettingError(f"prompt `{name}` has no placeholder {unknown[0]}, only {format_list(sorted(valid))}")
