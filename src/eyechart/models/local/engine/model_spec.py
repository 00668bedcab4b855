"""A language model's layer structure, observed in one short forward pass.

No model family is named: the masks that the model builds for six tokens show its rules.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import sdpa_mask

from eyechart.models.local.engine.attention_plan import MaskRule
from eyechart.models.local.engine.patches import apply_patches, find_configs, patch_attention

TOKEN_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids")
_PROBE = "eyechart_probe"
_PROBE_TOKEN_TYPES = [0, 0, 0, 1, 1, 1]
_PROBE_WINDOW = 2
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}


class UnsupportedModelError(Exception):
    """The packed executor cannot run this model. The message says why."""


@dataclass(frozen=True)
class AttentionSpec:
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    softcap: float | None
    rule: MaskRule
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class RecurrentSpec:
    module: Any  # mixes tokens through a convolution state, a recurrent state or both
    cache_layer: Any  # transformers' cache layer for it, with the states of one sequence


@dataclass(frozen=True)
class ModelSpec:
    attention_layers: list[AttentionSpec]  # in call order
    recurrent_layers: list[RecurrentSpec]

    @property
    def bidirectional_types(self) -> frozenset[int]:
        return frozenset().union(*(layer.rule.bidirectional_types for layer in self.attention_layers))


def probe_model(model: Any) -> ModelSpec:
    """Describe the model's layers. Raises UnsupportedModelError."""
    parameter_names = inspect.signature(model.forward).parameters
    if "mm_encoder_outputs" not in parameter_names or model.config.is_encoder_decoder:
        raise UnsupportedModelError("the model does not accept precomputed image features")
    decoder = model.get_decoder()
    text_config = model.config.get_text_config(decoder=True)
    sliding_window = getattr(text_config, "sliding_window", None)
    configs = find_configs(decoder)
    patches = [patch_attention(config, _PROBE) for config in configs]
    if sliding_window:
        patches += [(vars(config), "sliding_window", _PROBE_WINDOW) for config in configs]
    token_types = torch.tensor([_PROBE_TOKEN_TYPES], device=model.device)
    cache = DynamicCache(config=model.config)
    attention_layers: list[AttentionSpec] = []
    patches += [(_probe_state, "layers", attention_layers), (_probe_state, "window", sliding_window)]
    with apply_patches(patches):
        model(
            input_ids=torch.zeros_like(token_types),
            attention_mask=torch.ones_like(token_types),
            cache=cache,
            use_cache=True,
            logits_to_keep=[0],
            **{name: token_types for name in TOKEN_TYPE_NAMES if name in parameter_names},
        )
    recurrent_layers = [RecurrentSpec(module, cache.layers[module.layer_idx]) for module in _find_mixers(decoder)]
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers
    recurrent_indices = {layer.module.layer_idx for layer in recurrent_layers}
    other_types = [layer_type for index, layer_type in enumerate(layer_types) if index not in recurrent_indices]
    if unknown_types := sorted(set(other_types) - _ATTENTION_LAYER_TYPES):
        raise UnsupportedModelError(f"the model has layers of type {unknown_types[0]}")
    if len(attention_layers) < max(len(other_types), 1):
        raise UnsupportedModelError("the model does not use transformers' attention interface")
    return ModelSpec(attention_layers, recurrent_layers)


def get_position_limit(model: Any) -> float:
    """Return the sequence length up to which the rotary frequencies do not depend on the longest row of a batch."""
    config = model.config.get_text_config(decoder=True)
    parameters = getattr(config, "rope_parameters", None) or {}
    is_dynamic = parameters.get("rope_type") == "longrope"
    return parameters["original_max_position_embeddings"] if is_dynamic else math.inf


def _find_mixers(decoder: torch.nn.Module) -> list[Any]:
    """Return the recurrent modules: each has a short convolution and keeps its state in the cache."""
    return [
        module
        for module in decoder.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        and hasattr(module, "layer_idx")
        and "cache" in inspect.signature(module.forward).parameters
    ]


_probe_state: dict[str, Any] = {}


def _record_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _, head_count, token_count, head_dim = query.shape
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise UnsupportedModelError("the model has attention sinks or a position bias")
    if attention_mask is None or key.shape[2] != token_count or value.shape != key.shape:
        raise UnsupportedModelError("the model has cross-attention, or keys and values of different sizes")
    is_visible = attention_mask[0, 0].tolist()
    bidirectional_types = frozenset(_PROBE_TOKEN_TYPES[index] for index in (0, 3) if is_visible[index][index + 1])
    sliding_window = None if is_visible[5][0] else _probe_state["window"]
    window_limits_spans = not (sliding_window and (is_visible[2][0] or is_visible[5][3]))
    rule = MaskRule(sliding_window, bidirectional_types, window_limits_spans)
    scale = head_dim**-0.5 if scaling is None else scaling
    spec = AttentionSpec(head_count, key.shape[1], head_dim, scale, softcap, rule, key.dtype, key.device)
    _probe_state["layers"].append(spec)
    return torch.zeros_like(query).transpose(1, 2), None


def _build_dense_mask(**options: Any) -> Any:
    return sdpa_mask(**options | {"allow_is_causal_skip": False})


AttentionInterface.register(_PROBE, _record_attention)
AttentionMaskInterface.register(_PROBE, _build_dense_mask)
