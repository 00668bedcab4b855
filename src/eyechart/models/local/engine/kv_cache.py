"""The tensors that hold keys, values and recurrent states, sized from measured free memory."""

from collections import Counter

import torch
from torch import Tensor

from eyechart.models.local.device import get_total_memory, measure_free_memory, release_cached_memory
from eyechart.models.local.engine.model_spec import ModelSpec
from eyechart.models.local.engine.prefix_tree import PADDING_SLOT, PADDING_STATE

StateName = tuple[str, int]  # the attribute of transformers' cache layer, and the state's index in it
SLOT_ALIGNMENT = 8  # a kernel may read, under a mask, up to this many slots past the last
_STATE_ATTRIBUTES = ("conv_states", "recurrent_states")
_MIN_GROWTH = 1.125  # a smaller factor does not justify the copy
_MAX_HOST_MEMORY_FRACTION = 1 / 8  # main memory swaps instead of reporting that it is full


class KVCache:
    """One key tensor and one value tensor for each attention layer, and the states of each recurrent layer."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.version = 0  # changes whenever the tensors move
        self.release()
        self._slot_bytes = _count_row_bytes([tensor for layer in self.layers for tensor in layer])
        self._state_bytes = _count_row_bytes([tensor for layer in self.states for tensor in layer.values()])

    def release(self) -> None:
        """Free all but the reserved slots."""
        self.slot_capacity, self.state_capacity = PADDING_SLOT + 1, PADDING_STATE + 1
        self.layers: list[list[Tensor]] = []
        for layer in self._spec.attention_layers:
            shape = (self.slot_capacity, layer.kv_head_count, layer.head_dim)
            self.layers.append([torch.zeros(shape, dtype=layer.dtype, device=layer.device) for _ in ("key", "value")])
        self.states: list[dict[StateName, Tensor]] = [
            {
                (attribute, index): state.new_zeros(self.state_capacity, *state.shape[1:])
                for attribute in _STATE_ATTRIBUTES
                for index, state in getattr(layer.cache_layer, attribute).items()
                if state is not None
            }
            for layer in self._spec.recurrent_layers
        ]
        self.version += 1

    def grow(self, slot_count: int, state_count: int, sequence_count: int, is_required: bool) -> None:
        """Add capacity for up to `sequence_count` sequences that each need `slot_count` and `state_count` slots.

        It takes at most half of the free memory, so that activations and other models keep the rest. With
        `is_required`, it adds capacity for one sequence regardless.
        """
        added_slots = max(slot_count * sequence_count, self.slot_capacity)
        added_states = max(state_count * sequence_count, self.state_capacity) if state_count else 0
        fraction = 1.0  # of the added slots and states that fit in the budget
        for device in self._slot_bytes | self._state_bytes:
            slot_bytes, state_bytes = self._slot_bytes[device], self._state_bytes[device]
            budget = measure_free_memory(device) / 2
            if device.type != "cuda":
                used_bytes = self.slot_capacity * slot_bytes + self.state_capacity * state_bytes
                budget = min(budget, _MAX_HOST_MEMORY_FRACTION * get_total_memory(device) - used_bytes)
            requested_bytes = added_slots * slot_bytes + added_states * state_bytes
            fraction = min(fraction, max(budget, 0) / max(requested_bytes, 1))
        min_slots, min_states = (slot_count, state_count) if is_required else (0, 0)
        slot_capacity = self.slot_capacity + max(int(added_slots * fraction), min_slots)
        state_capacity = self.state_capacity + max(int(added_states * fraction), min_states)
        growth = max(slot_capacity / self.slot_capacity, state_capacity / self.state_capacity)
        if is_required or growth >= _MIN_GROWTH:
            self._resize(slot_capacity, state_capacity)

    def _resize(self, slot_capacity: int, state_capacity: int) -> None:
        """Replace one tensor at a time, so that the old and the new cache never exist together."""
        self.version += 1
        for tensors in self.layers:
            tensors[:] = [_extend(tensor, slot_capacity + SLOT_ALIGNMENT) for tensor in tensors]
            release_cached_memory(collect_garbage=False)
        for states in self.states:
            states.update({name: _extend(tensor, state_capacity) for name, tensor in states.items()})
            release_cached_memory(collect_garbage=False)
        self.slot_capacity, self.state_capacity = slot_capacity, state_capacity


def _extend(tensor: Tensor, length: int) -> Tensor:
    if length <= len(tensor):
        return tensor
    # Not uninitialized: the portable kernel reads masked slots, and a NaN there would survive its weight of 0.
    extended = tensor.new_zeros(length, *tensor.shape[1:])
    extended[: len(tensor)] = tensor
    return extended


def _count_row_bytes(tensors: list[Tensor]) -> Counter[torch.device]:
    byte_counts = Counter[torch.device]()
    for tensor in tensors:
        byte_counts[tensor.device] += tensor[0].nbytes
    return byte_counts
