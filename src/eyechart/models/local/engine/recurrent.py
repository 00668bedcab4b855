"""Runs recurrent layers on packed tokens, through their own `forward`.

A recurrent module takes a rectangular batch, and padding would change its state. So a step's chunks are split into
rounds: each round advances some of the chunks by the same number of tokens.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from eyechart.models.local.device import copy_to_device
from eyechart.models.local.engine.attention_plan import IntArray
from eyechart.models.local.engine.kv_cache import StateName
from eyechart.models.local.engine.model_spec import RecurrentSpec
from eyechart.models.local.engine.scheduler import Chunk


def plan_rounds(chunks: Sequence[Chunk]) -> list[tuple[IntArray, IntArray, IntArray]]:
    """Return each round's token indices [rows, length], source state slots and target state slots."""
    remaining_lengths = np.array([chunk.end - chunk.start for chunk in chunks])
    next_indices = remaining_lengths.cumsum() - remaining_lengths
    sources = np.array([chunk.source_state for chunk in chunks])
    targets = np.array([chunk.target_state for chunk in chunks])
    rounds = []
    while remaining_lengths.any():
        # Choose the length that advances the most tokens. Single tokens go last, together with the decoding rows.
        lengths = np.sort(remaining_lengths[remaining_lengths >= min(int(remaining_lengths.max()), 2)])[::-1]
        length = lengths[(lengths * np.arange(1, len(lengths) + 1)).argmax()]
        rows = np.flatnonzero(remaining_lengths >= length)
        rounds.append((next_indices[rows, None] + np.arange(length), sources[rows], targets[rows]))
        sources[rows] = targets[rows]
        next_indices[rows] += length
        remaining_lengths[rows] -= length
    return rounds


class StepRecurrence:
    """The rounds of one step, shared by all recurrent layers on one device."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._rounds = [[copy_to_device(array, device) for array in arrays] for arrays in plan_rounds(chunks)]

    def get_tensors(self) -> list[Tensor]:
        """Return the tensors that describe this step, for copying into the inputs of a CUDA graph."""
        return [tensor for tensors in self._rounds for tensor in tensors]

    def __call__(
        self, hidden_states: Tensor, spec: RecurrentSpec, forward: Callable[..., Any], states: dict[StateName, Tensor]
    ) -> Tensor:
        """Apply `forward`, the original method of `spec.module`, to [tokens, width] and update `states`."""
        output = torch.empty_like(hidden_states)
        for token_indices, source_slots, target_slots in self._rounds:
            cache_layer = copy.copy(spec.cache_layer)
            cache_layer.conv_states = dict(cache_layer.conv_states)
            cache_layer.recurrent_states = dict(cache_layer.recurrent_states)
            for (attribute, index), pool in states.items():
                getattr(cache_layer, attribute)[index] = pool.index_select(0, source_slots)
            cache = Cache(layers=[cache_layer] * (spec.module.layer_idx + 1))
            result = forward(hidden_states[token_indices], cache=cache)
            output.index_copy_(0, token_indices.flatten(), result.flatten(0, 1).to(output))
            for (attribute, index), pool in states.items():
                pool.index_copy_(0, target_slots, getattr(cache_layer, attribute)[index])
        return output
