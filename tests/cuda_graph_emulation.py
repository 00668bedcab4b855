"""CUDA graphs, emulated on a CPU: a replay repeats the recorded operators on the recorded tensors and nothing else."""

from contextlib import nullcontext

import torch
from flash_emulation import CUSTOM_OPERATORS
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

SYNCHRONIZING_OPERATORS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}


class EmulatedGraph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self._calls = []
        self._original_values = []
        self.__enter__()

    def capture_end(self):
        """A real capture runs nothing, so undo what the recording wrote."""
        self.__exit__(None, None, None)
        for tensor, values in reversed(self._original_values):
            tensor.copy_(values)

    def replay(self):
        for operator, arguments, keywords, outputs in self._calls:
            for output, result in zip(outputs, _pytree.tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                    output.copy_(result)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator in CUSTOM_OPERATORS:
            with self:
                return CUSTOM_OPERATORS[operator](*arguments)
        if operator.overloadpacket.__name__ in SYNCHRONIZING_OPERATORS:
            raise RuntimeError("called a synchronizing CUDA operation")
        if operator._schema.is_mutable:
            self._original_values.append((arguments[0], arguments[0].clone()))
        result = operator(*arguments, **keywords or {})
        self._calls.append((operator, arguments, keywords or {}, _pytree.tree_leaves(result)))
        return result


def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    for name in ("Stream", "stream", "device", "synchronize", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    for name in ("get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
