"""Assigns requests to replicas: by demand, and to the replica that already has the image where the load allows."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from eyechart.distributed.pool import CrashCounter, list_image_paths
from eyechart.models.base import RequestSource
from eyechart.models.image_groups import ImageGroup, ImageGroupReader, get_image_digest
from eyechart.types import Request

MAX_FILE_BYTES = 512 * 2**20  # of the images of one replica's unanswered requests
_MAX_GROUP_SIZE = 1024
_AFFINITY_MARGIN = 8  # requests by which the load of an image's owner may exceed twice the lowest load


@dataclass(eq=False)
class ReplicaLoad:
    """The requests that are assigned to one replica and have no reply yet."""

    requests: dict[int, Request] = field(default_factory=dict)
    unsent_requests: list[tuple[int, Request]] = field(default_factory=list)
    queued_count: int = 0  # of `requests`, those that the replica's backend has not taken
    file_bytes: int = 0
    file_sizes: dict[str, int] = field(default_factory=dict)  # by image path
    _file_references: Counter[str] = field(default_factory=Counter)

    def add_group(self, group: ImageGroup) -> None:
        self.requests.update(group)
        self.unsent_requests += group
        self.queued_count += len(group)
        for _, request in group:
            for path in list_image_paths(request.images):
                self._file_references[path] += 1
                if path not in self.file_sizes:
                    self.file_sizes[path] = 0
                    with suppress(OSError):  # the worker's loader reports the error
                        self.file_sizes[path] = Path(path).stat().st_size
                    self.file_bytes += self.file_sizes[path]

    def remove_request(self, request_id: int) -> None:
        for path in list_image_paths(self.requests.pop(request_id).images):
            self._file_references[path] -= 1
            if not self._file_references[path]:
                del self._file_references[path]
                self.file_bytes -= self.file_sizes.pop(path)


class LoadBalancer:
    def __init__(self, replica_count: int, window: int) -> None:
        """`window` is the `Backend.window` of one replica."""
        self.loads: dict[int, ReplicaLoad] = {}  # by worker id
        self._replica_count = replica_count
        self._max_request_count = 4 * window
        self._max_queued_count = max(window // 4, 1)
        self._max_owner_count = 4 * window * replica_count
        self._owner_ids: OrderedDict[str, int] = OrderedDict()  # the worker id by image digest
        self._retry_groups: deque[ImageGroup] = deque()
        self._crash_counter = CrashCounter()

    @property
    def has_requests(self) -> bool:
        return bool(self._retry_groups) or any(load.requests for load in self.loads.values())

    def set_source(self, source: RequestSource) -> None:
        self._source = source
        self._reader = ImageGroupReader(source, _MAX_GROUP_SIZE)

    def assign_requests(self, worker_ids: Iterable[int]) -> None:
        """Take requests from the source until none of these workers has capacity, or none is ready."""
        for worker_id in worker_ids:
            if worker_id not in self.loads:
                self.loads[worker_id] = ReplicaLoad()
        while True:
            worker_id_with_capacity = self._find_worker_with_capacity()
            if worker_id_with_capacity is None:
                return
            group = self._retry_groups.popleft() if self._retry_groups else self._reader.take_group()
            if not group:
                return
            self.loads[self._select_owner(group, worker_id_with_capacity)].add_group(group)

    def complete_request(self, worker_id: int, request_id: int) -> None:
        self.loads[worker_id].remove_request(request_id)
        del self._crash_counter[request_id]

    def remove_worker(self, worker_id: int, message: str) -> None:
        """Queue a crashed worker's requests again. Raises ModelError if one has been in too many crashes."""
        requests = self.loads.pop(worker_id, ReplicaLoad()).requests
        self._crash_counter.record_crash(requests.keys(), message)
        for _, group in groupby(requests.items(), lambda item: get_image_digest(item[1]) or item[0]):
            self._retry_groups.append(list(group))

    def _find_worker_with_capacity(self) -> int | None:
        """Return the least loaded worker whose backend has few requests queued and at most its share of the total."""
        unassigned_count = self._source.remaining_count + len(self._retry_groups)
        assigned_count = sum(len(load.requests) for load in self.loads.values())
        fair_share = (unassigned_count + assigned_count) / self._replica_count
        max_request_count = min(self._max_request_count, fair_share)
        # Queues shrink toward the end, so that the workers finish together.
        max_queued_count = min(self._max_queued_count, unassigned_count // (2 * self._replica_count) + 1)
        candidates = [
            (len(load.requests), worker_id)
            for worker_id, load in self.loads.items()
            if len(load.requests) <= max_request_count
            and load.queued_count < max_queued_count
            and load.file_bytes < MAX_FILE_BYTES
        ]
        return min(candidates)[1] if candidates else None

    def _select_owner(self, group: ImageGroup, default_id: int) -> int:
        """Return the worker that last had the group's image, unless it is far busier than worker `default_id`."""
        digest = get_image_digest(group[0][1])
        if digest is None:
            return default_id
        owner_id = self._owner_ids.pop(digest, default_id)
        max_request_count = 2 * len(self.loads[default_id].requests) + _AFFINITY_MARGIN
        if owner_id not in self.loads or len(self.loads[owner_id].requests) > max_request_count:
            owner_id = default_id
        self._owner_ids[digest] = owner_id
        if len(self._owner_ids) > self._max_owner_count:
            self._owner_ids.popitem(last=False)
        return owner_id
