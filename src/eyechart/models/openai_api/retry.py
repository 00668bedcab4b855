"""Sends a request with retries and hedging, and distinguishes a failing request from a failing server."""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import msgspec
from PIL import Image
from tenacity import RetryCallState

from eyechart.models.openai_api import backoff
from eyechart.models.openai_api.backoff import Predicate
from eyechart.models.openai_api.connection import Connection
from eyechart.models.openai_api.errors import ApiError, ApiErrorType
from eyechart.models.openai_api.image_encoding import EncodedImage, encode_pixels
from eyechart.models.openai_api.ollama import TruncationDetector
from eyechart.models.openai_api.payloads import PayloadBuilder
from eyechart.models.openai_api.responses import parse_reply, validate_choices
from eyechart.models.openai_api.sampling import truncate_at_stop
from eyechart.models.reasoning import convert_to_reasoning, may_be_truncated_reasoning
from eyechart.types import Message, Reply, Request, SamplingParams

OUTAGE_SECONDS = 20.0  # how long a server that has replied before may fail every call
MIN_HEDGE_DELAY_SECONDS = 15.0  # the minimum delay before a hedged call
PROBE_PROMPT = "Say OK."
_PROBE_ATTEMPT_COUNT = 3
_PROBE_TIMEOUT_SECONDS = 120.0
_MAX_RETRY_AFTER_SECONDS = 300.0
_HEALTH_CHECK_THRESHOLD = 8  # requests that failed since the last reply
_MIN_KEY_LENGTH = 16  # shorter keys are placeholders such as "none", and are not redacted from replies

logger = logging.getLogger(__name__)


class RetryingClient:
    def __init__(self, connection: Connection, payloads: PayloadBuilder, parallel: int, timeout_seconds: float) -> None:
        self.max_latency = 0.0  # of the successful calls, in seconds
        self.truncation_detector: TruncationDetector | None = None
        self._connection = connection
        self._payloads = payloads
        self._timeout_seconds = timeout_seconds
        self._redact = partial(connection.endpoint.redact_secrets, min_length=_MIN_KEY_LENGTH)
        self._reply_count = 0
        self._failed_keys: set[bytes] = set()  # since the last reply
        self._health_check_threshold = min(_HEALTH_CHECK_THRESHOLD, parallel + 1)
        self._health_check_lock = asyncio.Lock()
        self._warn_once = cache(logger.warning)

    async def send_request(
        self, request: Request, images: Sequence[EncodedImage], is_stopping: Predicate
    ) -> Reply | None:
        """Return the reply, or None if `is_stopping` returns True first. Raise ModelError if no request can succeed."""
        counter = backoff.AttemptCounter()

        async def send_attempt() -> Reply | None:
            if is_stopping():
                return None
            counter.start_attempt(self._reply_count)
            reply = await self._fetch_reply(request, images, self._timeout_seconds, is_stopping)
            if self.truncation_detector:
                fetch_reply = partial(self._fetch_reply, timeout_seconds=self._timeout_seconds, is_stopping=is_stopping)
                if error := await self.truncation_detector.find_error(request, images, reply, fetch_reply):
                    return Reply(error=error)
            return reply

        async def handle_error(state: RetryCallState) -> None:
            counter.record_error(state)
            await self._diagnose_error(state, request, is_stopping)

        retrying = backoff.create_retrying(
            is_stopping,
            after=handle_error,
            stop=backoff.is_last_attempt,
            retry_error_callback=lambda state: Reply(error=self._connection.format_error(backoff.get_error(state))),
        )
        return await retrying(send_attempt)

    async def send_probe(self, max_tokens: int) -> Reply:
        """Send a trivial prompt without an image. A failure is the reply's `error`, after at most three attempts."""
        params = SamplingParams(max_tokens)
        timeout_seconds = min(self._timeout_seconds, _PROBE_TIMEOUT_SECONDS)
        for attempt_index in range(_PROBE_ATTEMPT_COUNT):
            await asyncio.sleep(attempt_index * backoff.BACKOFF_SECONDS)
            request = Request((Message("user", (PROBE_PROMPT,)),), params)
            try:
                return await self._fetch_reply(request, [], timeout_seconds, is_stopping=lambda: True)  # no hedging
            except ApiError as error:
                message = self._connection.format_error(error)
                if error.type is ApiErrorType.INVALID_REQUEST and params.max_tokens:
                    params = SamplingParams()  # some reasoning models reject a limit below their thinking budget
                elif error.type not in backoff.MAX_ATTEMPTS or error.type is ApiErrorType.TIMEOUT:
                    break
        return Reply(error=message)

    async def _fetch_reply(
        self, request: Request, images: Sequence[EncodedImage], timeout_seconds: float, is_stopping: Predicate
    ) -> Reply:
        """Make one attempt. If the server rejects a field that has a fallback, resend the request with that."""
        validate_choices(request.decoding.choices)
        unsupported_fields = set(self._payloads.unsupported_fields)
        while True:
            fields = self._payloads.build_fields(request, unsupported_fields)
            payload = self._payloads.encode_payload(request, images, fields)
            try:
                body = await self._post_with_hedging(payload, timeout_seconds, is_stopping)
                break
            except ApiError as error:
                rejected_fields = self._payloads.find_unsupported_fields(error.message, fields)
                if error.type is not ApiErrorType.INVALID_REQUEST or rejected_fields <= unsupported_fields:
                    raise
                unsupported_fields |= rejected_fields
        reply = parse_reply(body, request.decoding.choices, self._redact)
        # Only now, because an error message may merely quote a field.
        self._payloads.unsupported_fields |= unsupported_fields
        self._reply_count += 1
        self._failed_keys.clear()
        if self._payloads.enables_thinking and may_be_truncated_reasoning(reply):
            reply = convert_to_reasoning(reply)
        caveats = self._payloads.get_caveats(request, fields)
        caveats += tuple({image.caveat: None for image in images if image.caveat})
        if request.decoding.choices and reply.probabilities is None:
            caveats += ("Some replies have no probabilities, because no choice is in their top_logprobs.",)
        return truncate_at_stop(msgspec.structs.replace(reply, caveats=caveats), request.decoding.stop)

    async def _post_with_hedging(self, payload: bytes, timeout_seconds: float, is_stopping: Predicate) -> str:
        """An unusually slow call may be hung or still reasoning, so it stays open while a duplicate is sent."""
        start_time = time.monotonic()
        delay_factor = 1.0
        primary_call = asyncio.create_task(self._post_payload(payload, timeout_seconds))
        calls = {primary_call}
        try:
            while True:
                done, _ = await asyncio.wait(
                    calls, timeout=MIN_HEDGE_DELAY_SECONDS / 15, return_when=asyncio.FIRST_COMPLETED
                )
                for call in sorted(done, key=lambda call: call.exception() is not None):
                    try:
                        return call.result()
                    except ApiError as error:
                        if call is primary_call or error.type is ApiErrorType.UNREACHABLE:
                            raise
                        calls.remove(call)
                        delay_factor /= 3  # replace a failed duplicate sooner
                hedge_delay = delay_factor * max(MIN_HEDGE_DELAY_SECONDS, 5 * self.max_latency)
                if time.monotonic() - start_time > hedge_delay and self._reply_count and not is_stopping():
                    calls.add(asyncio.create_task(self._post_payload(payload, timeout_seconds)))
                    delay_factor *= 4
        finally:
            for call in calls:
                cancel_task(call)

    async def _post_payload(self, payload: bytes, timeout_seconds: float) -> str:
        start_time = time.monotonic()
        body = await self._connection.call_api("chat/completions", payload, timeout_seconds)
        self.max_latency = max(self.max_latency, time.monotonic() - start_time)
        return body

    async def _diagnose_error(self, state: RetryCallState, request: Request, is_stopping: Predicate) -> None:
        """Raise ModelError unless the error may be transient or specific to `request`."""
        error = backoff.get_error(state)
        self._raise_if_fatal(error)
        if error.type is ApiErrorType.RATE_LIMITED:
            self._warn_once("The server is rate limiting requests, so some are delayed. Lower --parallel to avoid it.")
            if not backoff.is_last_attempt(state):
                return
        if error.type is ApiErrorType.CONTENT_FILTER:
            return
        self._failed_keys.add(request.compute_key())
        reply_count = self._reply_count

        def is_resolved() -> bool:
            return is_stopping() or self._reply_count > reply_count

        may_be_outage = error.type is ApiErrorType.UNREACHABLE or len(self._failed_keys) >= self._health_check_threshold
        rejects_field = error.type is ApiErrorType.INVALID_REQUEST and self._find_mentioned_fields(error, request)
        may_be_misconfigured = rejects_field or error.type in (ApiErrorType.FORBIDDEN, ApiErrorType.NOT_FOUND)
        if may_be_outage or (may_be_misconfigured and not reply_count):
            async with self._health_check_lock:
                if error.type is ApiErrorType.TRANSIENT:  # errors arrive sooner than replies, so wait for a reply
                    await backoff.sleep_until(is_resolved, 8 * backoff.BACKOFF_SECONDS)
                await self._check_health(request, is_resolved)

    async def _check_health(self, request: Request, is_resolved: Predicate) -> None:
        """Send a trivial request with the settings of `request`. If it fails too, raise ModelError."""
        image_refs = request.images[:1]
        system_messages = [message for message in request.turns if message.role == "system"]
        probe = Request((*system_messages, Message("user", (*image_refs, "Reply with OK."))), request.decoding)
        images = [encode_pixels(Image.new("RGB", (64, 64), "gray"), sys.maxsize) for _ in image_refs]
        timeout_seconds = min(self._timeout_seconds, max(60, 5 * self.max_latency))
        deadline = time.monotonic() + (OUTAGE_SECONDS if self._reply_count else 8 * backoff.BACKOFF_SECONDS)

        async def send_probe() -> None:
            if not is_resolved():
                await self._fetch_reply(probe, images, timeout_seconds, is_stopping=lambda: True)  # no hedging
                self._health_check_threshold *= 2  # so that many consecutive invalid requests cause few probes

        def handle_error(state: RetryCallState) -> None:
            error = backoff.get_error(state)
            self._raise_if_fatal(error)
            can_retry = error.type in backoff.MAX_ATTEMPTS and time.monotonic() <= deadline
            if not can_retry and not is_resolved():
                raise self._connection.make_model_error(error, self._get_hint(error, request))

        await backoff.create_retrying(is_resolved, after=handle_error)(send_probe)

    def _raise_if_fatal(self, error: ApiError) -> None:
        if error.type in (ApiErrorType.AUTHENTICATION, ApiErrorType.FATAL):
            raise self._connection.make_model_error(error)
        if (error.retry_after or 0) > _MAX_RETRY_AFTER_SECONDS:
            raise self._connection.make_model_error(error, f"The server's Retry-After is {error.retry_after:,.0f} s.")

    def _get_hint(self, error: ApiError, request: Request) -> str:
        if error.type is ApiErrorType.TIMEOUT:
            return "If the server is only slow, raise EYECHART_API_TIMEOUT or lower --parallel."
        if "temperature" in self._find_mentioned_fields(error, request):
            return "To use the model's default temperature, add --api-field temperature=null."
        return "" if error.type is ApiErrorType.UNREACHABLE else "A trivial request with the same settings fails too."

    def _find_mentioned_fields(self, error: ApiError, request: Request) -> set[str]:
        fields = self._payloads.build_fields(request, self._payloads.unsupported_fields)
        return self._payloads.find_mentioned_fields(error.message, fields)


def cancel_task(task: asyncio.Task[Any]) -> None:
    """Cancel `task` and retrieve its exception, so that asyncio does not log it."""
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
