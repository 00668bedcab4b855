"""A batch limit that shrinks when memory runs out, and grows again."""

_INITIAL_GROWTH_INTERVAL, _MAX_GROWTH_INTERVAL = 8, 128


class AdaptiveLimit:
    def __init__(self, maximum: int) -> None:
        self.value = self._maximum = maximum
        self._growth_interval = _INITIAL_GROWTH_INTERVAL  # successful batches between two doublings
        self._success_count = 0
        self._has_grown = False

    def record_failure(self, batch_size: int) -> None:
        """Halve the size that failed. If growth led to the failure, wait twice as long before the next growth."""
        self.value = max(min(self.value, batch_size) // 2, 1)
        if self._has_grown:
            self._growth_interval = min(2 * self._growth_interval, _MAX_GROWTH_INTERVAL)
        self._success_count = 0
        self._has_grown = False

    def record_success(self) -> None:
        self._success_count += 1
        if self.value < self._maximum and self._success_count >= self._growth_interval:
            self.value = min(2 * self.value, self._maximum)
            self._success_count = 0
            self._has_grown = True

    def restore(self) -> None:
        """Return to the maximum, once the failures have been traced to one request."""
        self.value = self._maximum
