"""Separates reasoning whose markers are special tokens, which decoding to text would drop."""

from collections.abc import Sequence
from typing import Any

from eyechart.models.reasoning import REASONING_MARKERS

PROMPT_TAIL_LENGTH = 10  # a chat template opens reasoning within this many final tokens


class ReasoningTokens:
    def __init__(self, tokenizer: Any) -> None:
        added_tokens = tokenizer.added_tokens_decoder
        token_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        self._is_opening: dict[int, bool] = {}  # by the marker's token id
        for closing, opening in REASONING_MARKERS.items():
            if closing in token_ids and added_tokens[token_ids[closing]].special:
                self._is_opening[token_ids[closing]] = False
                if opening in token_ids:
                    self._is_opening[token_ids[opening]] = True

    def is_open_after(self, prompt_token_ids: Sequence[int]) -> bool:
        for token_id in reversed(prompt_token_ids[-PROMPT_TAIL_LENGTH:]):
            if token_id in self._is_opening:
                return self._is_opening[token_id]
        return False

    def split_tokens(self, token_ids: list[int], is_open: bool) -> tuple[list[int], list[int]]:
        """Return the tokens of the reasoning and those of the answer. `is_open` is the state after the prompt."""
        if not is_open and self._is_opening.keys().isdisjoint(token_ids):
            return [], token_ids
        reasoning_ids: list[int] = []
        answer_ids: list[int] = []
        has_marker = is_open
        for token_id in token_ids:
            if token_id not in self._is_opening:
                (reasoning_ids if is_open else answer_ids).append(token_id)
                continue
            is_open = self._is_opening[token_id]
            if not is_open and not has_marker:  # the model omitted the opening marker
                reasoning_ids, answer_ids = answer_ids, []
            has_marker = True
        return reasoning_ids, answer_ids
