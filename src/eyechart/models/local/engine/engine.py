"""Runs a stream of requests on a loaded model, each in the fastest mode validated for its prompt kind."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from eyechart.cancellation import CancellationToken
from eyechart.errors import ModelError
from eyechart.models.base import ReplyBatch, RequestSource
from eyechart.models.local.device import DeviceConfig
from eyechart.models.local.engine.generate_executor import GenerateExecutor
from eyechart.models.local.engine.options import EngineOptions, get_prompt_kind
from eyechart.models.local.engine.packed_executor import PackedExecutor
from eyechart.models.local.engine.request_state import RequestStateFactory, StateFactory
from eyechart.models.local.engine.results import ResultCollector
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Request


class Engine:
    def __init__(
        self,
        model: Any,
        processor: InputProcessor,
        config: DeviceConfig,
        options: EngineOptions,
        create_state: StateFactory | None = None,
        *,
        is_trial: bool = False,
    ) -> None:
        """Raises UnsupportedModelError if `options` selects packed execution and the model does not allow it.

        With `is_trial`, a failure is the error of its requests, and does not lead to a slower mode.
        """
        self.model = model
        self.processor = processor
        self.config = config
        self.options = options
        self.results = ResultCollector(None if is_trial else processor.token_limit_flag)
        create_state = create_state or RequestStateFactory(model, processor)
        self.fallback = GenerateExecutor(model, processor, config, create_state, self.results)
        self.packed: PackedExecutor | None = None
        if "packed" in options.modes.values():
            with torch.inference_mode():
                on_failure = None if is_trial else partial(self.fallback.add_request, mode="plain")
                self.packed = PackedExecutor(model, processor, config, options, create_state, self.results, on_failure)

    @property
    def pending_count(self) -> int:
        return len(self.fallback) + (0 if self.packed is None else len(self.packed))

    def add_request(self, request_id: int, request: Request) -> None:
        kind = get_prompt_kind(request)
        mode = self.options.modes[kind]
        if mode == "packed" and self.packed is not None:
            self.packed.inputs.add_request(request_id, request)
            return
        if kind in self.options.mode_reasons:
            self.results.record_fallback(f"prompts with {kind.replace('_', ' ')}", self.options.mode_reasons[kind])
        self.fallback.add_request(request_id, request, mode)

    @torch.inference_mode()
    def generate_replies(
        self, source: RequestSource, cancellation: CancellationToken, before_step: Callable[[], None] = lambda: None
    ) -> Iterator[ReplyBatch]:
        """Implements `Backend.generate_replies`. `before_step` is called whenever the device is idle."""
        statistics = self.results.statistics
        try:
            while not cancellation.abort_in_flight:
                before_step()
                start_time = time.perf_counter()
                self._take_requests(source, cancellation)
                if self.packed is not None and len(self.packed) and not self.fallback.has_full_batch:
                    self.packed.launch_step()
                    # The caller stores the previous step's replies, and the next images are encoded, during this step.
                    yield self.results.take_replies()
                    self._take_requests(source, cancellation)
                    if not cancellation.abort_in_flight:
                        self.packed.prepare_requests()
                    self.packed.finish_step()
                elif len(self.fallback):
                    self.fallback.run_batch(cancellation)
                    yield self.results.take_replies()
                elif replies := self.results.take_replies():
                    yield replies
                else:
                    break
                statistics.seconds += time.perf_counter() - start_time
            if replies := self.results.take_replies():
                yield replies
        except ModelError:
            yield self.results.take_replies()
            raise
        finally:
            self.results.take_replies()
            self._drop_requests()

    def close(self) -> None:
        if self.packed is not None:
            self.packed.inputs.close()
            self.packed = None

    def _take_requests(self, source: RequestSource, cancellation: CancellationToken) -> None:
        packed = self.packed
        if cancellation.reason:
            self.fallback.clear()
            if packed is not None:
                packed.inputs.clear()
            return
        while not self.fallback.has_full_batch and not (packed is not None and packed.inputs.is_full):
            item = source.take_request()
            if item is None:
                break
            self.add_request(*item)
        if packed is not None:
            packed.upcoming_request_count = source.remaining_count

    def _drop_requests(self) -> None:
        self.fallback.clear()
        if self.packed is not None:
            self.packed.clear()
