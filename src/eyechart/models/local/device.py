"""The device, the dtype and the batch limits, and the device's memory."""

import gc
import os
import platform
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import psutil
import torch

from eyechart.config.model import ModelSettings
from eyechart.errors import SettingError

_CUDA_MEMORY_MARGIN = 0.04  # fraction of a GPU's memory that is left for kernels, workspaces and fragmentation
_STEP_TOKENS_BY_GIBIBYTES = {0: 4096, 32: 8192, 64: 16384}


@dataclass(frozen=True)
class DeviceConfig:
    device: str  # "auto" shards the model across all GPUs
    dtype: str
    max_num_seqs: int  # sequences that run at the same time
    max_generate_batch_size: int  # sequences in one call of `generate`
    # The defaults are for a CPU, where larger steps gain nothing and delay the next stored reply.
    max_step_tokens: int = 2048  # tokens in one forward pass of the language model
    max_encoder_tokens: int = 128  # image tokens that are encoded between two forward passes

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Choose the device and its limits. Raises SettingError for a device that torch does not find."""
        best_type = _detect_device_type()
        device = settings.device or best_type
        device_type, _, index = device.partition(":")
        if not re.fullmatch(r"cpu|mps|auto|cuda(:\d+)?", device):
            raise SettingError(f"--device must be cpu, mps, cuda, cuda:N or auto, not {device!r}")
        if device_type not in ("cpu", "auto", best_type) or int(index or -1) >= torch.cuda.device_count():
            raise SettingError(f"--device {device}: torch cannot find this device")
        if device_type == "auto":
            device_type = best_type
        batch_size = settings.batch_size
        if device_type == "cpu":
            return cls(device, settings.dtype or "float32", batch_size or 64, batch_size or 8)
        has_bfloat16 = device_type == "mps" or torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = settings.dtype or ("bfloat16" if has_bfloat16 else "float16")
        if device_type == "mps":
            return cls(device, dtype, batch_size or 32, batch_size or 8, max_encoder_tokens=1024)
        gibibytes = torch.cuda.get_device_properties(int(index or 0)).total_memory >> 30
        step_tokens = max(tokens for min_size, tokens in _STEP_TOKENS_BY_GIBIBYTES.items() if gibibytes >= min_size)
        return cls(device, dtype, batch_size or step_tokens // 16, batch_size or 32, step_tokens, step_tokens)

    @property
    def name(self) -> str:
        is_cuda = self.device.startswith(("cuda", "auto")) and torch.cuda.is_available()
        return f"{self.device} {torch.cuda.get_device_name() if is_cuda else platform.machine()}"

    @property
    def loader_count(self) -> int:
        """The number of threads that decode and preprocess images ahead of the model."""
        return 1 if self.device == "cpu" else min(8, os.process_cpu_count() or 1)


def _detect_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def is_on_one_device(model: Any) -> bool:
    return len({weight.device for weight in model.parameters()}) == 1


def get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def measure_free_memory(device: torch.device) -> int:
    """Return the bytes available for new allocations. The activations of earlier steps count as used on CUDA."""
    total_bytes = get_total_memory(device)
    if device.type != "cuda":
        return int(psutil.virtual_memory().available) - total_bytes // 4
    process_limit = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    free_bytes = min(torch.cuda.mem_get_info(device)[0], process_limit - torch.cuda.memory_reserved(device))
    return int(free_bytes - _CUDA_MEMORY_MARGIN * process_limit)


def release_cached_memory(*, collect_garbage: bool = True) -> None:
    """Return the unused blocks of torch's caching allocator to the device."""
    if collect_garbage:
        gc.collect()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # MPS, the CPU and cuBLAS raise RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def copy_to_device(values: Any, device: torch.device, dtype: Any = np.int64) -> torch.Tensor:
    """Copy a list or an array to `device` without waiting for the device's queued work."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_inputs(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """Move a processor's tensors to the model's device, and cast floating-point ones to the model's dtype."""

    def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else tensor.dtype)

    return {name: move_tensor(value) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
