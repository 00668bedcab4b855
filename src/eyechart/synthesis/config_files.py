"""Reads config files: eyechart's TOML, and the `config.json` of VCU-Bridge."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from eyechart.config.synthesis import MAX_BUDGET, MAX_DEPTH
from eyechart.errors import InputError, format_list
from eyechart.files import read_json, read_toml
from eyechart.synthesis.config import SearchConfig, make_default_levels

logger = logging.getLogger(__name__)

_SETTING_NAMES = {
    "run.random_seed": "seed",
    "run.top_k_paths": "top_k",
    "client.generator_temperature_base": "temperature",
    "client.evaluator_temperature": "judge_temperature",
    "parallel.max_attempts_factor": "patience",
    "mcts.exploration_constant": "exploration",
    "tree.max_children": "max_children",
    "tree.max_total_nodes": "max_nodes",
    "tree.quality.acceptance_threshold": "acceptance",
    "tree.quality.thresholds.high": "high",
    "tree.quality.thresholds.medium": "medium",
    "tree.diversity.max_similarity": "max_similarity",
    "tree.pruning.min_reward": "prune_below",
    "tree.duplicate.question_similarity_threshold": "question_similarity",
    "tree.duplicate.answer_similarity_threshold": "answer_similarity",
}
_ENV_NAMES = {
    "client.openai.api_key": "OPENAI_API_KEY",
    **{f"client.gemini.{key}": f"GEMINI_{key.upper()}" for key in ("project_id", "location", "service_account_file")},
}
_ANSWER_FORMATS = {"qa": "mixed", "multiple_choice": "choice"}
_CALLS_PER_ITERATION = 6  # four expansions, judged in pairs
_DEFAULT_MODELS = {"openai": "gpt-6.1-sol", "gemini": "gemini-3.8-flash"}


def read_config(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the file's keywords for `eyechart.synthesize`, updated with `overrides`."""
    specs = SearchConfig.get_specs()
    is_toml = path.suffix.lower() == ".toml"
    keywords = read_toml(path) if is_toml else _VcuBridgeConfig(path, overrides).convert_to_keywords()
    unknown_keys = [key for key in keywords if key not in specs]
    if is_toml and unknown_keys:
        raise _make_error(path, f"`{unknown_keys[0]}` is not one of {', '.join(specs)}")
    try:
        msgspec.convert({key: value for key, value in keywords.items() if key in specs}, SearchConfig)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.", "")
        if not is_toml:
            for key, name in _SETTING_NAMES.items():
                message = message.replace(f"`{name}`", f"`{key}`")
        raise _make_error(path, message) from error
    return keywords | overrides


class _VcuBridgeConfig:
    """Each key is removed as it is converted; the remaining keys are logged."""

    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        self._path = path
        self._overrides = overrides
        self._values = dict(_flatten_section(read_json(path, dict[str, Any])))

    def convert_to_keywords(self) -> dict[str, Any]:
        keywords = {name: self._pop_value(key, name=name) for key, name in _SETTING_NAMES.items()}
        depth = self._overrides.get("depth") or self._pop_value("mcts.max_depth", int) or 3
        keywords |= self._convert_levels(depth) | self._convert_paths() | self._convert_model()
        if mode := self._pop_value("run.qa_mode", str, "answers"):
            keywords["answers"] = _ANSWER_FORMATS.get(mode.strip().lower())
            if not keywords["answers"]:
                raise _make_error(self._path, f"`run.qa_mode` must be {' or '.join(_ANSWER_FORMATS)}, not {mode!r}")
        factors = [self._pop_value(f"tree.quality.quality_multipliers.{band}") for band in ("high", "medium", "low")]
        if any(factor is not None for factor in factors):
            keywords["multipliers"] = [1 if factor is None else factor for factor in factors]
        if self._pop_value("tree.duplicate.enabled", bool) is False:
            keywords |= {"question_similarity": 1, "answer_similarity": 1}
        if iteration_count := self._pop_value("mcts.max_iterations", int, "budget"):
            # VCU-Bridge also stops at the tree's node limit.
            budget = min(iteration_count * _CALLS_PER_ITERATION, 2 * _get_int(keywords["max_nodes"], 80), MAX_BUDGET)
            keywords["budget"] = max(budget, 2 * _get_int(depth, 3))
            logger.info("%s: mcts.max_iterations sets a budget of %s calls per image.", self._path, keywords["budget"])
        if self._values:
            labels = [f"{key} (set {_ENV_NAMES[key]})" if key in _ENV_NAMES else key for key in self._values]
            logger.warning("%s: these keys have no effect here: %s.", self._path, format_list(labels, 100))
        return {name: value for name, value in keywords.items() if value is not None}

    def _pop_value(self, key: str, expected_type: Any = object, name: str | None = None) -> Any:
        """Remove and return the value of `key`. Return None if it is absent or the keyword `name` overrides it."""
        if name in self._overrides or key not in self._values:
            return None
        value = self._values.pop(key)
        if not isinstance(value, expected_type):
            raise _make_error(self._path, f"`{key}` cannot be a {type(value).__name__}")
        if expected_type is int and value < 1:
            raise _make_error(self._path, f"`{key}` must be at least 1, not {value}")
        return value

    def _convert_levels(self, depth: object) -> dict[str, Any]:
        if "levels" in self._overrides:
            return {}
        if not isinstance(depth, int) or not 1 <= depth <= MAX_DEPTH:
            return {"depth": depth}
        levels = msgspec.to_builtins(make_default_levels(depth))
        for number, level in enumerate(levels, start=1):
            level["max_nodes"] = self._pop_value(f"tree.levels.{number}.max_nodes", int)
            level["max_children"] = self._pop_value(f"tree.max_children.{number}", int) if number < depth else None
        return {"levels": levels}

    def _convert_paths(self) -> dict[str, Any]:
        keywords = {}
        if images := self._pop_value("io.image_path", str | list, "images"):
            keywords["images"] = [images] if isinstance(images, str) else list(map(str, images))
        if output := self._pop_value("io.output", str, "out"):
            keywords["out"] = output.removesuffix(".jsonl").removesuffix(".json")
        return keywords

    def _convert_model(self) -> dict[str, Any]:
        model = self._overrides.get("model")
        if provider := self._pop_value("client.provider", str, "model"):
            provider = "gemini" if provider.lower() == "gemini" else "openai"
            model = f"{provider}:{self._pop_value(f'client.{provider}.model', str) or _DEFAULT_MODELS[provider]}"
        elif model_name := self._pop_value("client.openai.model", str, "model"):
            model = f"openai:{model_name}"
        keywords = {"model": model}
        if isinstance(model, str) and model.startswith("openai:"):
            keywords["base_url"] = self._pop_value("client.openai.base_url", str, "base_url")
        return keywords | {"parallel": self._pop_value("client.max_concurrency", int, "parallel")}


def _make_error(path: Path, message: str) -> InputError:
    return InputError.from_location(path, None, message, "invalid_setting")


def _get_int(value: object, default: int) -> int:
    """A value of another type is rejected later."""
    return value if isinstance(value, int) else default


def _flatten_section(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flatten_section(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
