"""The device and the matrix product for computations on features."""

import torch

from eyechart.compat.torch import apply_onednn_linear
from eyechart.config.model import ModelSettings
from eyechart.models.local.device import DeviceConfig
from eyechart.models.local.onednn import HAS_ONEDNN


def select_device(settings: ModelSettings) -> torch.device:
    device = DeviceConfig.from_settings(settings).device
    return torch.device(DeviceConfig.from_settings(ModelSettings()).device if device == "auto" else device)


def multiply_transposed(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right.T`, without a gradient. Torch's default library takes twice as long on AMD processors."""
    if HAS_ONEDNN and left.is_cpu and left.numel() and right.numel():
        return apply_onednn_linear(right.contiguous(), None, left.contiguous())
    return left @ right.T
