"""The model families with one position axis, except the Gemma families."""

import transformers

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
from tiny_models.text import build_chat_template, build_chatml_template, build_tokenizer


def make_internvl_spec():
    """Up to four tiles and a thumbnail, of 4 tokens each."""
    tokenizer = build_tokenizer(
        "<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = transformers.InternVLConfig(
        text_config=make_text_config(tokenizer),
        vision_config=make_vision_config(32),
        image_seq_length=4,
        tie_word_embeddings=False,
        **get_token_ids(tokenizer, image="<IMG_CONTEXT>"),
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=make_square_size(32), max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=build_chatml_template(image="<IMG_CONTEXT>\n"),
    )
    return TinyModelSpec(config, processor, {})


def _make_llava_variant_spec(
    config_class, processor_class, image_processor_class, image_size, message_formats, **tiling_options
):
    """The tokenizer adds BOS, and the template moves a message's images ahead of its text."""
    named_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "image_token": "<image>"}
    tokenizer = build_tokenizer(sequence_template="<s> $A", padding_side="left", **named_tokens)
    config = config_class(
        text_config=make_text_config(tokenizer),
        vision_config=make_vision_config(image_size),
        image_seq_length=(image_size // 8) ** 2,
        image_token_index=tokenizer.image_token_id,
        **tiling_options,
    )
    processor = processor_class(
        image_processor_class(
            size={"shortest_edge": image_size}, crop_size=make_square_size(image_size), **tiling_options
        ),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=build_chat_template(image="<image>\n", images_first=True, **message_formats),
    )
    return TinyModelSpec(config, processor, {})


def make_llava_spec():
    """16 tokens per image."""
    message_formats = {"system": "{} ", "user": "USER: {} ", "assistant": "ASSISTANT: {} "}
    return _make_llava_variant_spec(
        transformers.LlavaConfig,
        transformers.LlavaProcessor,
        transformers.CLIPImageProcessor,
        image_size=32,
        message_formats=message_formats,
    )


def make_llava_next_spec():
    """A thumbnail and up to four tiles of 9 tokens each, minus their padding, and a token to end each row."""
    message_formats = {"system": "<<SYS>>\n{}\n<</SYS>>\n\n", "user": "[INST] {} [/INST]", "assistant": " {}</s>"}
    grid_pinpoints = [[24, 48], [48, 24], [48, 48], [72, 24], [24, 72]]
    return _make_llava_variant_spec(
        transformers.LlavaNextConfig,
        transformers.LlavaNextProcessor,
        transformers.LlavaNextImageProcessor,
        image_size=24,
        message_formats=message_formats,
        image_grid_pinpoints=grid_pinpoints,
    )


def make_llava_onevision_spec():
    """A single image takes a thumbnail and up to four tiles of 9 tokens; each of several images takes 10 tokens."""
    tokenizer = build_tokenizer(
        "<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        image_token="<image>",
        video_token="<video>",
    )
    grid_pinpoints = [[24, 24], [24, 48], [48, 24], [48, 48], [24, 72], [72, 24]]
    # Tiles beyond this limit are interpolated down, so the token count is not a multiple of the tile size.
    aspect_ratio = "anyres_max_2"
    config = transformers.LlavaOnevisionConfig(
        text_config=make_text_config(tokenizer),
        vision_config=make_vision_config(24, vision_use_head=False),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grid_pinpoints,
        vision_aspect_ratio=aspect_ratio,
    )
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=make_square_size(24), image_grid_pinpoints=grid_pinpoints),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=9,
        vision_feature_select_strategy="full",
        vision_aspect_ratio=aspect_ratio,
        chat_template=build_chatml_template(image="<image>", images_first=True),
    )
    return TinyModelSpec(config, processor, {})


def make_mistral3_spec():
    """Up to 5 x 5 [IMG] tokens, in rows separated by [IMG_BREAK], which has a text embedding and no image feature.

    The language model is Ministral 3, which uses YaRN and scales its queries by their absolute position.
    """
    tokenizer = build_tokenizer(
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [IMG] [IMG_BREAK] [IMG_END]",
        sequence_template="<s> $A",
        padding_side="left",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
    )
    rope_parameters = {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 256.0,
        "original_max_position_embeddings": 32,  # The query scale increases at each multiple of this position.
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    # As in the real models, the attention heads' total width differs from hidden_size.
    text_config = make_text_config(tokenizer, model_type="ministral3", head_dim=24, rope_parameters=rope_parameters)
    config = transformers.Mistral3Config(
        text_config=text_config,
        vision_config=make_vision_config(80, head_dim=HEAD_DIM),
        image_token_index=tokenizer.vocab["[IMG]"],
        tie_word_embeddings=False,
    )
    template = build_chat_template(
        start="<s>",
        system="[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]",
        user="[INST]{}[/INST]",
        assistant="{}</s>",
        image="[IMG]",
        default_system="Be helpful.",
    )
    image_processor = transformers.PixtralImageProcessor(size={"longest_edge": 80}, patch_size=8)
    processor = transformers.PixtralProcessor(
        image_processor, tokenizer, 8, spatial_merge_size=2, chat_template=template
    )
    return TinyModelSpec(config, processor, {})


def make_mllama_spec():
    """Llama-3.2-Vision: an image is one token, and layers 1 and 3 cross-attend to its 1 to 4 tiles.

    The image token has an input embedding but no logit: its id equals `vocab_size`.
    """
    tokenizer = build_tokenizer(
        "<|start_header_id|> <|end_header_id|> <|end_of_text|> <|python_tag|> <|image|>",
        sequence_template="<|begin_of_text|> $A",
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
        pad_token="<|finetune_right_pad_id|>",
    )
    image_token_id = tokenizer.vocab["<|image|>"]
    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "attention_heads": 2,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 64,  # The final hidden state, concatenated with one intermediate layer's.
        "image_size": 64,
        "patch_size": 16,
    }
    config = transformers.MllamaConfig(
        text_config=make_text_config(
            tokenizer, vocab_size=image_token_id, num_hidden_layers=5, cross_attention_layers=[1, 3]
        ),
        vision_config=vision_config,
        image_token_index=image_token_id,
    )
    roles = ("system", "user", "assistant")
    message_formats = {role: f"<|start_header_id|>{role}<|end_header_id|>\n\n{{}}<|eot_id|>" for role in roles}
    template = build_chat_template(start="<|begin_of_text|>", image="<|image|>", **message_formats)
    processor = transformers.MllamaProcessor(
        transformers.MllamaImageProcessor(size=make_square_size(64)), tokenizer, template
    )
    sampling_settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    generation_settings = sampling_settings | make_eos_config(tokenizer, "<|end_of_text|>", "<|eot_id|>")
    return TinyModelSpec(config, processor, generation_settings, _randomize_mllama_gates)


def _randomize_mllama_gates(model):
    """The scalar tanh gates are initialized near 0, which would disconnect the image and its tile positions."""
    for weight in model.parameters():
        if weight.numel() == 1:
            weight.uniform_(0.6, 1.0)


def make_phi4_multimodal_spec():
    """545 tokens per image or more: the image processor's count assumes 32 x 32 patches per tile."""
    tokenizer = build_tokenizer(
        "<|system|> <|user|> <|assistant|> <|end|>",
        bos_token="<|endoftext|>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        image_token="<|image|>",
        audio_token="<|audio|>",
    )
    audio_size_keys = ("hidden_size", "intermediate_size", "ext_pw_out_channel", "depthwise_separable_out_channel")
    audio_config = dict.fromkeys(audio_size_keys, 16) | {
        "nemo_conv_channels": 16,
        "num_blocks": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Phi4MultimodalConfig(
        vision_config=make_vision_config(64, patch_size=2, crop_size=64, image_token_id=tokenizer.image_token_id),
        audio_config=audio_config | {"audio_token_id": tokenizer.audio_token_id},
        **make_text_config(tokenizer, partial_rotary_factor=0.75, tie_word_embeddings=True),
    )
    message_formats = {role: f"<|{role}|>{{}}<|end|>" for role in ("system", "user", "assistant")}
    processor = transformers.Phi4MultimodalProcessor(
        transformers.Phi4MultimodalImageProcessor(size=make_square_size(64), patch_size=2, dynamic_hd=2),
        transformers.Phi4MultimodalFeatureExtractor(),
        tokenizer,
        chat_template=build_chat_template(image="<|image|>", **message_formats),
    )
    return TinyModelSpec(config, processor, make_eos_config(tokenizer, "<|end|>", "<|endoftext|>"))


def make_deepseek_vl_spec():
    """16 tokens per image. The tokenizer adds BOS."""
    bos_token = "<｜begin▁of▁sentence｜>"
    eos_token = "<｜end▁of▁sentence｜>"
    image_token = "<image_placeholder>"
    tokenizer = build_tokenizer(
        sequence_template=f"{bos_token} $A",
        bos_token=bos_token,
        eos_token=eos_token,
        pad_token=eos_token,
        image_token=image_token,
    )
    config = transformers.DeepseekVLConfig(
        text_config=make_text_config(tokenizer),
        vision_config=make_vision_config(32, vision_use_head=False),
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    template = build_chat_template(
        system="{}\n\n", user="User: {}\n\n", assistant="Assistant: {}" + eos_token, image=image_token
    )
    image_processor = transformers.DeepseekVLImageProcessor(size=make_square_size(32))
    processor = transformers.DeepseekVLProcessor(image_processor, tokenizer, template, num_image_tokens=16)
    return TinyModelSpec(config, processor, {})


def make_blip2_spec():
    """FLAN-T5 with no chat template: one image as 8 tokens ahead of the text, then EOS. Replies start from padding."""
    tokenizer = build_tokenizer(sequence_template="$A </s>", eos_token="</s>", pad_token="<pad>")
    processor = transformers.Blip2Processor(
        transformers.BlipImageProcessor(size=make_square_size(32)), tokenizer, num_query_tokens=8
    )
    decoder_start_config = {"decoder_start_token_id": tokenizer.pad_token_id}
    text_config = transformers.T5Config(
        vocab_size=len(tokenizer),
        d_model=HIDDEN_SIZE,
        d_kv=4,  # T5 does not scale its attention scores, so wider random heads would each attend to one token
        d_ff=2 * HIDDEN_SIZE,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        **get_token_ids(tokenizer, eos="</s>", pad="<pad>"),
        **decoder_start_config,
    )
    config = transformers.Blip2Config(
        text_config=text_config,
        vision_config=make_vision_config(32),
        qformer_config=ENCODER_CONFIG,
        num_query_tokens=8,
        image_token_index=tokenizer.vocab["<image>"],
    )
    return TinyModelSpec(config, processor, decoder_start_config)


def make_smolvlm_spec():
    """Up to 2 x 2 tiles and a thumbnail, of 4 tokens each. Only the template adds BOS."""
    tile_tokens = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = build_tokenizer(
        " ".join(tile_tokens),
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
    )
    config = transformers.SmolVLMConfig(
        text_config=make_text_config(tokenizer),
        vision_config=make_vision_config(32),
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    message_formats = {role: f"{role.title()}: {{}}<end_of_utterance>\n" for role in ("system", "user", "assistant")}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        tokenizer,
        transformers.SmolVLMVideoProcessor(),
        image_seq_len=4,
        chat_template=build_chat_template(start="<|im_start|>", image="<image>", **message_formats),
    )
    return TinyModelSpec(config, processor, {})
