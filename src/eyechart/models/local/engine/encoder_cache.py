"""Caches image features on the device: those in use, and the most recently used others up to a byte limit."""

import logging
from weakref import WeakValueDictionary

from cachetools import LRUCache

from eyechart.models.local.engine.encoder_runner import ImageFeatures

logger = logging.getLogger(__name__)

_MAX_TRACKED_DIGESTS = 100_000


class EncoderCache:
    def __init__(self, capacity_bytes: int) -> None:
        self.recent = LRUCache[str, ImageFeatures](capacity_bytes, getsizeof=lambda features: features.values.nbytes)
        self._in_use: WeakValueDictionary[str, ImageFeatures] = WeakValueDictionary()
        self._added_hashes: set[int] = set()  # a miss on one of these is due to an eviction
        self._has_logged_miss = False

    def get_features(self, digest: str) -> ImageFeatures | None:
        features = self._in_use.get(digest)
        if features is None and hash(digest) in self._added_hashes and not self._has_logged_miss:
            self._has_logged_miss = True
            message = "Some images recur too far apart for the %d MB feature cache, so they are encoded again."
            logger.info(message, self.recent.maxsize // 2**20)
        return features

    def put_features(self, features: ImageFeatures) -> None:
        """Add `features`, or mark them as the most recently used."""
        self._in_use[features.digest] = features
        if features.values.nbytes <= self.recent.maxsize:
            self.recent[features.digest] = features
        if len(self._added_hashes) < _MAX_TRACKED_DIGESTS:
            self._added_hashes.add(hash(features.digest))

    def clear(self) -> None:
        """Drop the features that no request is using."""
        self.recent.clear()
        self._added_hashes.clear()
