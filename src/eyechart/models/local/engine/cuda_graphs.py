"""CUDA graphs for decode steps, whose kernels take less time to run than to launch from Python."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from eyechart.compat.torch import copy_tensors
from eyechart.models.local.engine.model_runner import ModelRunner, StepInputs
from eyechart.models.local.engine.prefix_tree import PADDING_SLOT, PADDING_STATE, ZERO_STATE
from eyechart.models.local.engine.scheduler import Chunk, ScheduledSequence

_MAX_ROWS = 1024


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: StepInputs
    logits: Tensor


def get_padded_row_count(row_count: int) -> int:
    """Round up to a power of two while reading the weights dominates a step, and to a multiple of 64 above that."""
    if row_count <= 64:
        return max(1 << (row_count - 1).bit_length(), 2)
    return math.ceil(row_count / 64) * 64


def pad_decode_chunks(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Append rows that read and write only the cache's reserved slots."""
    sequence = ScheduledSequence(chunks[0].sequence.prompt, [], 1)
    padding = Chunk(sequence, 0, 1, [(PADDING_SLOT, 1)], ZERO_STATE, PADDING_STATE, needs_logits=True)
    return [*chunks, *[padding] * (get_padded_row_count(len(chunks)) - len(chunks))]


class DecodeGraphs:
    """Captures one graph for each shape of step that recurs."""

    def __init__(self, runner: ModelRunner) -> None:
        self.replay_count = 0
        self._runner = runner
        self._device = runner.cache.layers[0][0].device
        self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self.clear()

    def clear(self) -> None:
        self._steps: dict[tuple[int, ...], _CapturedStep] = {}
        self._seen_shapes: set[tuple[int, ...]] = set()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._logits = torch.empty(0)  # the output buffer that the graphs share
        self._cache_version = self._runner.cache.version

    @staticmethod
    def can_run(chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= _MAX_ROWS and all(chunk.needs_logits and chunk.end - chunk.start == 1 for chunk in chunks)

    def run_forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return the logits of a step without image features. The next call overwrites them."""
        if self._cache_version != self._runner.cache.version:
            self.clear()
        inputs = self._runner.prepare_inputs(pad_decode_chunks(chunks), is_static=True)
        tensors = inputs.get_tensors()
        row_count = len(inputs.logit_indices)
        shape = tuple(tensor.numel() for tensor in tensors)
        with torch.cuda.device(self._device):
            if shape in self._steps:
                copy_tensors(self._steps[shape].inputs.get_tensors(), tensors)
            elif shape in self._seen_shapes:  # its first step has initialized the kernels
                self._steps[shape] = self._capture_step(inputs, self._logits[:row_count])
            else:
                self._seen_shapes.add(shape)
                logits = self._runner.run_forward(inputs)
                if len(self._logits) < row_count:
                    self._logits = torch.empty_like(logits)
                return logits[: len(chunks)]
            self._steps[shape].graph.replay()
        self.replay_count += 1
        return self._steps[shape].logits[: len(chunks)]

    def _capture_step(self, inputs: StepInputs, logits: Tensor) -> _CapturedStep:
        """`torch.cuda.graph` is not used, because it empties the allocator's cache on every capture."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # "thread_local" lets the image loaders allocate pinned memory during the capture.
            graph.capture_begin(pool=self._memory_pool, capture_error_mode="thread_local")
            try:
                with _forbid_synchronization():
                    logits.copy_(self._runner.run_forward(inputs))
            finally:
                graph.capture_end()
        return _CapturedStep(graph, inputs, logits)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make torch raise before it synchronizes. CUDA's own error would invalidate the capture and the allocator."""
    original_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(original_mode)
