"""The tiny models must be sensitive to engine bugs. Otherwise the tests that use them pass vacuously."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_models import FAMILIES, build_checkpoint
from transformers import AutoConfig, AutoModelForMultimodalLM, AutoProcessor

CHAT_FAMILIES = [family for family in FAMILIES if family not in {"blip2", "paligemma"}]
FIXED_TOKEN_COUNT_FAMILIES = {"llava", "gemma3", "deepseek_vl", "blip2", "paligemma", "mllama"}
QUESTION = "Which flower is this?\n\nA. rose\nB. iris"


def make_image(seed, size=(96, 64)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size)


def make_content(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}


def make_message(role, *parts):
    return {"role": role, "content": [make_content(part) for part in parts]}


class TinyModel(NamedTuple):
    family: str
    model: Any
    processor: Any

    def build_chat_inputs(self, *messages, **options):
        # Phi-4's processor drops its template on loading, and only its tokenizer keeps it.
        options["chat_template"] = self.processor.chat_template or self.processor.tokenizer.chat_template
        return self.processor.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def build_question_inputs(self, image, question=QUESTION):
        if self.family == "blip2":
            return self.processor(images=image, text=question, return_tensors="pt")
        if self.family == "paligemma":
            inputs = self.processor(images=image, text=f"<image>{question}", return_tensors="pt")
            del inputs["labels"]
            return inputs
        return self.build_chat_inputs(make_message("user", image, question))

    def decode_prompt(self, inputs):
        return self.processor.decode(inputs["input_ids"][0])

    def generate_tokens(self, inputs, token_count):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return self.model.generate(**inputs, max_new_tokens=token_count, min_new_tokens=token_count, **options)

    def compute_logits(self, inputs):
        return self.generate_tokens(inputs, 1).logits[0]

    def compute_logit_distance(self, left_inputs, right_inputs):
        return (self.compute_logits(left_inputs) - self.compute_logits(right_inputs)).abs().max()


@pytest.fixture(scope="module")
def model_loader(tmp_path_factory):
    """A function that returns the cached `TinyModel` of a family."""
    models = {}

    def load_model(family):
        if family not in models:
            directory = build_checkpoint(family, tmp_path_factory.mktemp(family))
            model, loading_info = AutoModelForMultimodalLM.from_pretrained(directory, output_loading_info=True)
            assert not any(loading_info.values())
            models[family] = TinyModel(family, model, AutoProcessor.from_pretrained(directory))
        return models[family]

    return load_model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_depend_on_the_image_and_on_the_order_of_earlier_text(model_loader, family):
    tiny_model = model_loader(family)
    inputs = tiny_model.build_question_inputs(make_image(0))
    assert tiny_model.compute_logits(inputs).dtype == torch.float32
    assert 0.3 < tiny_model.compute_logits(inputs).std() < 3
    assert tiny_model.compute_logit_distance(inputs, tiny_model.build_question_inputs(make_image(1))) > 0.1
    reordered_inputs = tiny_model.build_question_inputs(make_image(0), QUESTION.replace("Which flower", "flower Which"))
    assert tiny_model.compute_logit_distance(inputs, reordered_inputs) > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_text_is_ascii_and_depends_on_the_image(model_loader, family):
    tiny_model = model_loader(family)
    prompts = [tiny_model.build_question_inputs(make_image(seed)) for seed in range(4)]
    token_ids = [tiny_model.generate_tokens(inputs, 8).sequences[0, -8:] for inputs in prompts]
    replies = tiny_model.processor.batch_decode(token_ids, skip_special_tokens=True)
    assert all(reply.isascii() for reply in replies)
    assert all(len(reply) >= 8 for reply in replies)
    assert len(set(replies)) > 1


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_logits_depend_on_every_message_of_a_conversation(model_loader, family):
    tiny_model = model_loader(family)

    def build_inputs(system="Be brief.", first_seed=0, second_seed=1, reply="Yes"):
        return tiny_model.build_chat_inputs(
            make_message("system", system),
            make_message("user", "Is this a rose?", make_image(first_seed)),
            make_message("assistant", reply),
            make_message("user", make_image(second_seed, (40, 120)), "And this?"),
        )

    for changes in ({"system": "Be exact."}, {"first_seed": 2}, {"second_seed": 2}, {"reply": "No"}):
        assert tiny_model.compute_logit_distance(build_inputs(), build_inputs(**changes)) > 1e-3, changes


@pytest.mark.parametrize("family", FAMILIES)
def test_token_count_depends_on_image_size_only_with_dynamic_resolution(model_loader, family):
    images = [make_image(0, size) for size in [(64, 64), (200, 70)]]
    lengths = {model_loader(family).build_question_inputs(image)["input_ids"].shape[1] for image in images}
    assert len(lengths) == (1 if family in FIXED_TOKEN_COUNT_FAMILIES else 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_single_tokens_after_loading(model_loader, family):
    tokenizer = model_loader(family).processor.tokenizer
    for text in ("\n\n", "A", " A", " E", "Yes", "No", "yes", "no", " Yes"):
        assert len(tokenizer.encode(text, add_special_tokens=False)) == 1, text


@pytest.mark.parametrize(
    "family", ["llava", "llava_next", "gemma3", "gemma4", "deepseek_vl", "smolvlm", "mistral3", "mllama"]
)
def test_prompt_starts_with_one_bos(model_loader, family):
    tiny_model = model_loader(family)
    token_ids = tiny_model.build_question_inputs(make_image(0))["input_ids"][0]
    is_bos = token_ids == tiny_model.processor.tokenizer.bos_token_id
    assert is_bos.nonzero().tolist() == [[0]]


def test_thinking_can_be_disabled(model_loader):
    tiny_model = model_loader("qwen3_vl")
    question = make_message("user", QUESTION)
    assert tiny_model.decode_prompt(tiny_model.build_chat_inputs(question)).endswith("<think>\n")
    assert tiny_model.decode_prompt(tiny_model.build_chat_inputs(question, enable_thinking=False)).endswith(
        "</think>\n\n"
    )


def test_build_is_deterministic_and_preserves_the_global_rng_state(tmp_path):
    rng_state = torch.get_rng_state()
    first_path, second_path = (build_checkpoint("gemma3", tmp_path / name) / "model.safetensors" for name in "ab")
    assert first_path.read_bytes() == second_path.read_bytes()
    assert torch.equal(rng_state, torch.get_rng_state())


def test_seed_changes_every_parameter(tmp_path):
    first_model, second_model = (
        AutoModelForMultimodalLM.from_pretrained(build_checkpoint("mllama", tmp_path / str(seed), seed))
        for seed in (0, 1)
    )
    for (name, left), right in zip(first_model.named_parameters(), second_model.parameters(), strict=True):
        assert not torch.equal(left, right), name


@pytest.mark.parametrize("family", FAMILIES)
def test_no_parameter_is_constant(model_loader, family):
    for name, weight in model_loader(family).model.named_parameters():
        if weight.numel() > 1:
            assert weight.std() > 0, name
        else:
            assert weight != 0, name


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("gemma4", "sliding_window", 4096),
        ("gemma4", "use_bidirectional_attention", None),
        ("gemma4", "final_logit_softcapping", None),
        ("paligemma", "sliding_window", 4096),
        ("paligemma", "attn_logit_softcapping", None),
        ("paligemma", "final_logit_softcapping", None),
        ("paligemma", "query_pre_attn_scalar", 16),
        ("qwen3_vl_moe", "num_experts_per_tok", 1),
    ],
)
def test_architecture_setting_changes_the_logits(model_loader, family, setting, value):
    tiny_model = model_loader(family)
    config = AutoConfig.from_pretrained(tiny_model.model.name_or_path)
    setattr(config.text_config, setting, value)
    model = AutoModelForMultimodalLM.from_pretrained(tiny_model.model.name_or_path, config=config)
    modified_model = tiny_model._replace(model=model)
    inputs = tiny_model.build_question_inputs(make_image(0))
    # With a fully bidirectional prompt, the sliding window applies only during decoding.
    expected, actual = (variant.generate_tokens(inputs, 2).logits for variant in (tiny_model, modified_model))
    assert (torch.stack(expected) - torch.stack(actual)).abs().max() > 0.05


def test_gemma4_layers_differ_in_cache_shape_and_share_keys(model_loader):
    tiny_model = model_loader("gemma4")
    cache = tiny_model.model(**tiny_model.build_question_inputs(make_image(0)), use_cache=True).cache
    head_shapes = [(layer.keys.shape[1], layer.keys.shape[3]) for layer in cache.layers if layer.keys is not None]
    assert head_shapes == [(2, 16), (1, 32)] * 2
    assert tiny_model.model.config.text_config.num_hidden_layers == 6


def test_paligemma_image_positions_attend_to_later_text(model_loader):
    tiny_model = model_loader("paligemma")
    prompts = [tiny_model.build_question_inputs(make_image(0), question) for question in ("A rose?", "An iris?")]
    first_logits, second_logits = (tiny_model.model(**inputs).logits[0, 0] for inputs in prompts)
    assert (first_logits - second_logits).abs().max() > 0.05


def test_mistral3_separates_image_rows_with_break_tokens(model_loader):
    tiny_model = model_loader("mistral3")
    prompt = tiny_model.decode_prompt(tiny_model.build_question_inputs(make_image(0, (48, 32))))
    assert "[INST][IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]Which" in prompt


def test_llava_onevision_tiles_only_single_image_prompts(model_loader):
    tiny_model = model_loader("llava_onevision")

    def count_image_tokens(*images):
        input_ids = tiny_model.build_chat_inputs(make_message("user", *images, QUESTION))["input_ids"]
        return (input_ids == tiny_model.model.config.image_token_id).sum()

    assert count_image_tokens(make_image(0), make_image(1)) == 2 * 10
    assert count_image_tokens(make_image(0)) > 2 * 10


def test_mllama_image_token_has_no_logit(model_loader):
    tiny_model = model_loader("mllama")
    logits = tiny_model.compute_logits(tiny_model.build_question_inputs(make_image(0)))
    assert logits.shape[-1] == tiny_model.model.config.image_token_id
