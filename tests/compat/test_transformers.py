"""Contract tests for the private APIs of transformers that `eyechart.compat.transformers` uses."""

from contextlib import contextmanager

import pytest
import torch
import transformers
from PIL import Image
from tiny_models.multimodal_rotary import make_qwen2_5_vl_spec

from eyechart.compat import transformers as transformers_compat

IMAGE = Image.new("RGB", (56, 56))  # 2 x 2 tokens
IMAGE_TOKEN = "<|image_pad|>"
PROMPT = f"<|vision_start|>{IMAGE_TOKEN}<|vision_end|>"


@contextmanager
def check_contract(api_name):
    try:
        yield
    except Exception as error:
        error.add_note(
            f"transformers {transformers.__version__} changed {api_name}: update eyechart/compat/transformers.py"
        )
        raise


@pytest.fixture(scope="module")
def spec():
    return make_qwen2_5_vl_spec()


def test_template_variables_exclude_local_names():
    template = "{% for message in messages %}{{ message }}{{ enable_thinking }}{% endfor %}"
    with check_contract("_get_template_variables"):
        assert transformers_compat.get_template_variables(template) == {"messages", "enable_thinking"}


def test_image_setting_names_include_inherited_and_model_specific_settings(spec):
    with check_contract("valid_kwargs of image processors"):
        assert transformers_compat.get_image_setting_names(spec.processor.image_processor) >= {"size", "patch_size"}


def test_replaced_image_step_controls_the_placeholder_of_the_copy_only(spec):
    def duplicate_placeholder(process_images, images, **options):
        outputs, placeholders = process_images(images, **options)
        assert "pixel_values" in outputs
        assert placeholders == [4 * IMAGE_TOKEN]
        return outputs, [8 * IMAGE_TOKEN]

    def count_image_tokens(processor):
        return list(processor(images=[IMAGE], text=[PROMPT])["input_ids"][0]).count(spec.config.image_token_id)

    with check_contract("ProcessorMixin._process_images"):
        assert count_image_tokens(transformers_compat.replace_image_step(spec.processor, duplicate_placeholder)) == 8
        assert count_image_tokens(spec.processor) == 4


def test_attention_implementation_key_leaves_sub_configs_unchanged():
    config = transformers.LlavaConfig(attn_implementation="sdpa")
    with check_contract("_attn_implementation or _attn_implementation_internal of configs"):
        vars(config)[transformers_compat.ATTENTION_IMPLEMENTATION_KEY] = "eager"
        assert transformers_compat.get_attention_implementation(config) == "eager"
        assert transformers_compat.get_attention_implementation(config.text_config) == "sdpa"


def test_model_from_config_has_the_requested_class_and_dtype():
    model_class = transformers.Qwen2_5_VLForConditionalGeneration
    config = make_qwen2_5_vl_spec().config
    with check_contract("PreTrainedModel._from_config"):
        model = transformers_compat.create_model_from_config(model_class, config, dtype=torch.float16)
        assert type(model) is model_class
        assert model.dtype == torch.float16


def test_position_ids_have_separate_axes_for_image_rows_and_columns(spec):
    model = transformers.AutoModelForMultimodalLM.from_config(spec.config)
    inputs = dict(spec.processor(images=[IMAGE], text=[PROMPT], return_tensors="pt"))
    with check_contract("GenerationMixin._prepare_position_ids_for_generation"):
        positions = transformers_compat.compute_position_ids(model, inputs)
        assert positions[-2:, 0].tolist() == [[0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]
