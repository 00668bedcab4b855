"""The requests between a caller and a backend: looked up in chunks, deduplicated, and queued by priority."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from eyechart.types import Reply, Request

LOOKUP_SIZE = 512
# No further chunk is read while this many stored or duplicate requests are held. This bounds the memory, and the
# time that a backend waits in `take_request`.
MAX_BUFFERED_COUNT = 8192
_IMAGE_PREFIX_BYTES = 4

# The caller's tag, the request's store key, and the reply, which is None if cancellation prevented it.
type Completion[Tag] = tuple[Tag, bytes, Reply | None]


class RequestStream[Tag]:
    """A `RequestSource` that offers only the requests without a stored reply, and equal requests once."""

    def __init__(
        self, get_stored_replies: Callable[[Sequence[bytes]], dict[bytes, Reply]], on_reuse: Callable[[int], None]
    ) -> None:
        self._get_stored_replies = get_stored_replies
        self._on_reuse = on_reuse
        self._unread: Iterator[tuple[Tag, Request]] = iter(())
        self._submitted: list[tuple[Tag, Request]] = []
        self._priority_queue: deque[tuple[bytes, Request]] = deque()
        self._queue: deque[tuple[bytes, Request]] = deque()
        self._current_image_prefix = b""
        self._in_flight_keys: dict[int, bytes] = {}
        self._next_request_id = 0
        self._waiting_tags: dict[bytes, list[Tag]] = {}  # of each key that is queued or in flight
        self._duplicate_count = 0
        self._completions: list[Completion[Tag]] = []
        self.set_expected_count(0)

    def set_requests(self, requests: Iterable[tuple[Tag, Request]]) -> None:
        """Read `requests` a chunk at a time, as the backend has capacity for them."""
        self._unread = iter(requests)

    def submit(self, tag: Tag, request: Request) -> None:
        """Add a request with priority over those of `set_requests`."""
        self._submitted.append((tag, request))

    def set_expected_count(self, request_count: int) -> None:
        """State how many more requests will be added, stored or not, for `remaining_count`."""
        self._expected_count = request_count
        self._lookup_count = 0
        self._miss_count = 0

    @property
    def remaining_count(self) -> int:
        """The queued requests, and the expected ones at the miss rate of the lookups so far."""
        unseen_count = max(self._expected_count - self._lookup_count, len(self._submitted))
        miss_rate = self._miss_count / self._lookup_count if self._lookup_count else 1.0
        return self.queued_count + round(unseen_count * miss_rate)

    @property
    def queued_count(self) -> int:
        return len(self._priority_queue) + len(self._queue)

    @property
    def in_flight_count(self) -> int:
        return len(self._in_flight_keys)

    def take_request(self) -> tuple[int, Request] | None:
        if self._submitted:
            self.read_chunk()
        while not self.queued_count:
            is_buffer_full = len(self._completions) + self._duplicate_count >= MAX_BUFFERED_COUNT
            if is_buffer_full or not self.read_chunk():
                return None
        # Priority requests wait for the end of the current image, whose requests must stay adjacent.
        continues_image = self._queue and self._queue[0][0][:_IMAGE_PREFIX_BYTES] == self._current_image_prefix
        if self._priority_queue and not continues_image:
            key, request = self._priority_queue.popleft()
        else:
            key, request = self._queue.popleft()
            self._current_image_prefix = key[:_IMAGE_PREFIX_BYTES]
        request_id = self._next_request_id
        self._next_request_id += 1
        self._in_flight_keys[request_id] = key
        return request_id, request

    def read_chunk(self) -> bool:
        """Look up the submitted requests or, without any, the next unread ones. Return whether there were any."""
        if self._submitted:
            chunk, queue = self._submitted, self._priority_queue
            self._submitted = []
        else:
            chunk, queue = list(islice(self._unread, LOOKUP_SIZE)), self._queue
        if not chunk:
            return False
        keys = [compute_store_key(request) for _, request in chunk]
        stored_replies = self._get_stored_replies(keys)
        miss_count = 0
        for key, (tag, request) in zip(keys, chunk, strict=True):
            if key in self._waiting_tags:
                self._waiting_tags[key].append(tag)
                self._duplicate_count += 1
            elif key in stored_replies:
                self._completions.append((tag, key, stored_replies[key]))
            else:
                self._waiting_tags[key] = [tag]
                queue.append((key, request))
                miss_count += 1
        self._lookup_count += len(chunk)
        self._miss_count += miss_count
        self._on_reuse(len(chunk) - miss_count)
        return True

    def complete_request(self, request_id: int, reply: Reply) -> bytes:
        """Give `reply` to every tag that waits for this request, and return its store key."""
        key = self._in_flight_keys.pop(request_id)
        tags = self._waiting_tags.pop(key)
        self._duplicate_count -= len(tags) - 1
        for tag in tags:
            self._completions.append((tag, key, reply))
        return key

    def cancel_requests(self) -> None:
        """Complete all queued and in-flight requests without a reply."""
        for key, tags in self._waiting_tags.items():
            self._completions += [(tag, key, None) for tag in tags]
        self._waiting_tags.clear()
        self._in_flight_keys.clear()
        self._priority_queue.clear()
        self._queue.clear()
        self._duplicate_count = 0

    def take_completions(self) -> list[Completion[Tag]]:
        completions = self._completions
        self._completions = []
        return completions


def compute_store_key(request: Request) -> bytes:
    """Prefixed with the image's digest, by which a run is sorted: SQLite inserts in key order are ten times faster."""
    images = request.images
    prefix = bytes.fromhex(images[0].digest[: 2 * _IMAGE_PREFIX_BYTES]) if images else b""
    return prefix + request.compute_key()
