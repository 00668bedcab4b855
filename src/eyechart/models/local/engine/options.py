"""The execution modes and optimizations that an engine uses. The self-check decides them."""

import os
from typing import Literal

from msgspec import Struct

from eyechart.errors import SettingError
from eyechart.types import Request

ENGINE_VERSION = 2  # increase it when a change to the engine or to its self-check outdates stored results
# Compilation is expected to take up to a minute, and to save about a quarter of the remaining time.
_MIN_SECONDS_TO_COMPILE = 240
_MIN_MEASURED_SECONDS = 10

# packed: continuous batching with shared prefixes. batched: padded batches of `generate`. plain: one request a call.
ExecutionMode = Literal["packed", "batched", "plain"]
PromptKind = Literal["no_image", "one_image", "several_images"]
Optimization = Literal["flash_attention", "cuda_graphs", "compilation", "onednn"]

PROMPT_KINDS: tuple[PromptKind, ...] = ("no_image", "one_image", "several_images")


class EngineOptions(Struct):
    modes: dict[PromptKind, ExecutionMode]
    optimizations: list[Optimization] = []
    mode_reasons: dict[PromptKind, str] = {}  # why a kind of prompt does not run in packed mode
    disabled: dict[str, str] = {}  # the reason for each optimization that was turned off

    @classmethod
    def from_mode(cls, mode: ExecutionMode, *optimizations: Optimization) -> EngineOptions:
        return cls(dict.fromkeys(PROMPT_KINDS, mode), list(optimizations))

    def disable(self, optimization: Optimization, reason: str) -> None:
        self.optimizations = [other for other in self.optimizations if other != optimization]
        self.disabled[optimization] = reason


def get_compile_policy() -> str:
    policy = os.environ.get("EYECHART_COMPILE", "").lower() or "auto"
    if policy not in ("auto", "always", "never"):
        raise SettingError(f"EYECHART_COMPILE must be auto, always or never, not {policy!r}")
    return policy


def should_compile(seconds: float, finished_count: int, pending_count: int, remaining_count: int) -> bool:
    """Whether `remaining_count` requests will take long enough, given that `finished_count` took `seconds`."""
    # While most of the work so far belongs to unfinished requests, the rate would be underestimated.
    if seconds < _MIN_MEASURED_SECONDS or finished_count < max(pending_count, 1):
        return False
    return remaining_count * seconds / finished_count >= _MIN_SECONDS_TO_COMPILE


def get_prompt_kind(request: Request) -> PromptKind:
    return PROMPT_KINDS[min(len(request.images), 2)]
