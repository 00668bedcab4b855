"""The Gemma families, which have sliding windows and bidirectional attention over parts of the prompt."""

import transformers
from transformers.models.paligemma.processing_paligemma import EXTRA_TOKENS

from tiny_models.common import (
    ENCODER_CONFIG,
    HEAD_DIM,
    HIDDEN_SIZE,
    TinyModelSpec,
    get_token_ids,
    make_eos_config,
    make_square_size,
    make_text_config,
    make_vision_config,
)
from tiny_models.text import build_chat_template, build_tokenizer

SAMPLING_SETTINGS = {"do_sample": True, "top_k": 64, "top_p": 0.95}


def make_gemma3_spec():
    """9 tokens per image, a window of 16. Both the template and the tokenizer add BOS, so a bug can duplicate it."""
    tokenizer = build_tokenizer(
        "<start_of_turn> <end_of_turn>",
        sequence_template="<bos> $A",
        padding_side="left",
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    text_config = make_text_config(
        tokenizer,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=16,
        head_dim=HEAD_DIM,
        query_pre_attn_scalar=HEAD_DIM,
    )
    config = transformers.Gemma3Config(
        text_config=text_config,
        vision_config=make_vision_config(48, vision_use_head=False),
        mm_tokens_per_image=9,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    role_names = {"system": "user", "user": "user", "assistant": "model"}
    message_formats = {role: f"<start_of_turn>{name}\n{{}}<end_of_turn>\n" for role, name in role_names.items()}
    template = build_chat_template(start="<bos>", image="<start_of_image>", **message_formats)
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=make_square_size(48)), tokenizer, template, image_seq_length=9
    )
    return TinyModelSpec(config, processor, SAMPLING_SETTINGS | make_eos_config(tokenizer, "<eos>", "<end_of_turn>"))


def make_gemma4_spec():
    """Up to 70 tokens per image, the processor's smallest setting, and a window of 80, which the prompts exceed.

    It combines the features of the small checkpoints (per-layer inputs, layers that reuse earlier keys and values)
    and of the large ones (bidirectional attention inside an image, on sliding layers only; full layers with fewer
    key-value heads and no value projection).
    """
    tokenizer = build_tokenizer(
        "<|turn> <turn|> <|video|>",
        padding_side="left",
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )
    text_config = make_text_config(
        tokenizer,
        num_hidden_layers=6,
        layer_types=["sliding_attention", "full_attention"] * 3,
        num_kv_shared_layers=2,
        sliding_window=80,
        use_bidirectional_attention="vision",
        head_dim=HEAD_DIM,
        global_head_dim=2 * HEAD_DIM,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=len(tokenizer),
        hidden_size_per_layer_input=8,
        final_logit_softcapping=3.0,
    )
    vision_config = ENCODER_CONFIG | {
        "num_key_value_heads": 2,
        "head_dim": HEAD_DIM,
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "position_embedding_size": 140,
    }
    config = transformers.Gemma4Config(
        text_config=text_config,
        vision_config=vision_config,
        **get_token_ids(tokenizer, image="<|image|>", boi="<|image>", eoi="<image|>"),
        **get_token_ids(tokenizer, video="<|video|>", audio="<|audio|>", boa="<|audio>"),
        eoa_token_index=tokenizer.eoa_token_id,
    )
    role_names = {"system": "system", "user": "user", "assistant": "model"}
    message_formats = {role: f"<|turn>{name}\n{{}}<turn|>\n" for role, name in role_names.items()}
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(),
        chat_template=build_chat_template(start="<bos>", image="<|image|>", **message_formats),
        image_seq_length=70,
    )
    generation_settings = SAMPLING_SETTINGS | make_eos_config(tokenizer, "<eos>", "<turn|>")
    return TinyModelSpec(config, processor, generation_settings, _adjust_gemma4_weights)


def _adjust_gemma4_weights(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("k_norm.weight"):
            # Attention uses scaling=1, so with unit gains each query would attend to a single key.
            tensor *= 1.5 * len(tensor) ** -0.5
        elif name.endswith("position_embedding_table"):
            tensor.normal_(std=0.2)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.7, 1.0)  # A buffer that the real checkpoints set.


def make_paligemma_spec():
    """PaliGemma 2, with no chat template: 16 tokens per image, BOS, the text and a newline, all bidirectional.

    Gemma 2 alternates a window of 16 with full attention. Both soft caps are low enough to change the logits.
    """
    tokenizer = build_tokenizer(bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", image_token="<image>")
    image_processor = transformers.SiglipImageProcessor(size=make_square_size(32))
    image_processor.image_seq_length = 16
    # The processor adds location and segmentation tokens, so it must exist before vocab_size is read.
    processor = transformers.PaliGemmaProcessor(image_processor, tokenizer)
    text_config = make_text_config(
        tokenizer,
        model_type="gemma2",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=16,
        head_dim=HEAD_DIM,
        query_pre_attn_scalar=HEAD_DIM // 2,  # Differs from head_dim, as in the 28B checkpoint.
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    )
    config = transformers.PaliGemmaConfig(
        text_config=text_config,
        vision_config=make_vision_config(32, vision_use_head=False),
        image_token_index=tokenizer.image_token_id,
        vocab_size=len(tokenizer),
        projection_dim=HIDDEN_SIZE,
        hidden_size=HIDDEN_SIZE,
    )
    return TinyModelSpec(config, processor, {}, _suppress_location_tokens)


def _suppress_location_tokens(model):
    """The 1,152 location and segmentation tokens end the vocabulary, and would otherwise fill every reply."""
    model.get_output_embeddings().weight[-len(EXTRA_TOKENS) :] *= 0.25
