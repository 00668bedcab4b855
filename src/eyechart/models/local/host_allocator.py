"""Tunes glibc's allocator for a model's activations. With another C library it does nothing."""

import ctypes
import platform
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of `mallopt`
_TRIM_INTERVAL_SECONDS = 60


class HostAllocator:
    def __init__(self) -> None:
        """Keep activations in the heap. Returning them to the system costs a page fault on each reuse."""
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._last_trim_time = time.monotonic()
        if self._libc:
            self._libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest that glibc accepts
            self._libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)

    def trim_periodically(self) -> None:
        """Release the heap's free pages, which long-lived allocations fragment."""
        if self._libc and time.monotonic() - self._last_trim_time >= _TRIM_INTERVAL_SECONDS:
            self._libc.malloc_trim(0)
            self._last_trim_time = time.monotonic()
