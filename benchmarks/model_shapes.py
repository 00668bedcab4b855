"""Checkpoints with the shapes of real models and random weights. Nothing is downloaded.

    python benchmarks/model_shapes.py

prints each shape's parameter count beside that of the real model.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from harness import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from tiny_models import multimodal_rotary

LOGIT_STD = 4.0
RESIDUAL_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "attn.proj", "mlp.linear_fc2")


@dataclass(frozen=True)
class ModelShape:
    make_tiny_spec: Callable  # supplies the config class, the tokenizer and the processor
    text_config: dict = field(default_factory=dict)  # if empty, the tiny model's config is used
    vision_config: dict = field(default_factory=dict)
    real_parameter_count: int | None = None


def make_rope_parameters(theta, sections, **options):
    return {"rope_type": "default", "rope_theta": theta, "mrope_section": sections, **options}


QWEN2_5_VL_7B = ModelShape(
    multimodal_rotary.make_qwen2_5_vl_spec,
    {
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-6,
        "rope_parameters": make_rope_parameters(1e6, [16, 24, 24]),
    },
    {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    real_parameter_count=8_292_166_656,
)
QWEN3_VL_2B = ModelShape(
    multimodal_rotary.make_qwen3_vl_spec,
    {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": make_rope_parameters(5e6, [24, 20, 20], mrope_interleaved=True),
    },
    {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "patch_size": 16,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    real_parameter_count=2_127_532_032,
)
QWEN3_5_9B = ModelShape(
    multimodal_rotary.make_qwen3_5_spec,
    {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": make_rope_parameters(1e7, [11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25),
    },
    {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 4096,
        "patch_size": 16,
    },
    real_parameter_count=9_409_813_744,  # without the multi-token prediction layer, which transformers does not load
)
# The depths, vocabulary and image tokens of Qwen2.5-VL-7B at a width of 32: it makes the same operator calls.
NARROW = ModelShape(
    QWEN2_5_VL_7B.make_tiny_spec,
    QWEN2_5_VL_7B.text_config
    | {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"rope_parameters": make_rope_parameters(1e6, [2, 3, 3])},
    QWEN2_5_VL_7B.vision_config | {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32},
)
REAL_SHAPES = {"qwen2.5-vl-7b": QWEN2_5_VL_7B, "qwen3-vl-2b": QWEN3_VL_2B, "qwen3.5-9b": QWEN3_5_9B}
TINY_SHAPES = {f"tiny-{name}": ModelShape(shape.make_tiny_spec) for name, shape in REAL_SHAPES.items()}
SHAPES = REAL_SHAPES | TINY_SHAPES | {"narrow": NARROW}


def create_config_and_processor(shape):
    spec = shape.make_tiny_spec()
    config, processor = spec.config, spec.processor
    # One template for all shapes, without a reasoning block, so that their prompts have the same text.
    processor.chat_template = multimodal_rotary.make_qwen2_5_vl_spec().processor.chat_template
    if shape.text_config:
        token_ids = {name: value for name, value in config.to_dict().items() if name.endswith("_token_id")}
        config = type(config)(
            text_config=shape.text_config | {"bos_token_id": None, "eos_token_id": None},
            vision_config=dict(shape.vision_config),
            tie_word_embeddings=config.tie_word_embeddings,
            **token_ids,
        )
        processor.image_processor = transformers.Qwen2VLImageProcessor(patch_size=shape.vision_config["patch_size"])
    return config, processor


def ensure_checkpoint(name, parent_directory, device, dtype):
    """Return the directory of the shape's checkpoint, building it on `device` unless it is already there."""
    directory = parent_directory / name
    if directory.exists():
        return directory
    transformers.logging.disable_progress_bar()
    config, processor = create_config_and_processor(SHAPES[name])
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    initialize_weights(model)
    # No logit has this EOS id, so every reply reaches max_tokens.
    vocab_size = config.text_config.vocab_size
    pad_token_id = processor.tokenizer.pad_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=vocab_size, pad_token_id=pad_token_id)
    temporary_directory = parent_directory / f"{name}.partial"
    model.save_pretrained(temporary_directory)
    processor.save_pretrained(temporary_directory)
    extend_vocabulary(temporary_directory / "tokenizer.json", vocab_size)
    return temporary_directory.rename(directory)


@torch.no_grad()
def initialize_weights(model):
    """Keep the residual stream near unit variance, so that depth does not amplify bfloat16 rounding errors."""
    config = model.config.text_config
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv3d):
            gain = config.num_hidden_layers**-0.5 if name.endswith(RESIDUAL_PROJECTIONS) else 1.0
            module.weight.normal_(std=gain * module.weight[0].numel() ** -0.5)
    model.get_input_embeddings().weight.normal_()
    if model.config.tie_word_embeddings:
        gains = model.model.language_model.norm.weight
        gains.fill_(LOGIT_STD * config.hidden_size**-0.5)
        gains[::2] *= -1  # With positive gains, a tied head would repeat its input token.
    else:
        model.lm_head.weight *= LOGIT_STD


def extend_vocabulary(tokenizer_path, vocab_size):
    """Assign a word to each unused id, so that all replies decode to text. Prompts remain about 1 token per byte."""
    tokenizer = json.loads(tokenizer_path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"Ġw{token_id}": token_id for token_id in range(len(vocabulary), vocab_size)}
    tokenizer_path.write_text(json.dumps(tokenizer))


def main():
    print_header("Shape", "Parameters", "Real model")
    for name, shape in REAL_SHAPES.items():
        config, _ = create_config_and_processor(shape)
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(config)
        print_row(name, f"{model.num_parameters():,}", f"{shape.real_parameter_count:,}")


if __name__ == "__main__":
    main()
