"""Runs an `AttentionPlan` on a device: writes the step's keys and values to the cache, attends, and merges."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from eyechart.models.local.device import copy_to_device
from eyechart.models.local.engine.attention_kernels import FlashKernel, PortableKernel, choose_fold
from eyechart.models.local.engine.attention_plan import AttentionPlan, IntArray
from eyechart.models.local.engine.model_spec import AttentionSpec

MAX_DECODE_QUERIES = 16


def get_block_limits(uses_flash: bool, is_decode: bool) -> tuple[int, int]:
    """Return the maximum query count of an unmasked block and of a causal block."""
    if not uses_flash:
        return 256, 256  # these bound the size of the score matrix
    # The kernel's grid has tiles for the largest block in every block, so one large block would slow the call.
    return MAX_DECODE_QUERIES if is_decode else 64, 2**24


class StepAttention:
    """The attention of one step, shared by all layers with the same `AttentionSpec`."""

    def __init__(
        self, plan: AttentionPlan, slots: IntArray, spec: AttentionSpec, uses_flash: bool, is_static: bool = False
    ) -> None:
        """With `is_static`, no kernel argument depends on the plan's content, so a CUDA graph can replay the call."""
        self._scale = spec.scale
        device, head_count = spec.device, spec.head_count
        self._folds = [choose_fold(batch, head_count // spec.kv_head_count) for batch in plan.batches]
        self._kernels = [
            FlashKernel(batch, fold, device, MAX_DECODE_QUERIES if is_static else None)
            if uses_flash
            else PortableKernel(batch, fold, spec)
            for batch, fold in zip(plan.batches, self._folds, strict=True)
        ]
        self._query_indices = [copy_to_device(batch.query_indices, device) for batch in plan.batches]
        self._slots = copy_to_device(slots, device)
        self._is_padding = copy_to_device(plan.is_padding[:, None], device, np.bool_)
        # For each token, head and rank: an index into the kernels' results, flattened over rows and heads.
        row_folds = np.repeat(self._folds, [len(batch.query_indices) for batch in plan.batches])
        rows, folds = copy_to_device(np.stack([plan.token_rows, row_folds[plan.token_rows]])[:, :, None], device)
        heads = torch.arange(head_count, device=device)[:, None]
        self._merge_indices = rows * head_count + heads % folds * (head_count // folds) + heads // folds

    def get_tensors(self) -> list[Tensor]:
        """Return the tensors that describe this step, for copying into the inputs of a CUDA graph."""
        kernel_tensors = [kernel.metadata for kernel in self._kernels if isinstance(kernel, FlashKernel)]
        return [self._slots, self._merge_indices, self._is_padding, *self._query_indices, *kernel_tensors]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
        """Take [tokens, heads, dim] tensors and return the output in that layout."""
        key_cache.index_copy_(0, self._slots, key)
        value_cache.index_copy_(0, self._slots, value)
        results = []
        for kernel, fold, indices in zip(self._kernels, self._folds, self._query_indices, strict=True):
            folded = query.unflatten(1, (-1, fold)).transpose(1, 2).index_select(0, indices).flatten(0, 1)
            results += kernel(folded, key_cache, value_cache, self._scale)
        outputs = _concatenate([output.flatten(0, 1) for output, _ in results])
        log_sum_exps = _concatenate([log_sum_exp.flatten() for _, log_sum_exp in results])
        scores = log_sum_exps[self._merge_indices].masked_fill_(self._is_padding, -math.inf)
        weights = scores.softmax(-1).to(outputs.dtype).flatten(0, 1)
        # A weighted sum of gathered rows, in one pass over memory.
        merged = embedding_bag(self._merge_indices.flatten(0, 1), outputs, mode="sum", per_sample_weights=weights)
        return merged.view(query.shape)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
