"""Two kernels for a `BlockBatch`: flash attention on CUDA, and a portable one. Both read the cache in place.

They take folded queries [rows * fold, heads / fold, dim] and the cache's keys and values [slots, KV heads, dim]. They
return the output and the log-sum-exp of consecutive runs of those queries, in the queries' layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eyechart.compat.torch import call_cpu_attention, call_flash_attention
from eyechart.models.local.device import copy_to_device
from eyechart.models.local.engine.attention_plan import UNMASKED, BlockBatch
from eyechart.models.local.engine.kv_cache import SLOT_ALIGNMENT
from eyechart.models.local.engine.model_spec import AttentionSpec

_MAX_FLASH_HEAD_DIM = 256
_MAX_FOLDED_QUERIES = 16  # in an average block
# The query-key pairs, over all heads, that cost as much as one more call on a CPU and on other devices.
_CPU_CALL_COST, _ACCELERATOR_CALL_COST = 8000, 2_000_000
_MAX_ALIGNED_KEYS = 256  # up to this count, rounding the keys up to full vectors saves more than the mask costs
_MAX_JOINED_PAIRS = 2**21


def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and head_dim <= _MAX_FLASH_HEAD_DIM and head_dim % 8 == 0


def choose_fold(batch: BlockBatch, group_size: int) -> int:
    """Return how many query heads of one KV head act as separate queries, so that a small block reads a key once."""
    has_small_blocks = len(batch.query_indices) <= _MAX_FOLDED_QUERIES * len(batch.key_starts)
    return group_size if batch.window == UNMASKED and has_small_blocks else 1


class FlashKernel:
    """One kernel launch for the whole batch."""

    def __init__(self, batch: BlockBatch, fold: int, device: torch.device, max_queries: int | None) -> None:
        self._window = batch.window
        self._max_queries = (max_queries or int(np.diff(batch.query_offsets).max())) * fold
        key_starts = np.append(batch.key_starts, 0)  # the kernel requires an end offset, but reads `key_lengths`
        arrays = [batch.query_offsets * fold, key_starts, batch.key_lengths]
        self.metadata = copy_to_device(np.concatenate(arrays), device, np.int32)
        self._query_offsets, self._key_starts, self._key_lengths = self.metadata.split([len(array) for array in arrays])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> list[tuple[Tensor, Tensor]]:
        blocks = (self._query_offsets, self._key_starts, self._max_queries)
        return [call_flash_attention(query, key, value, *blocks, scale, self._window, self._key_lengths)]


@dataclass(frozen=True)
class _DenseCall:
    first_slot: int
    slot_count: int
    bias: Tensor | None  # [queries, slots]: 0 where a key is visible, and minus infinity elsewhere


class PortableKernel:
    """One dense attention for each block. Small blocks that are close in the cache share one, under a mask."""

    def __init__(self, batch: BlockBatch, fold: int, spec: AttentionSpec) -> None:
        device = spec.device
        self._softcap = spec.softcap
        self._uses_sdpa = device.type == "cpu" and spec.softcap is None  # only that SDPA kernel returns the log-sum-exp
        query_counts = np.diff(batch.query_offsets) * fold
        key_ends = batch.key_starts + batch.key_lengths
        # Each query attends to the slots from `lows` to `highs`.
        lows, highs = batch.key_starts.repeat(query_counts), key_ends.repeat(query_counts)
        diagonal = lows + np.arange(len(lows)) - batch.query_offsets[:-1].repeat(query_counts)
        left, right = batch.window
        lows = lows if left < 0 else np.maximum(lows, diagonal - left)
        highs = highs if right < 0 else np.minimum(highs, diagonal + right + 1)
        bounds = copy_to_device(np.stack([lows, highs])[..., None], device)
        self._query_counts: list[int] = []
        self._calls: list[_DenseCall] = []
        call_cost = _CPU_CALL_COST if device.type == "cpu" else _ACCELERATOR_CALL_COST
        call_cost //= spec.head_count // fold
        for first, end in _group_blocks(query_counts.tolist(), batch.key_starts.tolist(), key_ends.tolist(), call_cost):
            start_row, end_row = int(batch.query_offsets[first]) * fold, int(batch.query_offsets[end]) * fold
            first_slot, end_slot = int(batch.key_starts[first]), int(key_ends[first:end].max())
            bias = None
            if end - first > 1 or batch.window != UNMASKED or end_slot - first_slot <= _MAX_ALIGNED_KEYS:
                end_slot += (first_slot - end_slot) % SLOT_ALIGNMENT
                slots = torch.arange(first_slot, end_slot, device=device)
                is_hidden = (slots < bounds[0, start_row:end_row]) | (slots >= bounds[1, start_row:end_row])
                bias = torch.zeros_like(is_hidden, dtype=spec.dtype).masked_fill_(is_hidden, -math.inf)
            self._query_counts.append(end_row - start_row)
            self._calls.append(_DenseCall(first_slot, end_slot - first_slot, bias))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> list[tuple[Tensor, Tensor]]:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        attend = call_cpu_attention if self._uses_sdpa else self._attend_explicitly
        results = []
        for queries, call in zip(query.split_with_sizes(self._query_counts, 2), self._calls, strict=True):
            keys, values = (cache.narrow(2, call.first_slot, call.slot_count) for cache in (key, value))
            output, log_sum_exp = attend(queries, keys, values, scale, call.bias)
            results.append((output[0].transpose(0, 1), log_sum_exp[0].T))
        return results

    def _attend_explicitly(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Attention on [1, heads, tokens, dim] tensors, with scores in float32."""
        _, head_count, query_count, head_dim = query.shape
        grouped_shape = (1, key.shape[1], head_count // key.shape[1] * query_count)
        scores = query.reshape(*grouped_shape, head_dim).float() * scale @ key.float().mT
        scores = scores.view(1, head_count, query_count, -1)
        if self._softcap is not None:
            scores = scores.div_(self._softcap).tanh_().mul_(self._softcap)
        if bias is not None:
            scores += bias
        weights = scores.softmax(-1).to(value.dtype).view(*grouped_shape, -1)
        return (weights @ value).view(query.shape), scores.logsumexp(-1)


def _group_blocks(
    query_counts: list[int], key_starts: list[int], key_ends: list[int], call_cost: int
) -> Iterator[tuple[int, int]]:
    """Yield ranges of blocks. A block joins its predecessors if that wastes fewer pairs than a call costs."""
    first = 0
    row_count, end_slot = query_counts[0], key_ends[0]
    for index in range(1, len(query_counts)):
        separate_pairs = row_count * (end_slot - key_starts[first])
        separate_pairs += query_counts[index] * (key_ends[index] - key_starts[index])
        row_count += query_counts[index]
        end_slot = max(end_slot, key_ends[index])
        if row_count * (end_slot - key_starts[first]) > min(separate_pairs + call_cost, _MAX_JOINED_PAIRS):
            yield first, index
            first = index
            row_count, end_slot = query_counts[index], key_ends[index]
    yield first, len(query_counts)
