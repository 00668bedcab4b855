"""Float32 linear layers on oneDNN. Torch's default library, MKL, takes up to twice as long on AMD processors."""

import platform
from functools import partial

import torch

from eyechart.compat.torch import apply_onednn_linear, pack_onednn_weight

HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def pack_linears(model: torch.nn.Module) -> bool:
    """Convert the float32 CPU linear layers of `model` in place. Returns whether any layer was converted."""
    if not HAS_ONEDNN:
        return False
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and "forward" not in vars(layer)]
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    layers = [layer for layer in layers if type(layer.weight) is torch.nn.Parameter]  # not a quantized tensor subclass
    for layer in layers:
        packed_weight = pack_onednn_weight(layer.weight.detach(), batch_size=256)
        layer.weight = torch.nn.Parameter(packed_weight, requires_grad=False)
        vars(layer)["forward"] = partial(apply_onednn_linear, packed_weight, layer.bias)
    return bool(layers)


def unpack_linears(model: torch.nn.Module) -> None:
    """Undo `pack_linears`."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_mkldnn:
            layer.weight = torch.nn.Parameter(layer.weight.detach().to_dense(), requires_grad=False)
            del vars(layer)["forward"]
