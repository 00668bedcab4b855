"""A `Backend` that balances requests over replicas on Ray workers."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from eyechart.cancellation import CancellationToken
from eyechart.config.model import WorkerConfig
from eyechart.distributed.pool import WorkerCrash, WorkerPool
from eyechart.errors import ModelError
from eyechart.models.base import POLL_SECONDS, MetadataStore, ReplyBatch, RequestSource
from eyechart.models.load_balancer import LoadBalancer
from eyechart.models.replicas import BackendFactory, BackendInfo, BackendReplica, ReplicaTask
from eyechart.types import ExecutionStatistics

_PIPELINE_DEPTH = 2  # a worker's next call is already queued when one returns, so it does not wait for the driver


class DistributedBackend:
    def __init__(self, open_backend: BackendFactory, config: WorkerConfig, store: MetadataStore) -> None:
        self._pool = WorkerPool(partial(BackendReplica, open_backend), config, store)
        self._info: BackendInfo = self._pool.replica_info
        self.name = self._info.name
        self.window = self._info.window * self._pool.worker_count
        self._epoch = 0
        self._balancer = LoadBalancer(self._pool.worker_count, self._info.window)
        self._statistics: dict[int, ExecutionStatistics] = {}  # by worker id, including crashed workers
        self._wall_seconds = 0.0

    def get_identity(self) -> dict[str, Any]:
        return self._info.identity

    def generate_replies(self, source: RequestSource, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        start_time = time.monotonic()
        self._balancer.set_source(source)
        try:
            while not cancellation.abort_in_flight:
                if cancellation.reason is None:
                    self._balancer.assign_requests(self._pool.ready_ids)
                    is_finished = bool(self._balancer.loads) and not self._balancer.has_requests
                else:
                    is_finished = not any(load.requests for load in self._balancer.loads.values())
                if is_finished:
                    return
                self._submit_tasks(source.remaining_count // self._pool.worker_count, cancellation.reason)
                yield from self._receive_replies()
        finally:
            self._wall_seconds += time.monotonic() - start_time
            if cancellation.reason or self._balancer.has_requests:  # make the replicas discard their requests
                self._epoch += 1
                self._balancer = LoadBalancer(self._pool.worker_count, self._info.window)

    def get_statistics(self) -> ExecutionStatistics | None:
        return merge_statistics(list(self._statistics.values()), self._wall_seconds) if self._statistics else None

    def close(self) -> None:
        self._pool.close()

    def _submit_tasks(self, remaining_count: int, cancellation_reason: str | None) -> None:
        create_task = partial(ReplicaTask, epoch=self._epoch, remaining_count=remaining_count)
        for worker_id, load in self._balancer.loads.items():
            while load.requests and self._pool.count_calls(worker_id) < _PIPELINE_DEPTH:
                task = create_task(requests=load.unsent_requests, cancellation_reason=cancellation_reason)
                load.unsent_requests = []
                self._pool.submit_task(worker_id, task, load.file_sizes.keys())

    def _receive_replies(self) -> Iterator[ReplyBatch]:
        event = self._pool.poll_event(POLL_SECONDS)
        if isinstance(event, WorkerCrash):
            self._balancer.remove_worker(event.worker_id, event.message)
        if event is None or isinstance(event, WorkerCrash):
            yield []
            return
        output = event.output
        if output.statistics is not None:
            self._statistics[event.worker_id] = output.statistics
        if event.task.epoch != self._epoch:
            return
        load = self._balancer.loads[event.worker_id]
        load.queued_count -= output.taken_count
        for request_id, _ in output.replies:
            self._balancer.complete_request(event.worker_id, request_id)
        if event.task.cancellation_reason and output.is_idle:
            load.requests.clear()
        yield output.replies
        if output.error is not None:
            raise ModelError(output.error)


def merge_statistics(replicas: Sequence[ExecutionStatistics], wall_seconds: float) -> ExecutionStatistics:
    """Add up the counts of replicas that ran concurrently for `wall_seconds`, which includes their start-up."""
    modes = Counter[str]()
    disabled: dict[str, str] = {}
    for replica in replicas:
        modes.update(replica.modes)
        disabled.update(replica.disabled)
    startup_seconds = max(replica.startup_seconds for replica in replicas)
    return ExecutionStatistics(
        modes=dict(modes),
        optimizations=list(dict.fromkeys(name for replica in replicas for name in replica.optimizations)),
        disabled=disabled,
        prompt_tokens=sum(replica.prompt_tokens for replica in replicas),
        reused_prompt_tokens=sum(replica.reused_prompt_tokens for replica in replicas),
        output_tokens=sum(replica.output_tokens for replica in replicas),
        seconds=max(wall_seconds - startup_seconds, *(replica.seconds for replica in replicas)),
        startup_seconds=startup_seconds,
    )
