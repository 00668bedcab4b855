"""Encoding of images for upload, with the pixels that `load_image` returns and no metadata."""

import asyncio
import base64
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from eyechart.errors import ImageError
from eyechart.media.corruptions import CORRUPTION_SPECS
from eyechart.media.images import load_image, open_image
from eyechart.models.openai_api.endpoints import UploadLimits
from eyechart.models.openai_api.image_metadata import strip_metadata
from eyechart.types import ImageRef

CACHE_BYTES = 256 * 2**20
_MAX_JPEG_SIDE = 65_000
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
# A re-encoded image may take _MAX_GROWTH times its file's size, or else these sizes, before it is sent as JPEG.
_MAX_GROWTH = 2
_LOSSY_TARGET_BYTES = 1_000_000
_LOSSLESS_TARGET_BYTES = 8_000_000
_DOWNSCALED_TARGET_BYTES = 200_000
_JPEG_SETTINGS = ((95, "4:4:4"), (95, "4:2:0"), (90, "4:2:0"), (85, "4:2:0"))  # quality and chroma subsampling
_COMPRESSED_CAVEAT = "Some images exceed the size limit of a lossless upload, so they are sent as JPEG."
_DOWNSCALED_CAVEAT = "Some images exceed the provider's size limit, so they are downscaled."


class EncodedImage:
    """A data URL as a JSON string. `len` is its size in memory, and `byte_count` the size before base64."""

    def __init__(self, image_format: str, data: bytes, caveat: str | None = None) -> None:
        self.byte_count = len(data)
        self.caveat = caveat
        self.url_json = b'"data:image/%b;base64,%b"' % (image_format.encode(), base64.b64encode(data))

    def __len__(self) -> int:
        return len(self.url_json)


class EncodedImageCache:
    """Encodes each image once, in a thread. An entry is the image or its error message."""

    def __init__(self, limits: UploadLimits) -> None:
        self._limits = limits
        self._tasks: dict[tuple[str, int], asyncio.Task[EncodedImage | str]] = {}
        self._entries: LRUCache[tuple[str, int], EncodedImage | str] = LRUCache(CACHE_BYTES, getsizeof=len)

    async def get_images(self, image_refs: Sequence[ImageRef]) -> list[EncodedImage]:
        """Return the images of one request, within the upload limits. Raises ImageError."""
        images = [await self._get_image(image_ref, self._limits.image_bytes) for image_ref in image_refs]
        if sum(image.byte_count for image in images) > self._limits.request_bytes:
            max_bytes = self._limits.request_bytes // len(images)
            for index, image in enumerate(images):
                if image.byte_count > max_bytes:
                    images[index] = await self._get_image(image_refs[index], max_bytes)
        return images

    async def _get_image(self, image_ref: ImageRef, max_bytes: int) -> EncodedImage:
        key = (image_ref.digest, max_bytes)
        entry = self._entries.get(key)
        if entry is None:
            if key not in self._tasks:
                self._tasks[key] = asyncio.create_task(self._create_entry(image_ref, max_bytes))
                self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))
            entry = await self._tasks[key]
        if isinstance(entry, str):
            raise ImageError(entry)
        return entry

    async def _create_entry(self, image_ref: ImageRef, max_bytes: int) -> EncodedImage | str:
        try:
            entry: EncodedImage | str = await asyncio.to_thread(encode_image, image_ref, max_bytes)
        except ImageError as error:
            entry = str(error)
        if len(entry) <= self._entries.maxsize:  # LRUCache raises for a larger entry
            self._entries[image_ref.digest, max_bytes] = entry
        return entry


def encode_image(image_ref: ImageRef, max_bytes: int) -> EncodedImage:
    """Reuse the file's compressed data if the image is unmodified and fits in `max_bytes`; otherwise re-encode it."""
    is_unmodified = image_ref == ImageRef(image_ref.path, image_ref.digest)
    stripped_file = strip_metadata(image_ref.path) if is_unmodified else None
    if stripped_file:
        image_format, data = stripped_file
        if len(data) <= max_bytes:
            return EncodedImage(image_format, data)
    image = load_image(image_ref)
    is_corrupted = any(edit.kind in CORRUPTION_SPECS for edit in image_ref.edits)
    with open_image(image_ref.path) as source:
        # A corruption or a collage's labels would be altered by JPEG, while a photograph already has its artifacts.
        is_lossy = source.format in _LOSSY_FORMATS and not is_corrupted and not image_ref.tiles
        file_bytes = Path(image_ref.path).stat().st_size
    target_bytes = max(_LOSSY_TARGET_BYTES if is_lossy else _LOSSLESS_TARGET_BYTES, _MAX_GROWTH * file_bytes)
    if is_lossy and image_ref.edits:  # downscaled by --max-pixels, which must shrink the upload too
        target_bytes = max(_DOWNSCALED_TARGET_BYTES, image.width * image.height // 2)
    return encode_pixels(image, max_bytes, target_bytes, is_lossy)


def encode_pixels(
    image: Image.Image, max_bytes: int, target_bytes: int = sys.maxsize, is_lossy: bool = False
) -> EncodedImage:
    """Encode `image` as PNG if that fits in `target_bytes`, and otherwise as the best JPEG that does.

    Only an image that still exceeds `max_bytes` is downscaled. With `is_lossy`, JPEG alone gives no caveat.
    """
    target_bytes = min(target_bytes, max_bytes)
    if not is_lossy or image.width * image.height <= target_bytes:  # a photograph's PNG takes over 1 byte a pixel
        data = _save_to_bytes(image, "PNG", compress_level=1)
        if len(data) <= target_bytes:
            return EncodedImage("png", data)
    if max(image.size) <= _MAX_JPEG_SIDE:
        for quality, subsampling in _JPEG_SETTINGS:
            data = _save_to_bytes(image, "JPEG", quality=quality, subsampling=subsampling)
            if len(data) <= target_bytes:
                break
        if len(data) <= max_bytes:
            return EncodedImage("jpeg", data, None if is_lossy else _COMPRESSED_CAVEAT)
    scale = min(1.0, _MAX_JPEG_SIDE / max(image.size))
    while True:
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        data = _save_to_bytes(image.resize(size, Image.Resampling.LANCZOS), "JPEG", quality=95, subsampling=0)
        if len(data) <= max_bytes or size == (1, 1):
            return EncodedImage("jpeg", data, _DOWNSCALED_CAVEAT)
        scale *= 0.95 * math.sqrt(max_bytes / len(data))


def _save_to_bytes(image: Image.Image, image_format: str, **options: int | str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()
