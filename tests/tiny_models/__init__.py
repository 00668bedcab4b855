"""Tiny random checkpoints of each model family, built from config classes with no download.

Each preserves the properties of the real model that an engine can mishandle: special tokens, the layout of image
placeholders, BOS insertion, rotary sections, grouped key-value heads, dynamic resolution and the generation config.
"""

from pathlib import Path

import torch
from transformers import AutoModelForMultimodalLM, GenerationConfig

from tiny_models import families, gemma, multimodal_rotary

SPEC_FACTORIES = {
    "qwen2_5_vl": multimodal_rotary.make_qwen2_5_vl_spec,
    "qwen3_vl": multimodal_rotary.make_qwen3_vl_spec,
    "qwen3_vl_moe": multimodal_rotary.make_qwen3_vl_moe_spec,
    "qwen3_5": multimodal_rotary.make_qwen3_5_spec,
    "glm46v": multimodal_rotary.make_glm46v_spec,
    "gemma3": gemma.make_gemma3_spec,
    "gemma4": gemma.make_gemma4_spec,
    "paligemma": gemma.make_paligemma_spec,
    "internvl": families.make_internvl_spec,
    "llava": families.make_llava_spec,
    "llava_next": families.make_llava_next_spec,
    "llava_onevision": families.make_llava_onevision_spec,
    "mistral3": families.make_mistral3_spec,
    "mllama": families.make_mllama_spec,
    "phi4_multimodal": families.make_phi4_multimodal_spec,
    "deepseek_vl": families.make_deepseek_vl_spec,
    "blip2": families.make_blip2_spec,
    "smolvlm": families.make_smolvlm_spec,
}
FAMILIES = tuple(SPEC_FACTORIES)


def build_checkpoint(family: str, directory: Path, seed: int = 0) -> Path:
    """Save the family's float32 model and its processor in `directory`. The weights depend only on `seed`.

    `AutoModelForMultimodalLM` loads every family, and `AutoModelForImageTextToText` all except Phi-4.
    """
    spec = SPEC_FACTORIES[family]()
    tokenizer = spec.processor.tokenizer
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForMultimodalLM.from_config(spec.config, dtype=torch.float32)
        _randomize_weights(model)
        if spec.adjust_weights:
            spec.adjust_weights(model)
        token_ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        model.generation_config = GenerationConfig(**token_ids | spec.generation_settings)
        _suppress_unprintable_tokens(model, tokenizer)
    model.save_pretrained(directory)
    spec.processor.save_pretrained(directory)
    return directory


def _randomize_weights(model):
    """The default initial weights are too small, or zero, for an image or a position to affect the logits."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            fan_in = weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(std=fan_in**-0.5)
            continue
        weight.add_(0.1 * torch.randn_like(weight))
        if name.endswith("norm.weight"):
            # Alternate gains of about +1 and -1. Otherwise a head tied to the embeddings would repeat its input token.
            weight[::2] -= 2
        elif name.endswith("A_log"):
            weight -= 7  # a slow decay, so that a recurrent state still holds the image when the prompt ends


def _suppress_unprintable_tokens(model, tokenizer):
    """Invalid bytes and special tokens decode to identical text, which would hide differences between replies."""
    output_weight = model.get_output_embeddings().weight
    eos_token_ids = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    for token_id in range(len(output_weight)):
        text = tokenizer.decode([token_id], skip_special_tokens=True)
        is_printable = bool(text) and text.isascii() and text.replace("\n", " ").isprintable()
        if not is_printable and token_id not in eos_token_ids:
            output_weight[token_id] *= 0.25
