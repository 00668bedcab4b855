"""Temporary changes to a transformers model. Outside a `with` block the model is as it was loaded."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch

from eyechart.compat.transformers import ATTENTION_IMPLEMENTATION_KEY

Patch = tuple[MutableMapping[str, Any], str, Any]  # a namespace, a name in it, and the temporary value
_MISSING = object()


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    originals = []
    try:
        for namespace, name, value in patches:
            originals.append((namespace, name, namespace.get(name, _MISSING)))
            namespace[name] = value
        yield
    finally:
        for namespace, name, value in reversed(originals):
            if value is _MISSING:
                del namespace[name]
            else:
                namespace[name] = value


def patch_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Patch:
    return vars(module), "forward", forward


def patch_attention(config: Any, implementation: str) -> Patch:
    """Select an attention function for `config`, but not for its sub-configs."""
    return vars(config), ATTENTION_IMPLEMENTATION_KEY, implementation


def find_configs(module: torch.nn.Module) -> list[Any]:
    """Return the distinct configs of `module` and its descendants. Some layers have a separate copy."""
    configs = [child.config for child in module.modules() if hasattr(getattr(child, "config", None), "sub_configs")]
    return list({id(config): config for config in configs}.values())
