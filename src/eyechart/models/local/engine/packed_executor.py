"""Continuous batching: connects the input queue, the scheduler, the model runner and the sampler."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from eyechart.errors import EyechartError, format_exception
from eyechart.models.local.device import DeviceConfig, is_out_of_memory, release_cached_memory
from eyechart.models.local.engine.adaptive_limit import AdaptiveLimit
from eyechart.models.local.engine.compilation import CompiledPatches
from eyechart.models.local.engine.cuda_graphs import DecodeGraphs
from eyechart.models.local.engine.encoder_runner import EncoderRunner, build_encoder_outputs, slice_features
from eyechart.models.local.engine.input_queue import EncodedRequest, InputQueue
from eyechart.models.local.engine.model_runner import ModelRunner
from eyechart.models.local.engine.model_spec import get_position_limit, probe_model
from eyechart.models.local.engine.options import EngineOptions
from eyechart.models.local.engine.prompt_tokenizer import PromptTokenizer
from eyechart.models.local.engine.request_state import RequestState, StateFactory
from eyechart.models.local.engine.results import ResultCollector
from eyechart.models.local.engine.sampler import PendingSamples, sample_tokens
from eyechart.models.local.engine.scheduler import CacheMemoryError, Chunk, ScheduledSequence, Scheduler
from eyechart.models.local.engine.sequences import SequenceState
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Request

logger = logging.getLogger(__name__)

_POSITION_LIMIT_MESSAGE = "a long sequence would change the position encoding of the others"


@dataclass(eq=False)
class _ActiveRequest:
    encoded: EncodedRequest
    state: RequestState
    unfinished: list[ScheduledSequence] = field(default_factory=list)
    reused_token_count: int = 0


class PackedExecutor:
    """A step has two halves, `launch_step` and `finish_step`. Between them the host works while the device does."""

    def __init__(
        self,
        model: Any,
        processor: InputProcessor,
        config: DeviceConfig,
        options: EngineOptions,
        create_state: StateFactory,
        results: ResultCollector,
        add_to_fallback: Callable[[int, Request], None] | None,
    ) -> None:
        """Without `add_to_fallback`, as in the self-check, a request that fails here gets an error reply."""
        self._options = options
        self._create_state = create_state
        self._results = results
        self._add_to_fallback = add_to_fallback
        spec = probe_model(model)
        uses_flash = "flash_attention" in options.optimizations
        self.runner = ModelRunner(model, spec, uses_flash=uses_flash)
        self.encoder = EncoderRunner(model, uses_flash=uses_flash)
        self.graphs = DecodeGraphs(self.runner) if "cuda_graphs" in options.optimizations else None
        self.inputs = InputQueue(model, processor, config, self.encoder)
        self.sequence_limit = AdaptiveLimit(config.max_num_seqs)
        self.token_limit = AdaptiveLimit(config.max_step_tokens)
        self.scheduler = Scheduler(
            self._grow_cache,
            model.config.image_token_id,
            config.max_num_seqs,
            config.max_step_tokens,
            is_recurrent=bool(spec.recurrent_layers),
        )
        self.upcoming_request_count = 0  # an estimate of the requests that have not been added yet
        self._tokenizer = PromptTokenizer(model, processor, spec.bidirectional_types)
        self._position_limit = get_position_limit(model)
        self._sequences: dict[ScheduledSequence, tuple[SequenceState, _ActiveRequest]] = {}
        self._launched: tuple[list[Chunk], PendingSamples | None] | None = None

    def __len__(self) -> int:
        return len(self.inputs) + len(self._sequences)

    def set_compiled_patches(self, patches: CompiledPatches) -> None:
        self.runner.compiled_patches, self.encoder.compiled_patches = patches.decoder, patches.tower
        if self.graphs:
            self.graphs.clear()

    def prepare_requests(self) -> None:
        """Encode one batch of images and schedule their requests, unless enough requests are waiting."""
        if not self.inputs or self.scheduler.has_backlog:
            return
        try:
            encoded_requests = self.inputs.encode_batch()
        except Exception as error:
            failure = error.with_traceback(None)  # the traceback holds the batch's tensors
        else:
            for encoded in encoded_requests:
                try:
                    self._schedule_request(encoded)
                except Exception as error:
                    self._reject_request(encoded, error)
            return
        self.finish_step()
        if is_out_of_memory(failure):
            self._release_memory()
            logger.info("Out of memory: encoding up to %s image tokens at a time.", self.inputs.token_limit.value)
        else:
            self._disable_compilation(failure)

    def launch_step(self) -> None:
        """Queue one forward pass and the sampling of its tokens on the device."""
        self.scheduler.max_num_seqs, self.scheduler.max_step_tokens = self.sequence_limit.value, self.token_limit.value
        chunks: list[Chunk] = []
        try:
            if chunks := self.scheduler.schedule_step():
                logits = self._run_forward(chunks)
                states = [self._sequences[chunk.sequence][0] for chunk in chunks if chunk.needs_logits]
                self._launched = (chunks, sample_tokens(logits, states) if states else None)
            return
        except Exception as error:
            failure = error.with_traceback(None)  # the traceback holds the step's tensors
        self._recover_from_error(failure, chunks)

    def finish_step(self) -> None:
        """Wait for the launched step, and collect the replies that it completed."""
        if self._launched is None:
            return
        chunks, samples = self._launched
        self._launched = None
        self.sequence_limit.record_success()
        self.token_limit.record_success()
        if samples is None:
            return
        samples.update_sequences()
        for chunk in chunks:
            if chunk.needs_logits and chunk.sequence in self._sequences:
                state, active = self._sequences[chunk.sequence]
                if state.is_finished:
                    self._finish_sequence(chunk.sequence, active)
                elif chunk.end >= self._position_limit:
                    self._remove_request(active)
                    self._reject_request(active.encoded, ValueError(_POSITION_LIMIT_MESSAGE))

    def clear(self) -> None:
        """Drop every unfinished request."""
        self.inputs.clear()
        if self._sequences:
            self._sequences.clear()
            self._launched = None
            self.scheduler.clear()

    def _schedule_request(self, encoded: EncodedRequest) -> None:
        if encoded.error:
            raise encoded.error
        prompt = self._tokenizer.tokenize_request(encoded.request, encoded.images)
        self._results.check_image_tokens(len(prompt.image_token_indices))
        active = _ActiveRequest(encoded, self._create_state(encoded.request, prompt.token_ids.tolist()))
        if len(prompt) > self._position_limit:
            raise ValueError(_POSITION_LIMIT_MESSAGE)
        active.reused_token_count = prompt.shareable_length
        for state in active.state.sequences:
            sequence = ScheduledSequence(prompt, state.output_token_ids, state.max_output_tokens)
            active.unfinished.append(sequence)
            self._sequences[sequence] = state, active
            self.scheduler.add_sequence(sequence)

    def _reject_request(self, encoded: EncodedRequest, error: Exception) -> None:
        """Report an error of the request itself. After any other error, `generate` may still answer it."""
        if isinstance(error, EyechartError) or is_out_of_memory(error) or not self._add_to_fallback:
            self._results.add_error(encoded.request_id, error)
            return
        self._results.record_fallback("some prompts", format_exception(error))
        self._add_to_fallback(encoded.request_id, encoded.request)

    def _run_forward(self, chunks: Sequence[Chunk]) -> Tensor:
        feature_parts: list[Tensor] = []
        example = None
        for sequence, start, end, *_ in chunks:
            rows = sequence.prompt.get_feature_rows(start, end) if start < len(sequence.prompt.token_ids) else None
            if rows:
                images = self._sequences[sequence][1].encoded.images
                feature_parts += slice_features(images, rows)
                example = images[0]
        if example is None and self.graphs and self.graphs.can_run(chunks):
            return self.graphs.run_forward(chunks)
        encoder_outputs = build_encoder_outputs(feature_parts, example) if example else None
        return self.runner.run_forward(self.runner.prepare_inputs(chunks), encoder_outputs)

    def _grow_cache(self, slot_count: int, state_count: int, is_required: bool) -> tuple[int, int]:
        """The first call sizes the cache for a full batch of sequences like the first, which most runs never exceed."""
        cache = self.runner.cache
        sequence_count = 1
        if not self.scheduler.running:
            sequence_count = min(len(self) + self.upcoming_request_count, self.sequence_limit.value)
        cache.grow(slot_count, state_count, sequence_count, is_required)
        return cache.slot_capacity, cache.state_capacity

    def _finish_sequence(self, sequence: ScheduledSequence, active: _ActiveRequest) -> None:
        self._remove_sequence(sequence, active)
        active.reused_token_count -= sequence.prefill_token_count
        if not active.unfinished:
            reused_token_count = max(active.reused_token_count, 0)
            self._results.add_reply(active.encoded.request_id, active.state, "packed", reused_token_count)
            for features in active.encoded.images:  # a chain's next step needs them soon
                self.inputs.cache.put_features(features)

    def _remove_sequence(self, sequence: ScheduledSequence, active: _ActiveRequest) -> None:
        self.scheduler.remove_sequence(sequence)
        active.unfinished.remove(sequence)
        del self._sequences[sequence]

    def _remove_request(self, active: _ActiveRequest) -> None:
        for sequence in list(active.unfinished):
            self._remove_sequence(sequence, active)

    def _recover_from_error(self, error: Exception, chunks: Sequence[Chunk]) -> None:
        """Change what may have caused a step to fail. The cache is rebuilt, since the step wrote only part of it."""
        running_count = len(self.scheduler.running)
        failed_sequences: list[ScheduledSequence] = []
        if isinstance(error, CacheMemoryError):
            failed_sequences = [error.sequence]
        elif is_out_of_memory(error) and running_count <= 1 and self.token_limit.value == 1:
            failed_sequences = [next(iter(self.scheduler.running or self.scheduler.waiting))]
            self.sequence_limit.restore()
            self.token_limit.restore()
        elif is_out_of_memory(error):
            self.sequence_limit.record_failure(running_count)
            step_token_count = sum(chunk.end - chunk.start for chunk in chunks)
            self.token_limit.record_failure(step_token_count or self.token_limit.value)
            message = "Out of memory: running up to %s sequences and %s tokens a step."
            logger.info(message, self.sequence_limit.value, self.token_limit.value)
        elif self.runner.compiled_patches:
            self._disable_compilation(error)
        elif self.graphs:
            self._options.disable("cuda_graphs", format_exception(error))
            self.graphs = None
        else:
            failed_sequences = [chunk.sequence for chunk in chunks] or list(self._sequences)
        for active in dict.fromkeys(self._sequences[sequence][1] for sequence in failed_sequences):
            self._remove_request(active)
            self._reject_request(active.encoded, error)
        self._release_memory()

    def _disable_compilation(self, error: Exception) -> None:
        self._options.disable("compilation", format_exception(error))
        self.set_compiled_patches(CompiledPatches())

    def _release_memory(self) -> None:
        self.scheduler.reset(keeps_capacity=False)
        self.runner.cache.release()
        self.inputs.cache.clear()
        if self.graphs:
            self.graphs.clear()
        release_cached_memory()
