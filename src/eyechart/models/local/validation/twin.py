"""A narrow float32 copy of a model's architecture, with random weights.

It has every layer and every structural setting of the model, so it shows a wrong mask or position at a tolerance
that 16-bit rounding would hide, whatever the model's size, dtype or quantization.
"""

import copy
import re
from typing import Any

import torch

from eyechart.compat.transformers import create_model_from_config

_MAX_PARAMETERS = 400_000_000
_MAX_SLIDING_WINDOW = 320  # longer than the usual image span, and short enough for a trial prompt to exceed
_WIDTH_PER_HEAD = 64  # where the config gives the head size apart from the width
_HEAD_COUNT_KEYS = ("num_attention_heads", "num_heads", "attention_heads")
_MAX_SIZES = {
    r"intermediate_size(_mlp)?$|ffn_dim$|^d_ff$": 32,
    r"^hidden_size_per_layer_input$": 4,
    r"^num_\w+_key_value_heads$|^linear_num_key_heads$": 1,
    r"^num_key_value_heads$|^linear_num_value_heads$": 2,
    r"^sliding_window$": _MAX_SLIDING_WINDOW,
}
_WIDTH_KEY = re.compile(r"(hidden_size|hidden_dim|embed_dim|projection_dim|output_dims?|proj_dims|output_size)$")


def build_twin(model: Any, seed: int = 0) -> Any:
    """Return the twin on the model's device. Raises an exception if the config cannot be narrowed."""
    config = narrow_config(model.config)
    with torch.device("meta"):
        parameter_count = sum(weight.numel() for weight in create_model_from_config(type(model), config).parameters())
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError(f"the narrowed model still has {parameter_count:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        twin = create_model_from_config(type(model), config, dtype=torch.float32)
        # The initial weights are too small, or zero, for an image or a position to show in the logits.
        for weight in twin.parameters():
            if weight.ndim > 1:
                weight.uniform_(-1, 1).mul_((3 / weight[0].numel()) ** 0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
        for module in twin.modules():
            # Attention that leaves its scaling to the query norm would be so sharp that it amplifies rounding errors.
            query_gain = getattr(getattr(module, "q_norm", None), "weight", None)
            if query_gain is not None and getattr(module, "scaling", None) == 1:
                query_gain.mul_(query_gain.numel() ** -0.5)
    twin.generation_config = copy.deepcopy(model.generation_config)
    return twin.to(model.device).eval()


def narrow_config(config: Any) -> Any:
    """Return a copy of `config` with one or two heads of the original size, and smaller widths to match."""
    settings = copy.deepcopy(config.to_dict())
    settings.pop("quantization_config", None)
    sections = _find_sections(settings)
    new_widths: dict[int, int] = {}
    # The language model goes last, so that its new width takes precedence if a tower has the same width.
    sections.sort(key=lambda section: "vocab_size" in section)
    width_keys = [_narrow_heads(section, new_widths) for section in sections]
    for section, width_key in zip(sections, width_keys, strict=True):
        section.pop("dtype", None)
        for key in section.keys() - {width_key}:
            section[key] = _narrow_value(str(key), section[key], new_widths)
    return type(config).from_dict(settings)


def _narrow_heads(section: dict[str, Any], new_widths: dict[int, int]) -> str | None:
    """Reduce a transformer's head counts and width, and record the width in `new_widths`. Returns the width's key."""
    head_key = next((key for key in _HEAD_COUNT_KEYS if isinstance(section.get(key), int)), None)
    width_key = next((key for key in ("embed_dim", "hidden_size") if isinstance(section.get(key), int)), None)
    if not head_key or not width_key:
        return None
    head_count, width = section[head_key], section[width_key]
    is_language_model = "vocab_size" in section
    width_per_head = width // head_count
    if is_language_model and section.get("head_dim"):
        width_per_head = min(width_per_head, _WIDTH_PER_HEAD)
    section[head_key] = min(head_count, 2 if is_language_model else 1)
    section[width_key] = new_widths[width] = section[head_key] * width_per_head
    if kv_head_count := section.get("num_key_value_heads"):
        section["num_key_value_heads"] = section[head_key] if kv_head_count == head_count else 1
    return width_key


def _narrow_value(key: str, value: Any, new_widths: dict[int, int]) -> Any:
    if isinstance(value, list):
        return [_narrow_value(key, item, new_widths) for item in value]
    if type(value) is not int or value <= 0:
        return value
    if limits := [size for pattern, size in _MAX_SIZES.items() if re.search(pattern, key)]:
        return min(value, *limits)
    return _scale_width(value, new_widths) if _WIDTH_KEY.search(key) else value


def _scale_width(width: int, new_widths: dict[int, int]) -> int:
    """Narrow a width that is one of the model's, or several of them concatenated."""
    divisor = max((old_width for old_width in new_widths if width % old_width == 0), default=None)
    return width if divisor is None else width // divisor * new_widths[divisor]


def _find_sections(settings: dict[str, Any]) -> list[dict[str, Any]]:
    nested = [section for value in settings.values() if isinstance(value, dict) for section in _find_sections(value)]
    return [settings, *nested]
