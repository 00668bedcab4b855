"""The protocol between the runner and a backend."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from eyechart.cancellation import CancellationToken
from eyechart.types import ExecutionStatistics, Reply, Request

# Replies that are ready, each with the id of its request.
ReplyBatch = list[tuple[int, Reply]]

# How long a backend waits for remote work before it yields an empty batch. The caller may be driving another backend.
POLL_SECONDS = 0.005


class MetadataStore(Protocol):
    """Persistent key-value data that a backend may keep between runs."""

    def get_metadata(self, name: str) -> str | None: ...
    def get_all_metadata(self) -> dict[str, str]: ...
    def set_metadata(self, name: str, value: str) -> None: ...
    def get_file_digests(self, paths: Sequence[str]) -> dict[str, str]: ...


class RequestSource(Protocol):
    """The stream from which a backend takes requests. Only the thread that iterates `generate_replies` uses it."""

    @property
    def remaining_count(self) -> int:
        """An estimate of the number of requests still to come, including those that are not ready yet."""

    def take_request(self) -> tuple[int, Request] | None:
        """Return the next request with its id, or None if none is ready. A yielded reply can make more ready."""


class RequestQueue:
    """A `RequestSource` for requests that are already in memory. Ids count from 0."""

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        self._requests = deque(enumerate(requests))

    @property
    def remaining_count(self) -> int:
        return len(self._requests)

    def take_request(self) -> tuple[int, Request] | None:
        return self._requests.popleft() if self._requests else None


class Backend(Protocol):
    window: int  # the number of images whose requests keep it busy; it sizes the tree search and a replica's queue

    def get_identity(self) -> dict[str, Any]:
        """Return everything about the model that can change a reply, as JSON data without secrets. Loads no weights."""

    def generate_replies(self, source: RequestSource, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        """Take requests from `source` as capacity allows, and yield each reply with its request id when it is ready.

        Requests on one image are adjacent. A failed request gets a Reply with `error` set. If the model as a whole
        fails, this yields the finished replies and raises ModelError. A batch may be empty, so that the caller can
        do other work. The iterator ends when nothing is in flight and `source` has no request ready, or after
        cancellation. It can then be called again.
        """

    def get_statistics(self) -> ExecutionStatistics | None:
        """Return the totals since this backend was opened, or None if it has run no local model."""

    def close(self) -> None: ...
