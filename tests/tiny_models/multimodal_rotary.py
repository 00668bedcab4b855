"""Families whose positions have time, height and width axes. An image takes up to 24 tokens, depending on size."""

import transformers

from tiny_models.common import HEAD_DIM, HIDDEN_SIZE, TinyModelSpec, get_token_ids, make_eos_config, make_text_config
from tiny_models.text import build_chat_template, build_chatml_template, build_tokenizer

VISION_CONFIG = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": HIDDEN_SIZE}
QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
QWEN_IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_SAMPLING_SETTINGS = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def _make_rope_parameters(sections, **options):
    # A low base, so that the last section still rotates within a short prompt.
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **options}


def _make_pixel_limits(patch_size, frame_count=1):
    pixels_per_token = frame_count * (2 * patch_size) ** 2
    return {
        "patch_size": patch_size,
        "size": {"shortest_edge": 4 * pixels_per_token, "longest_edge": 24 * pixels_per_token},
    }


def _make_qwen_spec(config_class, processor_class, video_processor, template, text_config, vision_config, **options):
    special_tokens = " ".join(["<|im_start|>", *QWEN_TOKENS.values()])
    tokenizer = build_tokenizer(special_tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_tokens(["<think>", "</think>"])  # not special, so decoding keeps them
    config = config_class(
        text_config=make_text_config(tokenizer, **text_config),
        vision_config=VISION_CONFIG | vision_config,
        **get_token_ids(tokenizer, **QWEN_TOKENS),
        **options,
    )
    image_processor = transformers.Qwen2VLImageProcessor(**_make_pixel_limits(vision_config["patch_size"]))
    processor = processor_class(image_processor, tokenizer, video_processor, chat_template=template)
    return TinyModelSpec(
        config, processor, QWEN_SAMPLING_SETTINGS | make_eos_config(tokenizer, "<|im_end|>", "<|endoftext|>")
    )


def make_qwen2_5_vl_spec():
    return _make_qwen_spec(
        transformers.Qwen2_5_VLConfig,
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor(),
        build_chatml_template(image=QWEN_IMAGE_PLACEHOLDER, default_system="Be helpful."),
        text_config={"rope_parameters": _make_rope_parameters([2, 3, 3])},
        vision_config={"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [2]},
    )


def _make_qwen3_spec(config_class, text_config, vision_config, **options):
    template = build_chatml_template(
        image=QWEN_IMAGE_PLACEHOLDER, thinking="<think>\n", no_thinking="<think>\n\n</think>\n\n"
    )
    vision_config = {"patch_size": 16, "num_position_embeddings": 16} | vision_config
    return _make_qwen_spec(
        config_class,
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor(),
        template,
        text_config=text_config,
        vision_config=vision_config,
        **options,
    )


def make_qwen3_vl_spec():
    rope_parameters = _make_rope_parameters([4, 2, 2], mrope_interleaved=True)
    text_config = {"num_hidden_layers": 3, "head_dim": HEAD_DIM, "rope_parameters": rope_parameters}
    return _make_qwen3_spec(
        transformers.Qwen3VLConfig, text_config, {"deepstack_visual_indexes": [0, 1]}, tie_word_embeddings=True
    )


def make_qwen3_vl_moe_spec():
    """Each token is routed to 2 of 8 experts, in all layers but the dense layer 1."""
    text_config = {
        "num_hidden_layers": 3,
        "head_dim": HEAD_DIM,
        "rope_parameters": _make_rope_parameters([4, 2, 2], mrope_interleaved=True),
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [1],
        "tie_word_embeddings": False,
    }
    return _make_qwen3_spec(transformers.Qwen3VLMoeConfig, text_config, {"deepstack_visual_indexes": [0, 1]})


def make_qwen3_5_spec():
    """Its linear-attention layers keep a recurrent state, which cannot be rolled back to a prefix."""
    text_config = {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "head_dim": 32,
        "rope_parameters": _make_rope_parameters([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25),
        "linear_key_head_dim": HEAD_DIM,
        "linear_value_head_dim": HEAD_DIM,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _make_qwen3_spec(transformers.Qwen3_5Config, text_config, {})


def make_glm46v_spec():
    vision_tokens = {
        "image": "<|image|>",
        "video": "<|video|>",
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>",
        "video_end": "<|end_of_video|>",
    }
    special_tokens = " ".join(
        ["[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>", *vision_tokens.values()]
    )
    tokenizer = build_tokenizer(
        special_tokens, eos_token="<|endoftext|>", pad_token="<|endoftext|>", padding_side="left"
    )
    config = transformers.Glm46VConfig(
        text_config=make_text_config(
            tokenizer, rope_parameters=_make_rope_parameters([2, 1, 1], partial_rotary_factor=0.5)
        ),
        vision_config=VISION_CONFIG | {"image_size": 56},
        **get_token_ids(tokenizer, **vision_tokens),
    )
    template = build_chat_template(
        start="[gMASK]<sop>",
        system="<|system|>\n{}",
        user="<|user|>\n{}",
        assistant="<|assistant|>\n{}",
        image="<|begin_of_image|><|image|><|end_of_image|>",
    )
    image_processor = transformers.Glm46VImageProcessor(**_make_pixel_limits(14, frame_count=2))
    processor = transformers.Glm46VProcessor(
        image_processor, tokenizer, transformers.Glm46VVideoProcessor(), chat_template=template
    )
    return TinyModelSpec(config, processor, make_eos_config(tokenizer, "<|endoftext|>", "<|user|>", "<|observation|>"))
