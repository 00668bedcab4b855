"""Reads a checkpoint's special tokens from its files, without importing transformers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from eyechart.models.local.checkpoint import Checkpoint
from eyechart.models.reasoning import REASONING_MARKERS


class _TokenizerFile(Struct):
    added_tokens: Any = None  # in tokenizer.json
    special_tokens: Any = None  # in Mistral's tekken.json


def find_special_markers(checkpoint: Checkpoint) -> list[str]:
    """Return the closing markers of reasoning that the checkpoint's tokenizer declares as special tokens."""
    declarations = []
    with suppress(OSError, msgspec.DecodeError):  # loading the model reports a corrupt file
        if path := checkpoint.find_file("tokenizer.json") or checkpoint.find_file("tekken.json"):
            tokenizer_file = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile)
            declarations += [tokenizer_file.added_tokens, tokenizer_file.special_tokens]
        if path := checkpoint.find_file("tokenizer_config.json"):
            config = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            declarations += [value for name, value in config.items() if "token" in name]
    return sorted(REASONING_MARKERS.keys() & set(_iter_special_tokens(declarations)))


def _iter_special_tokens(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_special_tokens(item)
    elif isinstance(value, dict) and value.get("special", True):
        yield from _iter_special_tokens(list(value.values()))
