"""Requests that await scheduling. Their images are prefetched, and encoded in batches."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from eyechart.models.local.device import DeviceConfig, get_total_memory, is_out_of_memory
from eyechart.models.local.engine.adaptive_limit import AdaptiveLimit
from eyechart.models.local.engine.encoder_cache import EncoderCache
from eyechart.models.local.engine.encoder_runner import EncoderRunner, ImageFeatures, PreparedImage
from eyechart.models.local.engine.image_loader import ImageLoader
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Request

_MAX_LOADING_IMAGES = 256
_MAX_HOST_CACHE_BYTES = 2**29


@dataclass(eq=False)
class _ImageSlot:
    """One image, shared by the queued requests that contain it."""

    digest: str
    future: Future[PreparedImage] | None = None
    features: ImageFeatures | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class EncodedRequest:
    request_id: int
    request: Request
    images: list[ImageFeatures]
    error: Exception | None


class InputQueue:
    def __init__(self, model: Any, processor: InputProcessor, config: DeviceConfig, encoder: EncoderRunner) -> None:
        cache_bytes = get_total_memory(model.device) // 16
        if model.device.type != "cuda":
            cache_bytes = min(cache_bytes, _MAX_HOST_CACHE_BYTES)
        self.cache = EncoderCache(cache_bytes)
        self.token_limit = AdaptiveLimit(config.max_encoder_tokens)
        self._config = config
        self._encoder = encoder
        self._loader = ImageLoader(model, processor, config.loader_count)
        self._requests: deque[tuple[int, Request, list[_ImageSlot]]] = deque()
        self._loading: dict[str, _ImageSlot] = {}
        self._max_loading_count = max(2 * config.loader_count, 8)  # until the size of the images is known
        self._is_retry = False

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def is_full(self) -> bool:
        return len(self._loading) > self._max_loading_count or len(self) >= 4 * max(self._config.max_num_seqs, 64)

    def add_request(self, request_id: int, request: Request) -> None:
        slots = []
        for image in request.images:
            slot = self._loading.get(image.digest)
            if slot is None:
                slot = _ImageSlot(image.digest, features=self.cache.get_features(image.digest))
            if slot.features is None and slot.future is None:
                slot.future = self._loader.submit_image(image)
                self._loading[image.digest] = slot
            slots.append(slot)
        self._requests.append((request_id, request, slots))

    def encode_batch(self) -> list[EncodedRequest]:
        """Encode the next images, waiting for them to load, and return the fully encoded requests.

        Waiting makes the batches, and so the rounding, independent of timing. An out-of-memory error propagates, so
        that the caller can free memory. If the same image fails alone a second time, it is that image's error.
        An error of compiled blocks propagates too, so that the caller can turn them off.
        """
        images = self._collect_images()
        token_count = sum(image.token_count for image in images)
        try:
            for features in self._encoder.encode_images(images) if images else ():
                self._loading.pop(features.digest).features = features
                self.cache.put_features(features)
        except Exception as error:
            if is_out_of_memory(error) and not (len(images) == 1 and self._is_retry):
                self._is_retry = len(images) == 1
                self.token_limit.record_failure(token_count)
                raise
            if self._encoder.compiled_patches and not is_out_of_memory(error):
                raise
            self.token_limit.restore()
            for image in images:
                self._loading.pop(image.digest).error = error.with_traceback(None)
        self._is_retry = False
        if images:
            self.token_limit.record_success()
            batch_image_count = self._config.max_encoder_tokens * len(images) // max(token_count, 1)
            self._max_loading_count = min(2 * max(batch_image_count, self._config.loader_count), _MAX_LOADING_IMAGES)
        return self._take_encoded_requests()

    def clear(self) -> None:
        for slot in self._loading.values():
            if slot.future:
                slot.future.cancel()
        self._loading.clear()
        self._requests.clear()

    def close(self) -> None:
        self._loader.close()

    def _collect_images(self) -> list[PreparedImage]:
        images: list[PreparedImage] = []
        token_count = 0
        for slot in list(self._loading.values()):
            if slot.future is None or token_count >= self.token_limit.value:
                break
            try:
                image = slot.future.result()
            except Exception as error:
                self._loading.pop(slot.digest).error = error
                continue
            token_count += image.token_count
            if images and token_count > self.token_limit.value:
                break
            images.append(image)
        return images

    def _take_encoded_requests(self) -> list[EncodedRequest]:
        encoded = []
        while self._requests and all(slot.features or slot.error for slot in self._requests[0][2]):
            request_id, request, slots = self._requests.popleft()
            error = next((slot.error for slot in slots if slot.error), None)
            images = [slot.features for slot in slots if slot.features]
            encoded.append(EncodedRequest(request_id, request, images, error))
        return encoded
