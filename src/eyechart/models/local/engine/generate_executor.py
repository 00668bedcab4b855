"""The fallback: padded batches through the model's own `generate`, with the engine's sampler choosing the tokens."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from eyechart.batching import run_with_bisection
from eyechart.cancellation import CancellationToken
from eyechart.media.images import load_image
from eyechart.models.local.device import DeviceConfig, is_out_of_memory, move_inputs, release_cached_memory
from eyechart.models.local.engine.adaptive_limit import AdaptiveLimit
from eyechart.models.local.engine.model_spec import get_position_limit
from eyechart.models.local.engine.options import ExecutionMode
from eyechart.models.local.engine.request_state import RequestState, StateFactory
from eyechart.models.local.engine.results import ResultCollector
from eyechart.models.local.engine.sampler import sample_tokens
from eyechart.models.local.engine.sequences import SequenceState
from eyechart.models.local.input_processor import InputProcessor, ModelInputs
from eyechart.types import Request

_QueuedRequest = tuple[int, Request]


class GenerateExecutor:
    def __init__(
        self,
        model: Any,
        processor: InputProcessor,
        config: DeviceConfig,
        create_state: StateFactory,
        results: ResultCollector,
    ) -> None:
        self.batch_limit = AdaptiveLimit(config.max_generate_batch_size)
        self._model = model
        self._processor = processor
        self._create_state = create_state
        self._results = results
        self._loader_count = config.loader_count
        self._position_limit = get_position_limit(model)
        # A processor cannot batch every mix of prompts, so a batch has one mode and one image count.
        self._queues: dict[tuple[ExecutionMode, int], list[_QueuedRequest]] = {}
        self._attempts: Iterator[tuple[Sequence[_QueuedRequest], list[RequestState] | Exception]] = iter(())
        self._mode: ExecutionMode = "plain"  # of `_attempts`
        self._active_count = 0  # unfinished requests in `_attempts`

    def __len__(self) -> int:
        return sum(map(len, self._queues.values())) + self._active_count

    @property
    def has_full_batch(self) -> bool:
        is_full = (len(queue) >= self._get_batch_size(mode) for (mode, _), queue in self._queues.items())
        return self._active_count > 0 or any(is_full)

    def add_request(self, request_id: int, request: Request, mode: ExecutionMode) -> None:
        self._queues.setdefault((mode, len(request.images)), []).append((request_id, request))

    def clear(self) -> None:
        self._queues.clear()
        self._attempts = iter(())
        self._active_count = 0

    def run_batch(self, cancellation: CancellationToken) -> None:
        """Run one batch. Later calls bisect a failed batch until it fits in memory or the failing request is alone."""
        if not self._active_count:
            self._mode, requests = self._take_batch()
            self._active_count = len(requests)
            self._attempts = run_with_bisection(partial(self._generate, cancellation=cancellation), requests)
        batch, outcome = next(self._attempts)
        if not isinstance(outcome, Exception):
            self._active_count -= len(batch)
            self.batch_limit.record_success()
            for (request_id, _), state in zip(batch, outcome, strict=True):
                if all(sequence.is_finished for sequence in state.sequences):
                    self._results.add_reply(request_id, state, self._mode)
            return
        error = outcome.with_traceback(None)  # the traceback holds the batch's tensors
        if is_out_of_memory(error):
            release_cached_memory()
            self.batch_limit.record_failure(len(batch))
        if len(batch) == 1:
            self._active_count -= 1
            self._results.add_error(batch[0][0], error)

    def _get_batch_size(self, mode: ExecutionMode) -> int:
        return 1 if mode == "plain" else self.batch_limit.value

    def _take_batch(self) -> tuple[ExecutionMode, list[_QueuedRequest]]:
        key = max(self._queues, key=lambda key: len(self._queues[key]) / self._get_batch_size(key[0]))
        queue = self._queues.pop(key)
        batch_size = self._get_batch_size(key[0])
        if queue[batch_size:]:
            self._queues[key] = queue[batch_size:]
        return key[0], queue[:batch_size]

    def _generate(self, batch: Sequence[_QueuedRequest], cancellation: CancellationToken) -> list[RequestState]:
        requests = [request for _, request in batch]
        image_refs = {image.digest: image for request in requests for image in request.images}
        with ThreadPoolExecutor(self._loader_count) as pool:
            images = dict(zip(image_refs, pool.map(load_image, image_refs.values()), strict=True))
        conversations = [(request.turns, [images[image.digest] for image in request.images]) for request in requests]
        # An encoder reads the image tokens and the text as one run, which left padding would interrupt.
        padding_side = "right" if self._model.config.is_encoder_decoder else "left"
        inputs = self._processor.process_batch(conversations, padding_side)
        masks = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
        prompts = [token_ids[mask].tolist() for token_ids, mask in zip(inputs["input_ids"], masks, strict=True)]
        for prompt in prompts:
            self._results.check_image_tokens(prompt.count(getattr(self._model.config, "image_token_id", None)))
        states = [self._create_state(request, prompt) for request, prompt in zip(requests, prompts, strict=True)]
        # A likelihood request has several sequences, each of which needs a separate row.
        groups: dict[bool, list[tuple[int, SequenceState]]] = {}
        for index, has_padding in enumerate(_find_image_padding(inputs, len(requests))):
            groups.setdefault(has_padding, []).extend((index, sequence) for sequence in states[index].sequences)
        batch_size = self._get_batch_size(self._mode)
        for rows in (rows for group in groups.values() for rows in batched(group, batch_size, strict=False)):
            indices, sequences = zip(*rows, strict=True)
            row_inputs = inputs
            if list(indices) != list(range(len(requests))):
                row_inputs = self._processor.process_batch([conversations[index] for index in indices], padding_side)
            if not cancellation.abort_in_flight:
                self._run_sequences(row_inputs, sequences, cancellation, is_single=len(requests) == 1)
        return states

    def _run_sequences(
        self, inputs: ModelInputs, sequences: Sequence[SequenceState], cancellation: CancellationToken, is_single: bool
    ) -> None:
        def choose_tokens(token_ids: Tensor, logits: Tensor) -> Tensor:
            if token_ids.shape[1] > self._position_limit and not is_single:
                raise ValueError("a long row would change the position encoding of the other rows")
            rows = [row for row, sequence in enumerate(sequences) if not sequence.is_finished]
            sample_tokens(logits[rows], [sequences[row] for row in rows]).update_sequences()
            chosen_ids = [[0 if sequence.is_finished else sequence.output_token_ids[-1]] for sequence in sequences]
            return torch.zeros_like(logits).scatter_(1, torch.tensor(chosen_ids, device=logits.device), 1)

        def should_stop(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            flags = [sequence.is_finished or cancellation.abort_in_flight for sequence in sequences]
            return torch.tensor(flags, device=token_ids.device)

        self._model.generate(
            **move_inputs(inputs, self._model),
            max_new_tokens=max(sequence.max_output_tokens for sequence in sequences),
            logits_processor=[choose_tokens],
            stopping_criteria=[should_stop],
        )
        if not cancellation.abort_in_flight and not all(sequence.is_finished for sequence in sequences):
            raise RuntimeError("`generate` returned before all sequences had finished")


def _find_image_padding(inputs: ModelInputs, request_count: int) -> list[bool]:
    """Return whether each request's images have masked patches.

    transformers drops a tower's mask if it masks nothing in the entire batch, and some towers then attend differently.
    """
    mask = inputs.get("image_attention_mask")
    return [False] * request_count if mask is None else [not row.all() for row in mask.reshape(request_count, -1)]
