"""Loads a checkpoint and discards its sampling defaults, so that only the requests control decoding."""

import logging
import sys
from typing import Any

import torch
import transformers

from eyechart.config.model import ModelSettings
from eyechart.errors import EyechartError, ModelError, format_exception, format_list
from eyechart.models.local.checkpoint import Checkpoint
from eyechart.models.local.device import DeviceConfig, release_cached_memory
from eyechart.models.local.input_processor import InputProcessor

logger = logging.getLogger(__name__)

_TOKEN_ID_NAMES = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")  # in order of preference


def load_model(
    base: Checkpoint, adapter: Checkpoint | None, settings: ModelSettings, device_config: DeviceConfig
) -> tuple[Any, InputProcessor]:
    """Load a checkpoint, with its adapter if there is one. Raises ModelError."""
    logger.info("Loading %s (%s, %s)", base.source, device_config.device, device_config.dtype)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    arguments = {**base.load_arguments, "trust_remote_code": settings.trust_remote_code}
    try:
        processor = InputProcessor(transformers.AutoProcessor.from_pretrained(base.source, **arguments), settings)
        try:
            model = _load_weights(base.source, arguments, device_config.dtype, device_config.device)
        except torch.OutOfMemoryError:
            if settings.device or torch.cuda.device_count() < 2:
                raise
            model = None
        if model is None:  # outside the handler, whose traceback references the partially loaded weights
            release_cached_memory()
            model = _load_weights(base.source, arguments, device_config.dtype, "auto")
        if adapter:
            model = _attach_adapter(model, adapter)
    except EyechartError as error:
        raise ModelError(str(error)) from error
    except Exception as error:
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise ModelError(f"{base.source} needs remote code; if you trust it, add --trust-remote-code") from error
        raise ModelError(f"cannot load {base.source} as a vision-language model: {format_exception(error)}") from error
    for module in model.modules():
        if getattr(module, "generation_config", None) is not None:
            token_ids = {name: getattr(module.generation_config, name, None) for name in _TOKEN_ID_NAMES}
            module.generation_config = transformers.GenerationConfig(**token_ids)
    return model.eval(), processor


def _load_weights(source: str, arguments: dict[str, Any], dtype: str, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, **arguments)
    auto_map = getattr(config, "auto_map", {}) if arguments["trust_remote_code"] else {}
    class_name = next((name for name in _AUTO_CLASSES if name in auto_map), "AutoModelForMultimodalLM")
    # By default transformers downloads kernels from the Hub, which is remote code.
    model, loading_info = getattr(transformers, class_name).from_pretrained(
        source, dtype=getattr(torch, dtype), device_map=device, output_loading_info=True, use_kernels=False, **arguments
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelError(f"{source} lacks weights, which would be random: {format_list(missing_keys, 3)}")
    return model


def _attach_adapter(model: Any, adapter: Checkpoint) -> Any:
    """Attach `adapter` without merging it: in a 16-bit dtype, merging rounds small updates to zero."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter.source, **adapter.load_arguments)
    if config.is_prompt_learning:
        raise ModelError(f"{adapter.source} adds tokens to the prompt; only adapters that change weights are supported")
    config.inference_mode = True
    peft_model = peft.PeftModel(model, config)
    load_result = peft_model.load_adapter(adapter.source, "default", **adapter.load_arguments)
    if mismatched_keys := [*load_result.missing_keys, *load_result.unexpected_keys]:
        raise ModelError(f"the adapter {adapter.source} does not match the model: {format_list(mismatched_keys, 3)}")
    return peft_model.get_base_model()
