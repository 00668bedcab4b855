"""The attempt limits and backoff of API calls, as tenacity strategies."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import tenacity
from tenacity import RetryCallState

from eyechart.models.openai_api.errors import ApiError, ApiErrorType

MAX_ATTEMPTS = {  # the other types are not retried
    ApiErrorType.TRANSIENT: 8,
    ApiErrorType.UNREACHABLE: 8,
    ApiErrorType.RATE_LIMITED: 11,
    ApiErrorType.TIMEOUT: 3,
}
BACKOFF_SECONDS = 0.25

Predicate = Callable[[], bool]


class AttemptCounter:
    """Counts one request's attempts by error type, where tenacity has a single count."""

    def __init__(self) -> None:
        self._counts: Counter[ApiErrorType] = Counter()
        self._error_type: ApiErrorType | None = None
        self._reply_count = 0

    def start_attempt(self, reply_count: int) -> None:
        """If other requests got replies since a rate-limited attempt, cap that count at half of its limit."""
        error_type = self._error_type
        if error_type is ApiErrorType.RATE_LIMITED and reply_count > self._reply_count:
            self._counts[error_type] = min(self._counts[error_type], MAX_ATTEMPTS[error_type] // 2)
        self._reply_count = reply_count

    def record_error(self, state: RetryCallState) -> None:
        """Set `state.attempt_number`, which the stop and wait strategies read, to the count of the error's type."""
        self._error_type = get_error(state).type
        self._counts[self._error_type] += 1
        state.attempt_number = self._counts[self._error_type]


def create_retrying(is_stopping: Predicate, **options: Any) -> tenacity.AsyncRetrying:
    """Return a controller that retries on ApiError. Its backoff ends early when `is_stopping` returns True."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(ApiError),
        wait=_compute_backoff,
        sleep=partial(sleep_until, is_stopping),
        **options,
    )


def get_error(state: RetryCallState) -> ApiError:
    return cast(ApiError, state.outcome and state.outcome.exception())


def is_last_attempt(state: RetryCallState) -> bool:
    return state.attempt_number >= MAX_ATTEMPTS.get(get_error(state).type, 1)


async def sleep_until(predicate: Predicate, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not predicate() and time.monotonic() < deadline:
        await asyncio.sleep(min(deadline - time.monotonic(), 0.1))


def _compute_backoff(state: RetryCallState) -> float:
    error = get_error(state)
    if error.retry_after is not None:
        return error.retry_after + tenacity.wait_random(0, BACKOFF_SECONDS)(state)
    max_factor = 128 if error.type is ApiErrorType.RATE_LIMITED else 16
    # 75% to 125% of a delay that doubles with each attempt.
    base = tenacity.wait_exponential(0.75, max=0.75 * max_factor)
    jitter = tenacity.wait_random_exponential(0.5, max=0.5 * max_factor)
    return BACKOFF_SECONDS * (base + jitter)(state)
