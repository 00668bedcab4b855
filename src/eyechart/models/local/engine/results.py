"""Collects the replies and the statistics of both executors."""

import logging
from dataclasses import dataclass, field

from eyechart.errors import ModelError
from eyechart.models.base import ReplyBatch
from eyechart.models.local.engine.options import ExecutionMode
from eyechart.models.local.engine.request_state import RequestState, build_error_reply
from eyechart.types import ExecutionStatistics

logger = logging.getLogger(__name__)

_LARGE_IMAGE_TOKENS = 4000


@dataclass
class ResultCollector:
    token_limit_flag: str | None  # named in a warning about large images; None after it, or for no warning
    statistics: ExecutionStatistics = field(default_factory=ExecutionStatistics)
    _replies: ReplyBatch = field(default_factory=list)

    def add_reply(self, request_id: int, state: RequestState, mode: ExecutionMode, reused_token_count: int = 0) -> None:
        reply, statistics = state.build_reply(), self.statistics
        self._replies.append((request_id, reply))
        if reply.error is None:
            statistics.modes[mode] = statistics.modes.get(mode, 0) + 1
            statistics.prompt_tokens += reply.input_tokens
            statistics.reused_prompt_tokens += reused_token_count
            statistics.output_tokens += reply.output_tokens

    def add_error(self, request_id: int, error: Exception) -> None:
        """Record a request's failure. A ModelError concerns every request, so it is raised."""
        if isinstance(error, ModelError):
            raise error
        self._replies.append((request_id, build_error_reply(error)))

    def record_fallback(self, prompts: str, reason: str) -> None:
        """Record, and log once, why the requests that `prompts` describes do not run in packed mode."""
        label = f"packed mode for {prompts}"
        if label not in self.statistics.disabled:
            self.statistics.disabled[label] = reason
            logger.warning(
                "The engine runs %s through `generate`, without reuse of images or prefixes: %s.", prompts, reason
            )

    def take_replies(self) -> ReplyBatch:
        replies, self._replies = self._replies, []
        return replies

    def check_image_tokens(self, token_count: int) -> None:
        """Warn once if the images of one prompt take `token_count` tokens and that is unusually many."""
        if token_count >= _LARGE_IMAGE_TOKENS and self.token_limit_flag:
            logger.warning(
                "The images of one prompt take %s tokens, which is slow. %s limits an image's tokens, and changes "
                "what the model sees.",
                f"{token_count:,}",
                self.token_limit_flag,
            )
            self.token_limit_flag = None
