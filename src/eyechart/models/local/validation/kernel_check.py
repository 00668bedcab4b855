"""Compares flash attention with the portable kernel in float32, on random inputs of the model's head sizes.

This is far more sensitive to a wrong mask than a full model's 16-bit logits are.
"""

from dataclasses import replace

import numpy as np
import torch

from eyechart.models.local.engine.attention import StepAttention, get_block_limits
from eyechart.models.local.engine.attention_plan import MaskRule, build_attention_plan
from eyechart.models.local.engine.model_spec import AttentionSpec
from eyechart.models.local.engine.prompt import Span, TokenizedPrompt
from eyechart.models.local.engine.scheduler import Chunk, ScheduledSequence

_MAX_ROUNDING_ERRORS = 4
_TRIAL_WINDOW = 48


def check_flash_kernel(layer: AttentionSpec) -> str | None:
    """Return an error message if flash attention is incorrect for `layer`, or None."""
    window = _TRIAL_WINDOW if layer.rule.sliding_window else None
    layer = replace(layer, rule=MaskRule(window, frozenset({1})), scale=layer.head_dim**-0.5)
    token_ids = np.zeros(0, np.int64)
    sequence = ScheduledSequence(TokenizedPrompt(token_ids, token_ids, token_ids, token_ids, (Span(40, 60, 1),)), [], 1)
    shared_extent = (500, 30)
    chunks = [
        Chunk(sequence, 30, 180, [shared_extent, (200, 100), (20, 50)], None, None, True),
        Chunk(sequence, 36, 37, [shared_extent, (400, 20)], None, None, True),
        Chunk(sequence, 99, 100, [shared_extent, (100, 80)], None, None, True),
    ]
    slots = np.array([*range(200, 300), *range(20, 70), 406, 169])
    generator = torch.Generator().manual_seed(0)
    query_shape = (len(slots), layer.head_count, layer.head_dim)
    key_shape = (len(slots), layer.kv_head_count, layer.head_dim)
    cache_shape = (600, layer.kv_head_count, layer.head_dim)
    shapes = (query_shape, key_shape, key_shape, cache_shape, cache_shape)
    inputs = [torch.randn(shape, generator=generator).to(layer.device, layer.dtype) for shape in shapes]
    outputs = []
    for uses_flash, dtype in ((False, torch.float32), (True, layer.dtype)):
        plan = build_attention_plan(chunks, layer.rule, *get_block_limits(uses_flash, is_decode=False))
        attention = StepAttention(plan, slots, replace(layer, dtype=dtype), uses_flash)
        outputs.append(attention(*(tensor.to(dtype) for tensor in inputs)).float().flatten(1))
    expected, actual = outputs
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if error <= _MAX_ROUNDING_ERRORS * torch.finfo(layer.dtype).eps:
        return None
    return f"the attention output differs by {error:.2%}"
