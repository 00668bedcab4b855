"""Count the host work that would limit a GPU, on any device. Only the calling (model) thread is instrumented."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TRANSFER_METHODS = {"tolist", "item", "cpu", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}


def is_device_value(value):
    """Whether `value` is a model parameter or derives from one, so that on a GPU it would be in device memory."""
    if isinstance(value, torch.nn.Parameter):
        return True
    return has_storage(value) and hasattr(value.untyped_storage(), "is_device_value")


def has_storage(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


class OperatorCounter(TorchDispatchMode):
    """Counts top-level operator calls, a custom operator as one, and marks the storage of device values."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._counts["operator_calls"] += 1
        result = operator(*args, **(kwargs or {}))
        if any(map(is_device_value, tree_leaves((args, kwargs)))):
            for output in filter(has_storage, tree_leaves(result)):
                output.untyped_storage().is_device_value = True
        return result


class TransferCounter(TorchFunctionMode):
    """Counts reads of device values. On a CPU, reads of model inputs that a GPU would hold are not detected."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        result = function(*args, **(kwargs or {}))
        if name in TRANSFER_METHODS and is_device_value(args[0]):
            self._counts["transfers"] += 1
            if name == "cpu":
                # Return an unmarked copy, so that reading it is not counted again. A GPU would not call `clone`.
                result = result.clone()
                del result.untyped_storage().is_device_value
                self._counts["operator_calls"] -= 1
        return result


class StepCounter:
    """A forward pre-hook that counts the calls of the language model's first layer, and the tokens in them."""

    def __init__(self, counts):
        self._counts = counts
        self._first_layer = None

    def __call__(self, module, args):
        if self._first_layer is None and type(module).__name__.endswith("DecoderLayer"):
            self._first_layer = module
        if module is self._first_layer:
            self._counts["steps"] += 1
            self._counts["computed_tokens"] += args[0].shape[:-1].numel()


@contextmanager
def record_operation_counts():
    """Yield the counts of operator_calls, transfers, steps and computed_tokens, updated until the block exits."""
    counts = Counter(operator_calls=0, transfers=0, steps=0, computed_tokens=0)
    hook = torch.nn.modules.module.register_module_forward_pre_hook(StepCounter(counts))
    with hook, OperatorCounter(counts), TransferCounter(counts):
        yield counts
    if not counts["steps"] or counts["operator_calls"] < counts["steps"]:
        raise RuntimeError(f"the model's forward passes were not observed on the calling thread: {dict(counts)}")
