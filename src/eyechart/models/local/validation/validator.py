"""Chooses the execution modes and the optimizations for a model, in two stages.

The structure (masks, positions, prefixes, batching) is checked in float32, on a narrow twin. Then the real weights run
with each optimization, and may differ from plain `generate` only by the rounding noise measured on them.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from eyechart.errors import ModelError, format_exception
from eyechart.models.local.device import DeviceConfig, is_on_one_device, release_cached_memory
from eyechart.models.local.engine.compilation import CompiledPatches, build_compiled_patches
from eyechart.models.local.engine.model_runner import can_use_flash_attention
from eyechart.models.local.engine.model_spec import probe_model
from eyechart.models.local.engine.options import (
    PROMPT_KINDS,
    EngineOptions,
    ExecutionMode,
    Optimization,
    PromptKind,
    get_prompt_kind,
)
from eyechart.models.local.input_processor import InputProcessor
from eyechart.models.local.onednn import pack_linears, unpack_linears
from eyechart.models.local.validation.comparison import Reference
from eyechart.models.local.validation.kernel_check import check_flash_kernel
from eyechart.models.local.validation.traces import Tracer
from eyechart.models.local.validation.trials import build_trial_rounds
from eyechart.models.local.validation.twin import build_twin

_MAX_TRIAL_WINDOW = 1024  # the longest sliding window that a trial prompt exceeds


def validate_engine(model: Any, processor: InputProcessor, config: DeviceConfig, seed: int = 0) -> EngineOptions:
    """Return the options that passed. If they include "onednn", the model's linear layers are left converted.

    Raises ModelError if the model cannot answer a simple question at all.
    """
    options = EngineOptions.from_mode("packed")
    tracer = Tracer(model, processor, config)
    with _open_trial_directory() as directory:
        twin_error = _check_twin(options, tracer, directory, seed)
        # The twin has covered images, and a tower takes a CPU many seconds.
        skips_images = twin_error is None and model.device.type == "cpu"
        reference = _build_reference(tracer, directory, twin_error is not None, skips_images)
        _check_modes(options, reference)
        if twin_error is not None and model.dtype != torch.float32:
            reason = f"the model cannot be checked in float32: {twin_error}"
            _downgrade_modes(options, dict.fromkeys(PROMPT_KINDS, reason), "packed")
        _check_optimizations(options, reference)
    release_cached_memory()
    return options


def validate_compilation(
    model: Any, processor: InputProcessor, config: DeviceConfig, options: EngineOptions
) -> CompiledPatches | None:
    """Compile the model's blocks and check them. Returns their patches, or None with the reason in `options`."""
    patches = build_compiled_patches(model)
    with _open_trial_directory() as directory:
        try:
            reference = _build_reference(Tracer(model, processor, config), directory, exceeds_window=False)
        except ModelError as error:  # the model has been running, so this is an out-of-memory error
            options.disable("compilation", str(error))
            return None
        return patches if _try_optimization(options, "compilation", reference, patches) else None


@contextmanager
def _open_trial_directory() -> Iterator[Path]:
    """Also silence transformers' messages about the trials, and keep float32 convolutions from rounding to TF32."""
    verbosity, allows_tf32 = transformers.logging.get_verbosity(), torch.backends.cudnn.allow_tf32
    transformers.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    try:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory)
    finally:
        transformers.logging.set_verbosity(verbosity)
        torch.backends.cudnn.allow_tf32 = allows_tf32


def _check_twin(options: EngineOptions, tracer: Tracer, directory: Path, seed: int) -> str | None:
    """Check the modes on the model's twin. Returns why the twin cannot run, or None."""
    try:
        twin = build_twin(tracer.model, seed)
        reference = _build_reference(replace(tracer, model=twin), directory, exceeds_window=True)
    except Exception as error:
        return format_exception(error)
    _check_modes(options, reference)
    return None


def _build_reference(tracer: Tracer, directory: Path, exceeds_window: bool, skips_images: bool = False) -> Reference:
    window = getattr(tracer.model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    trial_window = min(window, _MAX_TRIAL_WINDOW) if exceeds_window else 0
    rounds = build_trial_rounds(directory, tracer.processor.tokenizer, trial_window)
    if skips_images:
        text_rounds = [[request for request in requests if not request.images] for requests in rounds]
        reference = Reference(replace(tracer, rounds=text_rounds))
        if reference.traces:
            return reference
        rounds = [rounds[0][:1]]  # this model needs an image
    reference = Reference(replace(tracer, rounds=rounds))
    if error := reference.errors.get(rounds[0][0]):
        raise ModelError(f"the model cannot answer a simple question on an image: {error}")
    return reference


def _check_modes(options: EngineOptions, reference: Reference) -> None:
    # A kind of prompt that the reference cannot run stays unchecked, so the model's own code must answer it.
    unchecked = {get_prompt_kind(request): error for request, error in reference.errors.items()}
    for request in reference.traces:
        unchecked.pop(get_prompt_kind(request), None)
    _downgrade_modes(options, unchecked, "batched")
    modes: tuple[ExecutionMode, ...] = ("packed", "batched")
    for mode in modes:
        if mode in options.modes.values():
            kinds = [kind for kind in PROMPT_KINDS if options.modes[kind] == mode]
            _downgrade_modes(options, reference.find_errors(EngineOptions.from_mode(mode), kinds=kinds), mode)


def _downgrade_modes(options: EngineOptions, errors: dict[PromptKind, str], mode: ExecutionMode) -> None:
    """Move each kind of prompt in `errors` from `mode` to the next slower one."""
    for kind, error in errors.items():
        if options.modes[kind] != "plain":
            options.modes[kind] = "batched" if mode == "packed" else "plain"
            options.mode_reasons.setdefault(kind, error)


def _check_optimizations(options: EngineOptions, reference: Reference) -> None:
    model = reference.tracer.model
    if pack_linears(model) and not _try_optimization(options, "onednn", reference):
        unpack_linears(model)
    if model.device.type == "cuda" and "packed" in options.modes.values():
        _check_cuda_optimizations(options, reference)


def _check_cuda_optimizations(options: EngineOptions, reference: Reference) -> None:
    model = reference.tracer.model
    with torch.inference_mode():
        layers = set(probe_model(model).attention_layers)
        flash_layers = set(filter(can_use_flash_attention, layers))
        try:
            flash_error = next(filter(None, map(check_flash_kernel, flash_layers)), None)
        except RuntimeError as error:
            flash_error = format_exception(error)
    if not flash_layers:
        flash_error = "it needs a 16-bit dtype, compute capability 8.0, heads of up to 256 and no soft-capping"
    if flash_error:
        options.disable("flash_attention", flash_error)
    else:
        _try_optimization(options, "flash_attention", reference)
    if "flash_attention" not in options.optimizations or flash_layers != layers:
        options.disable("cuda_graphs", "they need flash attention in every layer")
    elif not is_on_one_device(model):
        options.disable("cuda_graphs", "the model is sharded across several devices")
    else:
        _try_optimization(options, "cuda_graphs", reference)


def _try_optimization(
    options: EngineOptions,
    optimization: Optimization,
    reference: Reference,
    compiled_patches: CompiledPatches | None = None,
) -> bool:
    """Add `optimization` to `options` if it passes on top of the others, and otherwise record why it does not."""
    candidate = EngineOptions(options.modes, [*options.optimizations, optimization])
    errors = [*reference.find_errors(candidate, compiled_patches).values(), *candidate.disabled.values()]
    if errors:
        options.disable(optimization, errors[0])
    else:
        options.optimizations.append(optimization)
    return not errors
