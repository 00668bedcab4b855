"""Private APIs of transformers. Importing this module does not import transformers, which takes seconds."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

# In `vars(config)`. Unlike the public setter, it leaves the sub-configs unchanged.
ATTENTION_IMPLEMENTATION_KEY = "_attn_implementation_internal"


def get_attention_implementation(config: Any) -> Any:
    return config._attn_implementation


def get_template_variables(chat_template: str) -> set[str]:
    from transformers.utils.chat_template_utils import _get_template_variables

    return set(_get_template_variables(chat_template))


def get_image_setting_names(image_processor: Any) -> set[str]:
    return set(image_processor.valid_kwargs.__annotations__)


def replace_image_step(processor: Any, process_images: Callable[..., Any]) -> Any:
    """Return a copy of `processor` that calls `process_images(original_step, images, **options)` for its images.

    Each step returns the image processor's output and the placeholder text of each image.
    """
    patched = copy.copy(processor)
    patched._process_images = partial(process_images, processor._process_images)
    return patched


def compute_position_ids(model: Any, inputs: dict[str, Any]) -> Any:
    return model._prepare_position_ids_for_generation(inputs["input_ids"], inputs)


def create_model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)
