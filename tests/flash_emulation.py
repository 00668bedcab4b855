"""torch's variable-length flash attention, emulated on a CPU from its documented arguments."""

import math

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from eyechart.models.local.engine import layer_operators, tower

FLASH_ATTENTION = torch.ops.aten._flash_attention_forward.default
# A dispatch mode intercepts the calls inside a custom operator only if it calls the implementation itself.
CUSTOM_OPERATORS = {
    torch.ops.eyechart.packed_attention.default: layer_operators._run_attention,
    torch.ops.eyechart.packed_recurrence.default: layer_operators._run_recurrence,
    torch.ops.eyechart.window_attention.default: tower._attend_in_windows,
}


class FlashEmulation(TorchDispatchMode):
    """Runs the operator on CPU tensors, checking its arguments by torch's schema and its results by torch's shapes."""

    def __init__(self, checks_shapes=True):
        super().__init__()
        self.call_count = 0
        self._checks_shapes = checks_shapes

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator in CUSTOM_OPERATORS:
            with self:
                return CUSTOM_OPERATORS[operator](*arguments)
        if operator is not FLASH_ATTENTION:
            return operator(*arguments, **keywords or {})
        self.call_count += 1
        results = compute_flash_attention(*arguments, **keywords)
        if self._checks_shapes:
            with FakeTensorMode() as mode:
                inputs = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, (arguments, keywords))
                expected = operator(*inputs[0], **inputs[1])[:2]
            assert [(item.shape, item.dtype) for item in results] == [(item.shape, item.dtype) for item in expected]
        unused_output = torch.empty(0)
        return *results, unused_output, unused_output, unused_output


def compute_flash_attention(
    query,
    key,
    value,
    query_offsets,
    key_offsets,
    max_queries,
    max_keys,
    dropout,
    is_causal,
    returns_mask,
    scale,
    window_size_left,
    window_size_right,
    seqused_k=None,
):
    key_lengths = key_offsets.diff() if seqused_k is None else seqused_k
    for tensor in (query_offsets, key_offsets, key_lengths):
        assert tensor.dtype == torch.int32
        assert tensor.is_contiguous()
    assert {tensor.stride(-1) for tensor in (query, key, value)} == {1}
    assert len(query_offsets) == len(key_offsets) == len(key_lengths) + 1
    assert query_offsets.diff().max() <= max_queries
    assert key_lengths.max() <= max_keys
    right_window = 0 if is_causal else window_size_right
    output = torch.full(query.shape, math.nan, dtype=query.dtype)  # the kernel does not write rows outside a block
    log_sum_exp = torch.full((query.shape[1], len(query)), math.nan)
    for start, end, key_start, key_length in zip(
        query_offsets, query_offsets[1:], key_offsets, key_lengths, strict=False
    ):
        group_size = query.shape[1] // key.shape[1]
        keys, values = (
            tensor[key_start:][:key_length].repeat_interleave(group_size, 1).float() for tensor in (key, value)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        # Masks align to the bottom right corner.
        distances = torch.arange(key_length) - (torch.arange(end - start) + key_length - (end - start))[:, None]
        if window_size_left >= 0:
            scores = scores.masked_fill(distances < -window_size_left, -math.inf)
        if right_window >= 0:
            scores = scores.masked_fill(distances > right_window, -math.inf)
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        log_sum_exp[:, start:end] = scores.logsumexp(-1)
    return output, log_sum_exp
