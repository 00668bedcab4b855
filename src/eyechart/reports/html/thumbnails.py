"""Thumbnails of images, as data URLs."""

import base64
import io
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from PIL import Image

from eyechart.files import compute_file_digest
from eyechart.media.images import decode_image, open_image

_MAX_THUMBNAILS = 1_200
_MAX_SOURCE_BYTES = 2**30  # bounds the decoding time
_NOT_FOUND, _CHANGED = "not found", "changed since the run"

ImageKey = tuple[str, str | None]  # the path, and the SHA-256 at the time of the run


class Thumbnail(NamedTuple):
    url: str | None
    error: str = ""
    source_bytes: int = 0


def make_thumbnails(
    keys: Sequence[ImageKey],
    max_bytes: int,
    small_keys: Collection[ImageKey] = (),
    get_fallback_url: Callable[[ImageKey], str | None] = lambda key: None,
) -> dict[ImageKey, Thumbnail]:
    """Return the thumbnails of the longest prefix of `keys` whose URLs fit in `max_bytes`. No image raises.

    `get_fallback_url` supplies the thumbnail, if it has one, of an image that is missing or changed.
    """
    thumbnails = {}
    url_bytes = source_bytes = 0
    keys = keys[:_MAX_THUMBNAILS]
    max_sides = [144 if key in small_keys else 320 for key in keys]
    with ThreadPoolExecutor(min(8, os.process_cpu_count() or 1)) as pool:
        for key, thumbnail in zip(keys, pool.map(_make_thumbnail, keys, max_sides, buffersize=32), strict=True):
            source_bytes += thumbnail.source_bytes
            fallback_url = get_fallback_url(key) if thumbnail.error in (_NOT_FOUND, _CHANGED) else None
            url_bytes += len(thumbnail.url or fallback_url or "")
            if url_bytes > max_bytes or source_bytes > _MAX_SOURCE_BYTES:
                break
            thumbnails[key] = Thumbnail(fallback_url) if fallback_url else thumbnail
    return thumbnails


def _make_thumbnail(key: ImageKey, max_side: int) -> Thumbnail:
    path, digest = key
    # A relative path comes from another tool's result file, and could resolve to an unrelated image here.
    if not (os.path.isabs(path) and os.path.isfile(path)):  # noqa: PTH113, PTH117 (these never raise)
        return Thumbnail(None, _NOT_FOUND)
    try:
        source_bytes = os.path.getsize(path)  # noqa: PTH202
        if digest and compute_file_digest(path) != digest:
            return Thumbnail(None, _CHANGED, source_bytes)
        with open_image(path) as source:
            source.draft(None, _fit_size(source, max_side))  # the JPEG decoder then downscales by up to 8
            image = decode_image(path, source)
        # `Image.thumbnail` rounds the short side of a thin image to 0.
        image = image.resize(_fit_size(image, max_side), reducing_gap=2)
        image.info = {}  # `save` would copy a JPEG comment
        image.save(buffer := io.BytesIO(), "JPEG", quality=68, optimize=True)
    except Exception:  # a thumbnail is never worth a report
        return Thumbnail(None, "unreadable")
    return Thumbnail("data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), "", source_bytes)


def _fit_size(image: Image.Image, max_side: int) -> tuple[int, int]:
    scale = min(1, max_side / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))
