"""A blocking backend over an event loop in a dedicated thread, which leaves a notebook's loop untouched."""

import asyncio
import math
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.config.redaction import digest_secrets, find_secrets, redact_secrets
from eyechart.errors import SettingError
from eyechart.models.base import POLL_SECONDS, ReplyBatch, RequestSource
from eyechart.models.image_groups import ImageGroup, ImageGroupReader
from eyechart.models.openai_api.connection import Connection
from eyechart.models.openai_api.dispatcher import RequestDispatcher
from eyechart.models.openai_api.endpoints import read_variables, resolve_endpoint
from eyechart.models.openai_api.image_encoding import EncodedImageCache
from eyechart.models.openai_api.ollama import TruncationDetector
from eyechart.models.openai_api.payloads import PayloadBuilder
from eyechart.models.openai_api.retry import RetryingClient, cancel_task
from eyechart.models.openai_api.served_model import ServedModel, fetch_served_model
from eyechart.types import ExecutionStatistics, Reply

_DEFAULT_PARALLEL = 16
_DEFAULT_TIMEOUT_SECONDS = 600.0
_MAX_GROUP_SIZE = 64
_MAX_QUEUED_COUNT = 8192


class OpenAIBackend:
    def __init__(self, name: str, settings: ModelSettings) -> None:
        variables = read_variables()
        self._settings = settings
        self._parallel = _DEFAULT_PARALLEL if settings.parallel is None else settings.parallel
        if self._parallel < 1:
            raise SettingError(f"--parallel must be at least 1, not {self._parallel}")
        self.window = _MAX_GROUP_SIZE * max(self._parallel, _DEFAULT_PARALLEL)
        # Enough requests for each slot to start on another image, even if every group has the maximum size.
        self._max_unanswered_count = min(self.window, _MAX_QUEUED_COUNT) + 2 * self._parallel
        self._endpoint = resolve_endpoint(name, settings.base_url, variables)
        self._endpoint.secrets |= find_secrets(settings.api_fields) | find_secrets(settings.template)
        self._timeout_seconds = _parse_timeout(variables.get("EYECHART_API_TIMEOUT"))
        self._payloads = PayloadBuilder(self._endpoint, settings)
        self._connection = Connection(self._endpoint)
        self._client = RetryingClient(self._connection, self._payloads, self._parallel, self._timeout_seconds)
        self._image_cache = EncodedImageCache(self._endpoint.limits)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="eyechart-api", daemon=True)
        self._thread.start()

    def get_identity(self) -> dict[str, Any]:
        served_model = ServedModel()
        if self._endpoint.is_compatible_server:  # the providers' model lists contain no versions
            served_model = asyncio.run_coroutine_threadsafe(fetch_served_model(self._connection), self._loop).result()
        if served_model.server_type is not None:
            self._payloads.set_server_type(served_model.server_type)
        if served_model.server_type == "ollama":
            self._client.truncation_detector = TruncationDetector(self._connection)
        # A credential cannot change a reply, but a template argument can.
        api_fields = redact_secrets(self._settings.api_fields)
        if isinstance(api_fields.get("chat_template_kwargs"), dict):
            api_fields["chat_template_kwargs"] = digest_secrets(self._settings.api_fields["chat_template_kwargs"])
        identity: dict[str, Any] = {
            "provider": self._endpoint.provider,
            "endpoint": self._endpoint.url,
            "model": self._endpoint.model,
            "api_fields": api_fields,
            "template": digest_secrets(self._settings.template),
            "served": served_model.checkpoint,
        }
        if self._payloads.dialect.version > 1:
            identity["dialect_version"] = self._payloads.dialect.version
        return identity

    def send_probe(self, max_tokens: int, cancellation: CancellationToken) -> Reply:
        """Implements `ServerBackend`. A separate client keeps the probe's short latency out of the hedging delay."""
        client = RetryingClient(self._connection, self._payloads, 1, self._timeout_seconds)
        future = asyncio.run_coroutine_threadsafe(client.send_probe(max_tokens), self._loop)
        while cancellation.reason is None:
            with suppress(TimeoutError):
                return future.result(POLL_SECONDS)
        future.cancel()
        return Reply(error=cancellation.reason)

    def generate_replies(self, source: RequestSource, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        replies: queue.SimpleQueue[tuple[int, Reply]] = queue.SimpleQueue()
        reader = ImageGroupReader(source, _MAX_GROUP_SIZE)
        dispatcher = RequestDispatcher(cancellation, replies.put, self._client, self._image_cache, self._parallel)
        future = asyncio.run_coroutine_threadsafe(dispatcher.run(), self._loop)
        unanswered_count = 0
        try:
            while not (future.done() and replies.empty()):
                if cancellation.abort_in_flight and future.cancel():
                    # Wait for one iteration of the loop, so that the replies that it has read are in the queue.
                    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()
                if cancellation.reason is None and not future.done():
                    groups = _take_groups(reader, self._max_unanswered_count - unanswered_count)
                    if groups:
                        unanswered_count += sum(map(len, groups))
                        self._loop.call_soon_threadsafe(dispatcher.add_groups, groups)
                if not unanswered_count:
                    return
                reply_batch = _drain_queue(replies)
                unanswered_count -= len(reply_batch)
                yield reply_batch
            if not future.cancelled():
                future.result()
        finally:
            future.cancel()

    def get_statistics(self) -> ExecutionStatistics | None:
        return None

    def close(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._close_connections(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close_connections(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                cancel_task(task)
            await asyncio.wait(tasks, timeout=1)
        await self._connection.close()


def _take_groups(reader: ImageGroupReader, request_count: int) -> list[ImageGroup]:
    """Take complete groups until they contain `request_count` requests or none is ready."""
    groups = []
    while request_count > 0:
        group = reader.take_group()
        if not group:
            break
        groups.append(group)
        request_count -= len(group)
    return groups


def _drain_queue(replies: queue.SimpleQueue[tuple[int, Reply]]) -> ReplyBatch:
    """Return the queued replies, after waiting at most POLL_SECONDS for the first."""
    try:
        reply_batch = [replies.get(timeout=POLL_SECONDS)]
    except queue.Empty:
        return []
    return reply_batch + [replies.get() for _ in range(replies.qsize())]


def _parse_timeout(value: str | None) -> float:
    with suppress(ValueError):
        seconds = float(value or _DEFAULT_TIMEOUT_SECONDS)
        if 0 < seconds < math.inf:
            return seconds
    raise SettingError(f"EYECHART_API_TIMEOUT must be a number of seconds above 0, not {value!r}")
