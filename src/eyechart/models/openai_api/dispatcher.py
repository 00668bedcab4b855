"""Keeps `parallel` calls in flight, in an order that favors the server's prefix cache."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from eyechart.cancellation import CancellationToken
from eyechart.errors import ImageError, ModelError
from eyechart.models.image_groups import ImageGroup, get_image_digest
from eyechart.models.openai_api.image_encoding import EncodedImage, EncodedImageCache
from eyechart.models.openai_api.retry import RetryingClient, cancel_task
from eyechart.types import Reply, Request

PREFETCH_BYTES = 256 * 2**20  # encoding pauses while the images of unanswered requests exceed this
_MAX_ENCODING_COUNT = min(4, os.process_cpu_count() or 1)
_WARM_UP_SECONDS = 0.05  # for encoding, so that the first slots get different images
_RECENT_IMAGE_COUNT = 8192

_EncodedRequest = tuple[int, Request, list[EncodedImage]]


@dataclass(eq=False)
class _RequestGroup:
    """Adjacent requests with the same first image, with their images encoded."""

    digest: str | None
    pending: deque[_EncodedRequest]
    unanswered_count: int
    byte_count: int


class RequestDispatcher:
    """Runs in the event loop's thread. A free slot takes the first of these that exists:

    1. a request on an image that the server has cached from a recent request, such as a chain's next step;
    2. the first request on a new image;
    3. a further request on an image whose first request is in flight.
    """

    def __init__(
        self,
        cancellation: CancellationToken,
        on_reply: Callable[[tuple[int, Reply]], None],
        client: RetryingClient,
        image_cache: EncodedImageCache,
        parallel: int,
    ) -> None:
        self._cancellation = cancellation
        self._on_reply = on_reply
        self._client = client
        self._image_cache = image_cache
        self._parallel = parallel
        self._recent_digests: LRUCache[str, None] = LRUCache(_RECENT_IMAGE_COUNT)
        self._unencoded_cached_groups: deque[ImageGroup] = deque()
        self._unencoded_new_groups: deque[ImageGroup] = deque()
        self._cached_groups: deque[_RequestGroup] = deque()
        self._new_groups: deque[_RequestGroup] = deque()
        self._started_groups: deque[_RequestGroup] = deque()
        self._encodings: set[asyncio.Task[None]] = set()
        self._calls: set[asyncio.Task[None]] = set()
        self._prefetched_bytes = 0
        self._state_changed = asyncio.Event()
        self._is_warming_up = True
        self._has_failed = False

    def add_groups(self, groups: Sequence[ImageGroup]) -> None:
        for group in groups:
            is_cached = get_image_digest(group[0][1]) in self._recent_digests
            queue = self._unencoded_cached_groups if is_cached else self._unencoded_new_groups
            queue.append(group)
        self._state_changed.set()

    async def run(self) -> None:
        """Send the added requests until this task is cancelled, or until the token is set and no call is in flight."""
        asyncio.get_running_loop().call_later(_WARM_UP_SECONDS, self._end_warm_up)
        try:
            while True:
                for tasks in (self._encodings, self._calls):
                    for task in [task for task in tasks if task.done()]:
                        tasks.remove(task)
                        task.result()
                if not self._is_stopping():
                    self._start_encodings()
                    self._start_calls()
                    self._start_encodings()  # the calls took groups, so more may be encoded ahead
                elif not self._calls:
                    return
                await self._state_changed.wait()
                self._state_changed.clear()
        except ModelError:
            if self._calls:  # they may already be billed
                await asyncio.wait(self._calls, timeout=min(1 + 2 * self._client.max_latency, 30))
            raise
        finally:
            for task in self._encodings | self._calls:
                cancel_task(task)

    def _end_warm_up(self) -> None:
        self._is_warming_up = False
        self._state_changed.set()

    def _is_stopping(self) -> bool:
        return self._has_failed or self._cancellation.abort_in_flight or self._cancellation.reason is not None

    def _start_task(self, tasks: set[asyncio.Task[None]], coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        task.add_done_callback(lambda _: self._state_changed.set())
        tasks.add(task)

    def _start_encodings(self) -> None:
        while len(self._encodings) < _MAX_ENCODING_COUNT and self._prefetched_bytes <= PREFETCH_BYTES:
            if self._unencoded_cached_groups:
                group, queue = self._unencoded_cached_groups.popleft(), self._cached_groups
            elif self._unencoded_new_groups and len(self._new_groups) <= self._parallel + _MAX_ENCODING_COUNT:
                group, queue = self._unencoded_new_groups.popleft(), self._new_groups
            else:
                return
            self._start_task(self._encodings, self._encode_group(group, queue))

    def _start_calls(self) -> None:
        while len(self._calls) < self._parallel:
            group = self._select_group()
            if group is None:
                return
            self._start_task(self._calls, self._send_request(group, *group.pending.popleft()))

    def _select_group(self) -> _RequestGroup | None:
        for queue in (self._cached_groups, self._started_groups):
            while queue and not queue[0].pending:
                queue.popleft()
        if self._cached_groups:
            return self._cached_groups[0]
        if self._new_groups:
            group = self._new_groups.popleft()
            self._started_groups.append(group)
            return group
        if self._started_groups and not (self._is_warming_up and self._encodings):
            return self._started_groups[0]
        return None

    async def _send_request(
        self, group: _RequestGroup, request_id: int, request: Request, images: list[EncodedImage]
    ) -> None:
        try:
            reply = await self._client.send_request(request, images, self._is_stopping)
        except ModelError:
            self._has_failed = True
            raise
        if group.digest is not None:
            self._recent_digests[group.digest] = None
        if reply is not None:
            self._on_reply((request_id, reply))
        group.unanswered_count -= 1
        if group.pending:
            self._cached_groups.append(group)
        elif not group.unanswered_count:
            self._prefetched_bytes -= group.byte_count

    async def _encode_group(self, group: ImageGroup, queue: deque[_RequestGroup]) -> None:
        pending: deque[_EncodedRequest] = deque()
        for request_id, request in group:
            try:
                pending.append((request_id, request, await self._image_cache.get_images(request.images)))
            except ImageError as error:
                self._on_reply((request_id, Reply(error=str(error))))
        if pending:
            distinct_images = {image for _, _, images in pending for image in images}
            byte_count = sum(map(len, distinct_images))
            self._prefetched_bytes += byte_count
            queue.append(_RequestGroup(get_image_digest(group[0][1]), pending, len(pending), byte_count))
