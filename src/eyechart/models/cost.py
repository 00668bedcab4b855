"""The cost of replies, and `--max-cost`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from eyechart.cancellation import CancellationToken


@dataclass(frozen=True)
class Prices:
    """Per million tokens."""

    input: float
    output: float
    cached: float | None = None  # None means the input price
    currency: str = "USD"

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self | None:
        """Return the prices in `settings`, such as those of run.json, or None if it has none."""
        if settings.get("price_in") is None or settings.get("price_out") is None:
            return None
        currency = settings.get("currency") or cls.currency
        return cls(settings["price_in"], settings["price_out"], settings.get("price_cached"), currency)

    def compute_cost(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float:
        """`cached_tokens` is the part of `input_tokens` that the provider read from its prompt cache."""
        cached_price = self.input if self.cached is None else self.cached
        input_cost = (input_tokens - cached_tokens) * self.input + cached_tokens * cached_price
        return (input_cost + output_tokens * self.output) / 1e6


@dataclass
class CostLimit:
    """Sums the cost of a command's new replies, and sets `cancellation` when it reaches `max_cost`."""

    cancellation: CancellationToken
    max_cost: float | None = None
    total_cost: float = 0.0

    def add_cost(self, cost: float, *, has_token_counts: bool) -> None:
        self.total_cost += cost
        if self.max_cost is None or self.cancellation.reason is not None:
            return
        if self.total_cost >= self.max_cost:
            self.cancellation.reason = f"the cost reached --max-cost {self.max_cost:g}"
        elif not has_token_counts:
            self.cancellation.reason = "the model reports no token counts, so --max-cost cannot be enforced"
