"""The backend for a custom model: any object with `version` and `generate`."""

import inspect
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import msgspec

from eyechart.batching import run_with_bisection
from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.errors import ImageError, InputError, ModelError, format_exception
from eyechart.models.base import ReplyBatch, RequestSource
from eyechart.models.object_identity import ObjectIdentity
from eyechart.registry import import_object
from eyechart.types import ExecutionStatistics, Reply, Request

_DEFAULT_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 256
_FAST_BATCH_SECONDS = 0.01
_MAX_CONSECUTIVE_FAILURES = 20
_MAX_PROBABILITY_SUM = 1.05  # allows for rounding and half precision

_RequestBatch = Sequence[tuple[int, Request]]


class Model(Protocol):
    @property
    def version(self) -> str:
        """Change it when something outside the object, such as a file that it reads, can change the replies."""

    def generate(self, requests: Sequence[Request]) -> Iterable[str | Reply]:
        """Return or yield one reply for each request, in order."""


class CustomBackend:
    window = 1024

    def __init__(self, model: Model | str, settings: ModelSettings) -> None:
        self._model = instantiate_model(model) if isinstance(model, str) else model
        self.name = f"{type(self._model).__module__}:{type(self._model).__qualname__}"
        generate = getattr(self._model, "generate", None)
        if not callable(generate) or not getattr(self._model, "version", None):
            raise InputError(f"{self.name} must have a `generate(requests)` method and a `version` for its cache key")
        self._identity = ObjectIdentity(self._model)
        default_batch_size = 1 if inspect.isgeneratorfunction(generate) else _DEFAULT_BATCH_SIZE
        self._batch_size = self._min_batch_size = settings.batch_size or default_batch_size
        self._max_batch_size = settings.batch_size or _MAX_BATCH_SIZE
        self._failure_count = 0  # since the last successful call
        self._batch_seconds = 0.0  # spent in `generate` on the current batch

    def get_identity(self) -> dict[str, Any]:
        return self._identity.fields

    def generate_replies(self, source: RequestSource, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        while not cancellation.reason:
            batch = list(islice(iter(source.take_request, None), self._batch_size))
            if not batch:
                return
            self._batch_seconds = 0.0
            yield from self._generate_batch(batch, cancellation)
            # A killed process loses the batch in flight, so batches grow only while they are fast.
            if self._batch_seconds >= _FAST_BATCH_SECONDS:
                self._batch_size = max(self._batch_size // 2, self._min_batch_size)
            elif len(batch) == self._batch_size:
                self._batch_size = min(2 * self._batch_size, self._max_batch_size)

    def get_statistics(self) -> ExecutionStatistics | None:
        return None

    def close(self) -> None:
        self._identity.record_side_effects()  # the user owns the object, so it is not closed

    def _generate_batch(self, batch: _RequestBatch, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        for items, outcome in run_with_bisection(self._call_model, batch):
            if not isinstance(outcome, Exception):
                self._failure_count = 0
                yield [
                    (request_id, self._validate_reply(reply, request))
                    for (request_id, request), reply in zip(items, outcome, strict=True)
                ]
            elif len(items) == 1:
                yield from self._report_failure(items[0][0], outcome)
            if cancellation.reason:
                return

    def _report_failure(self, request_id: int, error: Exception) -> Iterator[ReplyBatch]:
        if isinstance(error, ImageError):
            yield [(request_id, Reply(error=str(error)))]
            return
        message = format_exception(error)
        yield [(request_id, Reply(error=message))]
        self._failure_count += 1
        if self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
            raise ModelError(f"{self.name} failed {self._failure_count} consecutive requests: {message}") from error

    def _call_model(self, batch: _RequestBatch) -> list[str | Reply]:
        requests = [request for _, request in batch]
        start_time = time.monotonic()
        try:
            result = self._model.generate(requests)
            replies = [] if isinstance(result, str) else list(result)
        finally:
            self._batch_seconds += time.monotonic() - start_time
        if len(replies) != len(batch):
            raise ModelError(f"{self.name}.generate must return one reply for each request")
        return replies

    def _validate_reply(self, reply: object, request: Request) -> Reply:
        choice_count = len(request.decoding.choices)
        if isinstance(reply, str) and reply.isascii() and not choice_count:
            return Reply(str(reply))
        if not isinstance(reply, str | Reply):
            return Reply(error=f"{self.name}.generate must return str or Reply items, not {type(reply).__name__}")
        try:
            reply = _convert_reply(Reply(reply) if isinstance(reply, str) else reply)
        except (msgspec.ValidationError, ValueError) as error:
            raise ModelError(f"{self.name} returned an invalid Reply: {str(error).replace('$.', '')}") from error
        if reply.error is None and len(reply.probabilities or ()) != choice_count:
            raise ModelError(f"{self.name} must return a Reply with one probability for each of `decoding.choices`")
        return reply


def _convert_reply(reply: Reply) -> Reply:
    """Return a Reply that can be stored, since its constructor checks no types. None selects a field's default."""
    if reply.text is None and reply.error is None and reply.probabilities is None and reply.reasoning is None:
        return Reply(error="the model returned a Reply whose text is None")
    fields = {name: _convert_field(value) for name, value in msgspec.structs.asdict(reply).items() if value is not None}
    reply = msgspec.convert(fields, Reply)
    if not all(0 <= count < 2**31 for count in (reply.input_tokens, reply.output_tokens, reply.cached_tokens)):
        raise ValueError("a token count must be from 0 to 2**31")
    if not reply.probabilities:
        return reply
    total = sum(reply.probabilities)
    if not (all(value >= 0 for value in reply.probabilities) and total <= _MAX_PROBABILITY_SUM):
        raise ValueError(
            f"`probabilities` must be at least 0 and sum to at most 1, not logarithms or logits ({total:g})"
        )
    if math.isclose(total, 1):
        return reply
    probabilities = tuple(value / total if total else 1 / len(reply.probabilities) for value in reply.probabilities)
    mass = min(total, 1) if reply.choice_mass is None else reply.choice_mass
    return msgspec.structs.replace(reply, probabilities=probabilities, choice_mass=mass)


def _convert_field(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # replaces lone surrogates
    if hasattr(value, "tolist"):  # a NumPy or torch value
        return value.tolist()
    return list(map(_convert_field, value)) if isinstance(value, list | tuple) else value


def instantiate_model(reference: str) -> Model:
    """Import `package.module:name`, and call it if it is a class or a factory. Raises ModelError."""
    try:
        target = import_object(reference)
        model: Model = target() if isinstance(target, type) or not hasattr(target, "generate") else target
    except Exception as error:
        raise ModelError(
            f"{reference} does not load ({format_exception(error)}). A model is a Hub id, a directory, "
            "openai:MODEL, azure:DEPLOYMENT, gemini:MODEL or package.module:Class."
        ) from error
    return model
