"""Patches that let a vision tower encode many images with few operator calls."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from eyechart.compat.torch import call_flash_attention, get_submodule_dict
from eyechart.compat.transformers import get_attention_implementation
from eyechart.models.local.engine.attention_kernels import supports_flash_attention
from eyechart.models.local.engine.layer_operators import define_operator
from eyechart.models.local.engine.patches import Patch, find_configs, patch_attention, patch_forward

# With "flash" in the name, a tower that packs its windows passes their offsets instead of looping over them.
_IMPLEMENTATIONS = {True: "eyechart_tower_flash", False: "eyechart_tower_flash_on_sdpa"}
_ALIGNMENT = 8  # cuBLAS uses its fastest 16-bit kernels only if both sides of a weight are multiples of this
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CHUNK_SIZE = 2**19  # elements, so that the temporary values stay in the processor's cache
_window_groups = WeakIdKeyDictionary()


def build_tower_patches(model: Any, *, uses_flash: bool) -> list[Patch]:
    decoder = model.get_decoder()
    decoder_modules = {*decoder.modules(), model.get_output_embeddings()}
    excluded_configs = [model.config, *find_configs(decoder)]
    configs = [config for config in find_configs(model) if not any(config is other for other in excluded_configs)]
    name = _IMPLEMENTATIONS[uses_flash]
    patches = [patch_attention(config, name) for config in configs if get_attention_implementation(config) == "sdpa"]
    for parent in model.modules():
        for child_name, child in parent.named_children():
            # A module with its own `forward` attribute has a device hook or another kernel.
            if child in decoder_modules or "forward" in vars(child):
                continue
            if type(child) is torch.nn.Conv3d and child.groups == 1 and child.padding == (0, 0, 0):
                patches.append(patch_forward(child, partial(_convolve_patches, child)))
            elif model.device.type == "cpu" and isinstance(child, GradientCheckpointingLayer):
                patches.append(patch_forward(child, partial(_call_with_contiguous_input, child.forward)))
            elif model.device.type == "cpu" and model.dtype == torch.float32 and type(child) is GELUTanh:
                patches.append(patch_forward(child, _compute_tanh_gelu))
            elif _is_unaligned(child):
                patches.append((get_submodule_dict(parent), child_name, AlignedLinear(child)))
    return patches


def _convolve_patches(layer: torch.nn.Conv3d, patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its entire input is a matrix product, which is many times faster."""
    if patches.shape[1:] != layer.weight.shape[1:]:
        return torch.nn.Conv3d.forward(layer, patches)
    return linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None, None]


def _call_with_contiguous_input(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Patch embeddings are often transposed, and residual additions would keep that layout through every block."""
    return forward(*(value.contiguous() for value in arguments[:1]), *arguments[1:], **options)


def _compute_tanh_gelu(inputs: Tensor) -> Tensor:
    """Overwrite `inputs` with their GELU, through 1 + tanh(u) = 2 sigmoid(2u): twice as fast as torch's CPU kernel."""
    inputs = inputs.contiguous()
    slope = inputs.new_tensor(_GELU_SLOPE)
    for values in inputs.view(-1).split(_GELU_CHUNK_SIZE):
        values *= torch.addcmul(slope, values, values, value=0.044715 * _GELU_SLOPE).mul_(values).sigmoid_()
    return inputs


def _is_unaligned(layer: torch.nn.Module) -> bool:
    if type(layer) is not torch.nn.Linear or type(layer.weight) is not torch.nn.Parameter:
        return False
    is_16_bit = layer.weight.is_cuda and layer.weight.dtype in (torch.float16, torch.bfloat16)
    return is_16_bit and any(size % _ALIGNMENT for size in layer.weight.shape)


class AlignedLinear(torch.nn.Module):
    """A linear layer whose weight is padded with zeros to aligned sizes."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.out_features = layer.out_features
        self._input_padding = -layer.in_features % _ALIGNMENT
        output_padding = -layer.out_features % _ALIGNMENT
        weight = pad(layer.weight, (0, self._input_padding, 0, output_padding))
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.bias = None
        if layer.bias is not None:
            self.bias = torch.nn.Parameter(pad(layer.bias, (0, output_padding)), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._input_padding:
            inputs = pad(inputs, (0, self._input_padding))
        return linear(inputs, self.weight, self.bias)[..., : self.out_features]


def _attend_in_windows(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int, scale: float, uses_flash: bool
) -> Tensor:
    """Attend within each run of tokens between two `offsets`, on [tokens, heads, dim] tensors."""
    offsets = offsets.to(query.device)
    if uses_flash and supports_flash_attention(query.device, query.dtype, query.shape[-1]):
        return call_flash_attention(query, key, value, offsets, offsets, max_length, scale)[0].contiguous()
    if offsets not in _window_groups:
        starts, lengths = offsets[:-1].long(), offsets.diff()
        _window_groups[offsets] = [
            starts[lengths == length, None] + torch.arange(length, device=query.device)
            for length in sorted(set(lengths.tolist()))
        ]
    output = query.new_empty(query.shape)
    for indices in _window_groups[offsets]:  # all windows of one length
        inputs = (tensor.index_select(0, indices.flatten()) for tensor in (query, key, value))
        queries, keys, values = (tensor.unflatten(0, indices.shape).transpose(1, 2) for tensor in inputs)
        result = scaled_dot_product_attention(queries, keys, values, scale=scale, enable_gqa=True)
        output.index_copy_(0, indices.flatten(), result.transpose(1, 2).flatten(0, 1))
    return output


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, uses_flash: bool, **options: Any
) -> Any:
    if options.get("cu_seq_lens_q") is None:
        return sdpa_attention_forward(module, query, key, value, *arguments, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    offsets, max_length = options["cu_seq_lens_q"], options["max_length_q"]
    return torch.ops.eyechart.window_attention(query, key, value, offsets, max_length, scale, uses_flash)[None], None


define_operator(
    "window_attention(Tensor query, Tensor key, Tensor value, Tensor offsets, SymInt max_length, float scale, "
    "bool uses_flash) -> Tensor",
    _attend_in_windows,
)
for _uses_flash, _name in _IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, partial(_attend, uses_flash=_uses_flash))
    AttentionMaskInterface.register(_name, sdpa_mask)
