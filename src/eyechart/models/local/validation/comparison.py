"""Compares an engine configuration with the model's own `generate`, one request at a time."""

from collections.abc import Collection
from dataclasses import replace

from eyechart.models.local.engine.compilation import CompiledPatches
from eyechart.models.local.engine.options import PROMPT_KINDS, EngineOptions, PromptKind, get_prompt_kind
from eyechart.models.local.validation.traces import LogitTrace, Tracer, measure_difference

_FLOAT32_TOLERANCE = 2e-4  # relative to the logits' standard deviation
_NOISE_FACTOR = 3  # a difference of up to this many times the measured rounding noise passes


class Reference:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        traces = tracer.record_traces(EngineOptions.from_mode("plain"))
        # A request that fails here is unsupported by the model.
        self.errors = {request: trace for request, trace in traces.items() if isinstance(trace, str)}
        self.traces = {request: trace for request, trace in traces.items() if isinstance(trace, LogitTrace)}
        self._tolerance: float | None = None

    def find_errors(
        self,
        options: EngineOptions,
        compiled_patches: CompiledPatches | None = None,
        kinds: Collection[PromptKind] = PROMPT_KINDS,
    ) -> dict[PromptKind, str]:
        """Return an error message for each of `kinds` on which `options` disagrees with the reference."""
        selected = {request for request in self.traces if get_prompt_kind(request) in kinds}
        rounds = [[request for request in requests if request in selected] for requests in self.tracer.rounds]
        errors: dict[PromptKind, str] = {}
        for request, actual in replace(self.tracer, rounds=rounds).record_traces(options, compiled_patches).items():
            if error := self._compare_traces(self.traces[request], actual, options):
                errors.setdefault(get_prompt_kind(request), error)
        return errors

    def _compare_traces(self, expected: LogitTrace, actual: LogitTrace | str, options: EngineOptions) -> str | None:
        if isinstance(actual, str):
            return actual[:200]
        if actual.prompt_token_ids != expected.prompt_token_ids:
            return "the prompt's tokens differ"
        difference = measure_difference(expected, actual)
        if difference <= _FLOAT32_TOLERANCE:
            return None
        # oneDNN replaces the model's own layers, so its errors would be measured as noise.
        if self._tolerance is None and "onednn" not in options.optimizations:
            self._tolerance = self._measure_tolerance()
        return None if difference <= (self._tolerance or 0) else f"the logits differ by {difference:.2%}"

    def _measure_tolerance(self) -> float:
        """Return the largest difference that rounding explains, on this model in its own dtype."""
        noisy_traces = self.tracer.record_noisy_traces()
        pairs = [(expected, noisy_traces[request]) for request, expected in self.traces.items()]
        noise = [measure_difference(expected, noisy) for expected, noisy in pairs if isinstance(noisy, LogitTrace)]
        return _NOISE_FACTOR * max(noise, default=0)
