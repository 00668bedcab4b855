"""`torch.compile` for each transformer block. All blocks of one kind share one graph, so it takes seconds."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from eyechart.compat.torch import call_with_recompile_limit
from eyechart.models.local.engine.patches import Patch, patch_forward

_RECOMPILE_LIMIT = 64  # all block classes share one wrapper function, and so its limit


@dataclass(frozen=True)
class CompiledPatches:
    decoder: list[Patch] = field(default_factory=list)
    tower: list[Patch] = field(default_factory=list)


def build_compiled_patches(model: Any, backend: str = "inductor") -> CompiledPatches:
    """Return a patch for each block. It compiles on its first call."""
    decoder_modules = set(model.get_decoder().modules())
    patches = CompiledPatches()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            compiled = torch.compile(module.forward, dynamic=True, backend=backend)
            target = patches.decoder if module in decoder_modules else patches.tower
            target.append(patch_forward(module, partial(call_with_recompile_limit, _RECOMPILE_LIMIT, compiled)))
    return patches
