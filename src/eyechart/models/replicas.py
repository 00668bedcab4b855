"""One replica of a backend, inside a Ray worker."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from eyechart.cancellation import CancellationToken
from eyechart.errors import ModelError
from eyechart.models.base import Backend, MetadataStore, ReplyBatch
from eyechart.types import ExecutionStatistics, Request

BackendFactory = Callable[[MetadataStore], tuple[str, Backend]]

_TIME_SLICE_SECONDS = 0.1


class BackendInfo(NamedTuple):
    name: str
    identity: dict[str, Any]
    window: int


@dataclass(frozen=True, kw_only=True)
class ReplicaTask:
    epoch: int  # a new value discards the requests of the previous one
    requests: list[tuple[int, Request]]
    remaining_count: int  # an estimate of the requests that this replica will get later
    cancellation_reason: str | None


@dataclass(frozen=True, kw_only=True)
class ReplicaOutput:
    statistics: ExecutionStatistics | None
    replies: ReplyBatch
    taken_count: int  # requests that the backend took from its queue during this task
    is_idle: bool  # the backend has no request in flight
    error: str | None  # the message of the backend's ModelError


class _ReplicaQueue:
    """The `RequestSource` of a replica's backend."""

    def __init__(self) -> None:
        self.requests: deque[tuple[int, Request]] = deque()
        self.unsent_count = 0

    @property
    def remaining_count(self) -> int:
        return len(self.requests) + self.unsent_count

    def take_request(self) -> tuple[int, Request] | None:
        return self.requests.popleft() if self.requests else None


class BackendReplica:
    """Each task adds requests and runs the backend for one time slice. The batch stays in flight between tasks."""

    def __init__(self, open_backend: BackendFactory, store: MetadataStore) -> None:
        self._name, self._backend = open_backend(store)
        self._start_epoch(0)

    def _start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._queue = _ReplicaQueue()
        self._cancellation = CancellationToken()
        self._reply_batches: Iterator[ReplyBatch] | None = None

    def get_info(self) -> BackendInfo:
        return BackendInfo(self._name, self._backend.get_identity(), self._backend.window)

    def run_task(self, task: ReplicaTask) -> ReplicaOutput:
        if task.epoch != self._epoch:
            self._start_epoch(task.epoch)
        self._queue.requests.extend(task.requests)
        self._queue.unsent_count = task.remaining_count
        self._cancellation.reason = self._cancellation.reason or task.cancellation_reason
        queued_count = len(self._queue.requests)
        replies: ReplyBatch = []
        error_message = None
        try:
            if self._reply_batches is None and queued_count and not self._cancellation.reason:
                self._reply_batches = self._backend.generate_replies(self._queue, self._cancellation)
            deadline = time.monotonic() + _TIME_SLICE_SECONDS
            for reply_batch in self._reply_batches or ():
                replies += reply_batch
                if time.monotonic() >= deadline:
                    break
            else:
                self._reply_batches = None
        except ModelError as error:
            error_message = self._cancellation.reason = str(error)
        return ReplicaOutput(
            statistics=self._backend.get_statistics(),
            replies=replies,
            taken_count=queued_count - len(self._queue.requests),
            is_idle=self._reply_batches is None,
            error=error_message,
        )
