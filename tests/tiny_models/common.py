"""Sizes and config builders that the model families share."""

from collections.abc import Callable
from typing import Any, NamedTuple

HIDDEN_SIZE = 64
HEAD_DIM = 16
ENCODER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


class TinyModelSpec(NamedTuple):
    config: Any
    processor: Any
    generation_settings: dict  # they override the tokenizer's BOS, EOS and padding ids
    adjust_weights: Callable | None = None  # called with the model after its weights are randomized


def make_text_config(tokenizer, **overrides) -> dict:
    """Return a language model's config, with two query heads per key-value head."""
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 2 * HIDDEN_SIZE,
        "num_hidden_layers": 2,
        "num_attention_heads": HIDDEN_SIZE // HEAD_DIM,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    } | overrides


def make_vision_config(image_size: int, patch_size: int = 8, **overrides) -> dict:
    return ENCODER_CONFIG | {"image_size": image_size, "patch_size": patch_size} | overrides


def make_square_size(side: int) -> dict:
    return {"height": side, "width": side}


def get_token_ids(tokenizer, **tokens: str) -> dict:
    """Map each keyword to its token's id: `image="<image>"` becomes `{"image_token_id": ...}`."""
    return {f"{name}_token_id": tokenizer.vocab[token] for name, token in tokens.items()}


def make_eos_config(tokenizer, *tokens: str) -> dict:
    return {"eos_token_id": [tokenizer.vocab[token] for token in tokens]}
