"""Records what an engine computes for fixed tokens, and measures how far two such records differ."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eyechart.cancellation import CancellationToken
from eyechart.errors import format_exception
from eyechart.models.base import RequestQueue
from eyechart.models.local.device import DeviceConfig
from eyechart.models.local.engine.compilation import CompiledPatches
from eyechart.models.local.engine.engine import Engine
from eyechart.models.local.engine.model_spec import UnsupportedModelError
from eyechart.models.local.engine.options import EngineOptions
from eyechart.models.local.engine.sequences import ForcedSequence
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Reply, Request

_FORCED_TEXT = "It is a red one, I think, but the light is poor"
_SCORED_TOKEN_COUNT = 512
_TRIAL_STEP_TOKENS = 200  # small, so that prompts are computed in chunks, beside decoding rows


@dataclass
class LogitTrace:
    """A `RequestState` that feeds fixed tokens and records log-probabilities after each."""

    prompt_token_ids: list[int]
    sequences: list[ForcedSequence]

    def build_reply(self) -> Reply:
        return Reply(error=self.sequences[0].error)


Traces = dict[Request, LogitTrace | str]  # a string is the error that prevented a trace


@dataclass(frozen=True)
class Tracer:
    model: Any
    processor: InputProcessor
    config: DeviceConfig
    rounds: Sequence[Sequence[Request]] = ()

    def record_traces(self, options: EngineOptions, compiled_patches: CompiledPatches | None = None) -> Traces:
        """Run the rounds on a new engine. An optimization that fails is recorded in `options.disabled`."""
        requests = [request for requests in self.rounds for request in requests]
        forced_token_ids = self.processor.tokenizer.encode(_FORCED_TEXT, add_special_tokens=False)
        vocabulary_size = self.model.config.get_text_config(decoder=True).vocab_size
        scored_token_ids = range(0, vocabulary_size, max(vocabulary_size // _SCORED_TOKEN_COUNT, 1))
        # A CUDA graph is replayed with new inputs only from the third step of one shape.
        min_length = 3 if self.model.device.type == "cpu" else 8
        traces: Traces = {}

        def create_state(request: Request, prompt_token_ids: list[int]) -> LogitTrace:
            # Unequal lengths, so that some rows leave the batch while others continue.
            sequence = ForcedSequence(forced_token_ids[: min_length + request.compute_key()[0] % 3], scored_token_ids)
            traces[request] = trace = LogitTrace(prompt_token_ids, [sequence])
            return trace

        config = replace(self.config, max_step_tokens=_TRIAL_STEP_TOKENS, max_num_seqs=8, max_generate_batch_size=4)
        try:
            engine = Engine(self.model, self.processor, config, options, create_state, is_trial=True)
        except Exception as error:
            message = str(error) if isinstance(error, UnsupportedModelError) else format_exception(error)
            return dict.fromkeys(requests, message)
        with closing(engine):
            if engine.packed is not None and compiled_patches:
                engine.packed.set_compiled_patches(compiled_patches)
            for round_requests in self.rounds:
                for replies in engine.generate_replies(RequestQueue(round_requests), CancellationToken()):
                    traces.update({round_requests[index]: reply.error for index, reply in replies if reply.error})
        return traces

    def record_noisy_traces(self) -> Traces:
        """Trace plain execution with one more rounding error in the output of every linear layer."""
        with _add_rounding_noise(self.model):
            return self.record_traces(EngineOptions.from_mode("plain"))


def measure_difference(expected: LogitTrace, actual: LogitTrace) -> float:
    """Return the standard deviation of the logits' difference relative to their own, averaged over the steps."""
    expected_values, actual_values = (
        np.maximum(trace.sequences[0].log_probabilities, -1e4) for trace in (expected, actual)
    )
    return float(((actual_values - expected_values).std(-1) / expected_values.std(-1)).mean())


@contextmanager
def _add_rounding_noise(model: Any) -> Iterator[None]:
    @cache
    def get_generator(device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(0)

    def perturb_output(_: Any, __: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        noise = torch.rand(output.shape, device=output.device, generator=get_generator(output.device)) * 2 - 1
        return (output * (1 + torch.finfo(output.dtype).eps * noise)).to(output.dtype)

    with ExitStack() as stack:
        for module in model.modules():
            if "Linear" in type(module).__name__ and not list(module.children()):
                stack.enter_context(module.register_forward_hook(perturb_output))
        yield
