"""JSON schemas as token masks, through llguidance."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
from torch import Tensor

from eyechart.models.local.device import copy_to_device

# Free whitespace lets a small model fill its entire reply with it.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Tracks which tokens may follow in one reply."""

    def __init__(self, schema: str, tokenizer: Any, eos_token_ids: tuple[int, ...]) -> None:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
        self._matcher = llguidance.LLMatcher(_build_vocabulary(tokenizer, eos_token_ids), grammar, log_level=0)

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"the reply's JSON schema cannot be enforced: {self._matcher.get_error()}"

    def accept_token(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def compute_bitmask(self) -> bytes:
        """Return one bit for each token id, least significant first: 1 if the token is allowed."""
        return self._matcher.compute_bitmask()


def mask_logits(logits: Tensor, grammars: Sequence[Grammar | None]) -> None:
    """Set the logits of the tokens that each row's grammar forbids to minus infinity, in place."""
    if not any(grammars):
        return
    bitmasks = np.full((len(grammars), math.ceil(logits.shape[1] / 8)), 0xFF, np.uint8)
    for bitmask, grammar in zip(bitmasks, grammars, strict=True):
        if grammar:
            allowed = np.frombuffer(grammar.compute_bitmask(), np.uint8)[: len(bitmask)]
            bitmask[: len(allowed)] = allowed
            bitmask[len(allowed) :] = 0  # the model's vocabulary is padded beyond the tokenizer's
    bit_values = copy_to_device(1 << np.arange(8), logits.device, np.uint8)
    bits = copy_to_device(bitmasks, logits.device, np.uint8)[..., None] & bit_values
    logits.masked_fill_(torch.logical_not(bits).flatten(1)[:, : logits.shape[1]], -math.inf)


@lru_cache(maxsize=2)
def _build_vocabulary(tokenizer: Any, eos_token_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(eos_token_ids))
