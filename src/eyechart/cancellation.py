"""Cooperative cancellation of a running command."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class CancellationToken:
    """Once `reason` is set, a backend starts no new request and yields the replies that it has."""

    reason: str | None = None
    abort_in_flight: bool = False  # also discard the requests in flight


@contextmanager
def cancel_on_interrupt(cancellation: CancellationToken) -> Iterator[None]:
    """Make the first SIGINT set `cancellation`, so that received replies are stored. The second raises as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_interrupt(*_: object) -> None:
        if cancellation.abort_in_flight:
            raise KeyboardInterrupt
        cancellation.reason = "the run was interrupted"
        cancellation.abort_in_flight = True

    original_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, original_handler)
