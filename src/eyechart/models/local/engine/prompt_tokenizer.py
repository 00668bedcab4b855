"""Tokenizes requests. The text up to a prompt's last image goes through the processor once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eyechart.compat.transformers import compute_position_ids
from eyechart.models.local.engine.encoder_runner import ImageFeatures
from eyechart.models.local.engine.model_spec import TOKEN_TYPE_NAMES
from eyechart.models.local.engine.prompt import Span, TokenizedPrompt, compute_prefix_keys, find_spans
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Request

_MAX_CACHED_HEADS = 32  # the requests on one image are adjacent


@dataclass(frozen=True)
class _PromptHead:
    """A prompt up to its last image token, and one position further."""

    prompt: TokenizedPrompt
    length: int

    def append_tokens(self, token_ids: list[int]) -> TokenizedPrompt:
        prompt, length = self.prompt, self.length
        positions = prompt.positions[:, length, None] + np.arange(len(token_ids))
        return TokenizedPrompt(
            np.concatenate([prompt.token_ids[:length], token_ids]),
            np.concatenate([prompt.positions[:, :length], positions], 1),
            np.concatenate([prompt.prefix_keys[:length], token_ids]),
            prompt.image_token_indices,
            prompt.spans,
        )


class PromptTokenizer:
    def __init__(self, model: Any, processor: InputProcessor, bidirectional_types: frozenset[int]) -> None:
        self._model = model
        self._processor = processor
        self._bidirectional_types = bidirectional_types
        self._image_token_id: int = model.config.image_token_id
        self._heads: dict[tuple[str, ...], _PromptHead] = {}

    def tokenize_request(self, request: Request, images: Sequence[ImageFeatures]) -> TokenizedPrompt:
        split = self._split_at_last_image(request, images)
        if split is None:
            return self._run_processor(request, images)
        head_key, tail_ids = split
        if head_key in self._heads:
            return self._heads[head_key].append_tokens(tail_ids)
        prompt = self._run_processor(request, images)
        head = _PromptHead(prompt, int(prompt.image_token_indices[-1]) + 1)
        # The head is reused only if it reproduces the processor's result for this request.
        if head.length < len(prompt) and _are_equal(head.append_tokens(tail_ids), prompt):
            if len(self._heads) >= _MAX_CACHED_HEADS:
                del self._heads[next(iter(self._heads))]
            self._heads[head_key] = head
        return prompt

    def _split_at_last_image(
        self, request: Request, images: Sequence[ImageFeatures]
    ) -> tuple[tuple[str, ...], list[int]] | None:
        """Return a key for the prompt up to its last image token, and the token ids after that token."""
        template_token, tokenizer = self._processor.image_token, self._processor.tokenizer
        text = self._processor.render_text(request.turns) if images and template_token else None
        if not text or not template_token:
            return None
        head_text, template_match, tail_text = text.rpartition(template_token)
        image_token = tokenizer.convert_ids_to_tokens(self._image_token_id) or template_token
        _, placeholder_match, placeholder_end = images[-1].layout.placeholder.rpartition(image_token)
        if not (template_match and placeholder_match):
            return None
        # Tokenization restarts after a special token, so the tail's tokens do not depend on the head.
        token_ids = tokenizer.encode(image_token + placeholder_end + tail_text, add_special_tokens=False)
        return ((head_text, *(image.digest for image in images)), token_ids[1:]) if token_ids[1:] else None

    def _run_processor(self, request: Request, images: Sequence[ImageFeatures]) -> TokenizedPrompt:
        inputs = self._processor.process_text(request.turns, [image.layout for image in images])
        token_ids = inputs["input_ids"].numpy()[0]
        image_token_indices = np.flatnonzero(token_ids == self._image_token_id)
        spans: tuple[Span, ...] = ()
        for name in inputs.keys() & TOKEN_TYPE_NAMES if self._bidirectional_types else ():
            spans = find_spans(inputs[name].numpy()[0], self._bidirectional_types)
        image_sizes = [(image.digest, image.token_count) for image in images]
        prefix_keys = compute_prefix_keys(token_ids, image_token_indices, image_sizes, spans)
        positions = compute_positions(self._model, inputs)
        return TokenizedPrompt(token_ids, positions, prefix_keys, image_token_indices, spans)


def compute_positions(model: Any, inputs: dict[str, Any]) -> Any:
    """Return [axes, tokens]. By default, a model with 3-D positions would use the offsets of another image."""
    # One prompt has no padding, and without a mask the model takes a faster code path.
    positions = compute_position_ids(model, {name: value for name, value in inputs.items() if name != "attention_mask"})
    return positions.numpy().reshape(-1, positions.shape[-1])


def _are_equal(left: TokenizedPrompt, right: TokenizedPrompt) -> bool:
    return np.array_equal(left.prefix_keys, right.prefix_keys) and np.array_equal(left.positions, right.positions)
