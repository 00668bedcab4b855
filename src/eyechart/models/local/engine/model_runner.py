"""Runs one step: the scheduler's chunks, packed without padding, through the model's own `forward`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eyechart.models.local.device import copy_to_device, is_on_one_device
from eyechart.models.local.engine.allocator import slice_extents
from eyechart.models.local.engine.attention import StepAttention, get_block_limits
from eyechart.models.local.engine.attention_kernels import supports_flash_attention
from eyechart.models.local.engine.attention_plan import (
    AttentionPlan,
    IntArray,
    MaskRule,
    build_attention_plan,
    pad_decode_plan,
)
from eyechart.models.local.engine.kv_cache import KVCache
from eyechart.models.local.engine.layer_operators import PACKED_ATTENTION, bind_layer_calls, mix_packed_tokens
from eyechart.models.local.engine.model_spec import AttentionSpec, ModelSpec
from eyechart.models.local.engine.patches import Patch, apply_patches, find_configs, patch_attention, patch_forward
from eyechart.models.local.engine.recurrent import StepRecurrence
from eyechart.models.local.engine.scheduler import Chunk


@dataclass(frozen=True)
class StepInputs:
    token_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], or [axes, 1, tokens]
    logit_indices: Tensor | list[int]  # a list is valid on whichever device the last layer runs
    attention: list[StepAttention]  # one for each distinct `AttentionSpec`
    recurrence: dict[torch.device, StepRecurrence]

    def get_tensors(self) -> list[Tensor]:
        layer_inputs: list[StepAttention | StepRecurrence] = [*self.attention, *self.recurrence.values()]
        return [self.token_ids, self.position_ids, *(tensor for step in layer_inputs for tensor in step.get_tensors())]


def can_use_flash_attention(layer: AttentionSpec) -> bool:
    return layer.softcap is None and supports_flash_attention(layer.device, layer.dtype, layer.head_dim)


class ModelRunner:
    def __init__(self, model: Any, spec: ModelSpec, *, uses_flash: bool) -> None:
        self.cache = KVCache(spec)
        self.compiled_patches: list[Patch] = []
        self._model = model
        self._spec = spec
        self._device = model.device
        self._is_on_one_device = is_on_one_device(model)
        self._uses_flash = {layer: uses_flash and can_use_flash_attention(layer) for layer in spec.attention_layers}
        self._spec_indices = [list(self._uses_flash).index(layer) for layer in spec.attention_layers]
        self._recurrent_forwards = [layer.module.forward for layer in spec.recurrent_layers]
        self._recurrent_devices = [next(iter(states.values())).device for states in self.cache.states]
        self._patches = [patch_attention(config, PACKED_ATTENTION) for config in find_configs(model.get_decoder())]
        self._patches += [patch_forward(layer.module, mix_packed_tokens) for layer in spec.recurrent_layers]

    def prepare_inputs(self, chunks: Sequence[Chunk], *, is_static: bool = False) -> StepInputs:
        """Build a step's tensors. With `is_static`, their shapes fall in a few buckets, as CUDA graphs need."""
        token_ids, positions, slots = _pack_tokens(chunks)
        chunk_ends = np.cumsum([chunk.end - chunk.start for chunk in chunks])
        logit_indices = chunk_ends[[chunk.needs_logits for chunk in chunks]] - 1
        is_decode = len(token_ids) == len(chunks)
        plans: dict[tuple[MaskRule, bool], AttentionPlan] = {}
        attention = []
        for layer, uses_flash in self._uses_flash.items():
            if (layer.rule, uses_flash) not in plans:
                plan = build_attention_plan(chunks, layer.rule, *get_block_limits(uses_flash, is_decode))
                if is_static:
                    plan = pad_decode_plan(plan, depth=math.ceil(plan.token_rows.shape[1] / 4) * 4)
                plans[layer.rule, uses_flash] = plan
            attention.append(StepAttention(plans[layer.rule, uses_flash], slots, layer, uses_flash, is_static))
        position_ids = copy_to_device(positions, self._device)
        return StepInputs(
            copy_to_device(token_ids[None], self._device),
            position_ids if len(positions) == 1 else position_ids[:, None],
            copy_to_device(logit_indices, self._device) if self._is_on_one_device else logit_indices.tolist(),
            attention,
            {device: StepRecurrence(chunks, device) for device in set(self._recurrent_devices)},
        )

    def run_forward(self, inputs: StepInputs, encoder_outputs: dict[str, Any] | None = None) -> Tensor:
        """Update the cache, and return the logits [rows, vocabulary] of the chunks that need them."""
        attention_calls = (
            partial(inputs.attention[spec_index], key_cache=key_cache, value_cache=value_cache)
            for spec_index, (key_cache, value_cache) in zip(self._spec_indices, self.cache.layers, strict=True)
        )
        recurrent_calls = (
            partial(
                inputs.recurrence[self._recurrent_devices[index]],
                spec=layer,
                forward=self._recurrent_forwards[index],
                states=self.cache.states[index],
            )
            for index, layer in enumerate(self._spec.recurrent_layers)
        )
        # torch.compile would build another graph for a dimension of size 1.
        patches = self._patches + self.compiled_patches if inputs.token_ids.shape[1] > 1 else self._patches
        with apply_patches(patches), bind_layer_calls(attention_calls, recurrent_calls):
            output = self._model(
                input_ids=inputs.token_ids,
                position_ids=inputs.position_ids,
                mm_encoder_outputs=encoder_outputs,
                use_cache=False,
                logits_to_keep=inputs.logit_indices,
            )
        logits: Tensor = output.logits[0]
        return logits


def _pack_tokens(chunks: Sequence[Chunk]) -> tuple[IntArray, IntArray, IntArray]:
    """Return the chunks' token ids, positions [axes, tokens] and KV slots."""
    token_ids: list[int] = []
    slots: list[int] = []
    positions = []
    position_offsets: list[int] = []
    for sequence, start, end, extents, *_ in chunks:
        prompt = sequence.prompt
        output_start = start - len(prompt.token_ids)
        if output_start < 0:
            token_ids += prompt.token_ids[start:end].tolist()
            positions.append(prompt.positions[:, start:end])
            position_offsets += [0] * (end - start)
        else:  # an output token's position continues from the prompt's last, on every axis
            token_ids += sequence.output_token_ids[output_start : output_start + end - start]
            positions += [prompt.positions[:, -1:]] * (end - start)
            position_offsets += range(output_start + 1, output_start + 1 + end - start)
        for first_slot, length in slice_extents(extents, start, end):
            slots += range(first_slot, first_slot + length)
    return np.array(token_ids), np.concatenate(positions, 1) + position_offsets, np.array(slots)
