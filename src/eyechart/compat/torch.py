"""Private APIs of torch. They are resolved on use, so a missing one fails only the optimization that needs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MAX_FLASH_KEYS = 2**24  # any upper bound is valid, and a constant one keeps CUDA graphs valid


def call_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    max_queries: int,
    scale: float,
    window: tuple[int, int] = (-1, -1),
    key_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp of variable-length attention. `key_lengths` allows unsorted `key_starts`."""
    left, right = window
    tensors = (query, key, value, query_offsets, key_starts)
    output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
        *tensors,
        max(max_queries, 2),  # at 1 the kernel assumes exactly one query in each block
        max_queries if key_lengths is None else _MAX_FLASH_KEYS,
        0.0,  # dropout_p
        right == 0 and left < 0,  # is_causal
        False,  # return_debug_mask
        scale=scale,
        window_size_left=left,
        window_size_right=right,
        seqused_k=key_lengths,
    )
    return output, log_sum_exp.T


def call_cpu_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Any:
    """Return the output and log-sum-exp of attention on [batch, heads, tokens, dim] tensors."""
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return operator(query, key, value, attn_mask=bias, scale=scale)


def pack_onednn_weight(weight: Tensor, batch_size: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, batch_size)  # type: ignore[no-any-return]


def apply_onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Return `inputs @ weight.T + bias`, without a gradient. `weight` is packed or contiguous."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def get_submodule_dict(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def call_with_recompile_limit(limit: int, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    original_limit = torch._dynamo.config.recompile_limit
    torch._dynamo.config.recompile_limit = limit
    try:
        return function(*arguments, **options)
    finally:
        torch._dynamo.config.recompile_limit = original_limit
