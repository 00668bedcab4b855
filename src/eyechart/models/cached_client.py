"""A backend behind the reply store: stored replies are reused, and new ones are stored as they arrive."""

import logging
from array import array
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any, Protocol, runtime_checkable

import numpy as np

from eyechart.cancellation import CancellationToken
from eyechart.errors import ModelError
from eyechart.models.base import Backend, ReplyBatch
from eyechart.models.cost import CostLimit, Prices
from eyechart.models.reasoning import convert_to_reasoning, has_unopened_marker, may_be_truncated_reasoning
from eyechart.models.request_stream import Completion, RequestStream, compute_store_key
from eyechart.progress import ProgressCallback, ignore_progress
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import Reply, Request

_VERSION_PROBE_TOKENS = 16  # some providers reject a lower limit
_REASONING_PROBE_TOKENS = 1024

logger = logging.getLogger(__name__)


@runtime_checkable
class ServerBackend(Protocol):
    """A backend whose model can be replaced without a change of its identity."""

    def send_probe(self, max_tokens: int, cancellation: CancellationToken) -> Reply:
        """Return the reply to a trivial prompt, with `error` set if there is none."""


class CachedClient:
    """`ModelSession.open_client` creates one. Its attributes are for reading only."""

    def __init__(
        self,
        backend: Backend,
        store: ReplyStore,
        *,
        name: str = "",
        prices: Prices | None = None,
        cost_limit: CostLimit | None = None,
        on_progress: ProgressCallback = ignore_progress,
        on_caveat: Callable[[str], None] | None = None,
    ) -> None:
        self._cost_limit = cost_limit or CostLimit(CancellationToken())
        self.name = name
        self.backend = backend
        self.identity = backend.get_identity()
        self.cancellation = self._cost_limit.cancellation
        self.on_progress = on_progress
        self.error: ModelError | None = None
        self.received_count = 0
        self.versions: set[str] = set()  # that the server named in the replies returned so far
        self._store = store
        self._prices = prices
        self._has_token_counts = False
        self._min_stored_time = 0.0
        self._model_id = store.get_model_id(self.identity)
        previous_versions = store.get_metadata(f"served {self._model_id}")
        self._previous_versions = set(previous_versions.split("\n")) if previous_versions else set()
        self._received_versions: set[str] = set()
        self._received_hashes = array("Q")  # 8 bytes of each key, a tenth of the memory of a set
        self._reused_hashes = array("Q")
        self._on_caveat = on_caveat or cache(logger.warning)
        self._server = backend if isinstance(backend, ServerBackend) else None
        self._has_probed_version = False
        # "yes" if the chat template opens reasoning, "no" if a probe gave no sign of it, and otherwise None.
        self._opens_reasoning = store.get_metadata(f"opens reasoning {self._model_id}")
        self._has_finished_reply = False
        self._has_ambiguous_reply = False  # one was returned as text, but may be truncated reasoning

    @property
    def reused_count(self) -> int:
        """The number of distinct replies that were returned from the store and not received by this client."""
        return len(np.setdiff1d(self._reused_hashes, self._received_hashes))

    def ignore_replies_before(self, timestamp: float) -> None:
        """Request again the replies that were stored before this Unix time."""
        self._min_stored_time = timestamp

    def discard_outdated_versions(self) -> bool:
        """Return whether the replies returned so far are outdated, so that the caller must request them again.

        They are if the server has since named another version, or if truncated text has proved to be reasoning.
        """
        is_outdated = bool(self._received_versions and self.versions - self._received_versions)
        if is_outdated:
            self.versions.clear()
        if self._has_ambiguous_reply:
            self._probe_reasoning()
            if self._opens_reasoning == "yes":
                self._has_ambiguous_reply = False
                return True
        return is_outdated

    def has_stored_reply(self, request: Request) -> bool:
        return bool(self._store.get_replies(self._model_id, [compute_store_key(request)], self._min_stored_time))

    def create_stream(self) -> RequestStream[Any]:
        return RequestStream(self._get_stored_replies, lambda reused_count: self.on_progress(0, reused_count))

    def generate_completions[Tag](self, stream: RequestStream[Tag]) -> Generator[list[Completion[Tag]]]:
        """Complete each request of `stream`, including those that are submitted between two batches.

        A batch may be empty. The backend is called only for requests without a stored reply, and not after
        cancellation. A ModelError is recorded in `error` and cancels the remaining requests.
        """
        while stream.queued_count or stream.read_chunk():
            if stream.queued_count and self.cancellation.reason is None:
                yield from self._run_backend(stream)
            if self.cancellation.reason is not None:
                stream.cancel_requests()
            yield stream.take_completions()

    def get_replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Return one Reply for each request, in order."""
        stream: RequestStream[int] = self.create_stream()
        stream.set_requests(enumerate(requests))
        stream.set_expected_count(len(requests))
        replies = {}
        for completions in self.generate_completions(stream):
            for index, _, reply in completions:
                replies[index] = reply or self.make_cancelled_reply()
        return [replies[index] for index in range(len(requests))]

    def make_cancelled_reply(self) -> Reply:
        return Reply(error=f"not asked: {self.cancellation.reason}")

    def _run_backend[Tag](self, stream: RequestStream[Tag]) -> Generator[list[Completion[Tag]]]:
        try:
            for reply_batch in self.backend.generate_replies(stream, self.cancellation):
                if reply_batch:
                    self._store_replies(stream, reply_batch)
                yield stream.take_completions()
            if stream.in_flight_count and self.cancellation.reason is None:
                raise ModelError(f"the backend ended without a reply to {stream.in_flight_count:,} requests")
        except ModelError as error:
            self.error = error
            self.cancellation.reason = str(error)

    def _store_replies[Tag](self, stream: RequestStream[Tag], reply_batch: ReplyBatch) -> None:
        successful_replies = []
        for request_id, reply in reply_batch:
            key = stream.complete_request(request_id, self._prepare_reply(reply))
            if reply.error is None:
                successful_replies.append((key, reply))
                self._received_hashes.frombytes(key[-8:])
        self._store.put_replies(self._model_id, successful_replies)
        self.received_count += len(successful_replies)
        for _, reply in successful_replies:
            if reply.served_by:
                self.versions.add(reply.served_by)
                self._record_version(reply.served_by)
            if self._prices:
                self._record_cost(self._prices, reply)
        self.on_progress(len(reply_batch), 0)

    def _record_version(self, version: str) -> None:
        if version not in self._received_versions:
            self._received_versions.add(version)
            self._store.set_metadata(f"served {self._model_id}", "\n".join(sorted(self._received_versions)))

    def _record_cost(self, prices: Prices, reply: Reply) -> None:
        self._has_token_counts |= bool(reply.input_tokens or reply.output_tokens)
        cost = prices.compute_cost(reply.input_tokens, reply.output_tokens, reply.cached_tokens)
        self._cost_limit.add_cost(cost, has_token_counts=self._has_token_counts)

    def _get_stored_replies(self, keys: Sequence[bytes]) -> dict[bytes, Reply]:
        """Return the stored replies, without those of a version that the server no longer names."""
        stored_replies = self._store.get_replies(self._model_id, keys, self._min_stored_time)
        if not self._received_versions and any(reply.served_by for reply in stored_replies.values()):
            self._probe_version()
        current_versions = self._received_versions or self._previous_versions
        replies = {}
        for key, reply in stored_replies.items():
            if reply.served_by:
                if current_versions and reply.served_by not in current_versions:
                    continue
                self.versions.add(reply.served_by)
            replies[key] = self._prepare_reply(reply)
        self._reused_hashes.frombytes(b"".join([key[-8:] for key in replies]))
        return replies

    def _probe_version(self) -> None:
        """Ask the server for its version, at most once. A dry run is cancelled from the start, so it sends nothing."""
        if self._server is None or self._has_probed_version or self.cancellation.reason is not None:
            return
        self._has_probed_version = True
        reply = self._server.send_probe(_VERSION_PROBE_TOKENS, self.cancellation)
        for caveat in reply.caveats:  # replies that an older eyechart stored have none
            self._on_caveat(caveat)
        if reply.served_by:
            self._record_version(reply.served_by)
            if self._previous_versions and reply.served_by not in self._previous_versions:
                logger.warning("%s is now %s, so replies of other versions are not reused.", self.name, reply.served_by)
        else:
            logger.warning(
                "The version of %s could not be checked (%s). The stored replies of %s are used.",
                self.name,
                reply.error or "the response names none",
                ", ".join(sorted(self._previous_versions)) or "an earlier run",
            )

    def _probe_reasoning(self) -> None:
        """If every reply was truncated, none shows whether the template opens reasoning, but a longer one does."""
        if self._server is None or self._opens_reasoning or self._has_finished_reply or self.cancellation.reason:
            return
        reply = self._server.send_probe(_REASONING_PROBE_TOKENS, self.cancellation)
        if reply.error is None:
            self._set_opens_reasoning("yes" if has_unopened_marker(reply.text) else "no")

    def _set_opens_reasoning(self, value: str) -> None:
        self._opens_reasoning = value
        self._store.set_metadata(f"opens reasoning {self._model_id}", value)

    def _prepare_reply(self, reply: Reply) -> Reply:
        """Report the reply's caveats, and return it with truncated reasoning moved out of its text."""
        for caveat in reply.caveats:
            self._on_caveat(caveat)
        if may_be_truncated_reasoning(reply):
            if self._opens_reasoning == "yes":
                return convert_to_reasoning(reply)
            self._has_ambiguous_reply = True
        elif reply.error is None and self._opens_reasoning != "yes":
            self._has_finished_reply = True
            if has_unopened_marker(reply.text):
                self._set_opens_reasoning("yes")
        return reply
