"""Removal of metadata from JPEG, PNG and WebP files without re-encoding them."""

import io
import re
import struct
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from eyechart.media.color import get_color_transform
from eyechart.media.images import open_image

_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")  # the excluded codes are data or have no segment
_MINIMAL_JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"


def strip_metadata(path: str) -> tuple[str, bytes] | None:
    """Return the file's format and stripped bytes, or None if a decoder could differ from `load_image` on them."""
    with open_image(path) as image:
        image_format = "jpeg" if image.format == "MPO" else str(image.format).lower()
        strip = {"jpeg": _strip_jpeg, "png": _strip_png, "webp": _strip_webp}.get(image_format)
        if strip is None or image.mode not in ("RGB", "L") or image.has_transparency_data:
            return None
        if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9) or get_color_transform(image):
            return None
        data = Path(path).read_bytes()
    with suppress(Exception):  # load_image decodes a corrupt or unusual file, or reports the error
        data = strip(data)
        with Image.open(io.BytesIO(data), formats=[image_format]) as image:
            image.draft(None, (1, 1))  # a JPEG is still read to its end, at a fraction of the cost
            image.load()
        return image_format, data
    return None


def _strip_jpeg(data: bytes) -> bytes:
    segments = [data[:2]]
    offset = 2
    is_in_scan = False
    while marker := _JPEG_MARKER.search(data, offset):
        start, code = marker.start(), marker[1][0]
        if is_in_scan:
            segments.append(data[offset:start])
        if code == 0xD9:  # previews and videos may follow the end-of-image marker
            return b"".join([*segments, marker[0]])
        offset = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        is_in_scan = code == 0xDA
        # The JFIF and Adobe segments determine the color space, so their fixed fields are preserved.
        if code == 0xE0 and data.startswith(b"JFIF\0", start + 4):
            segments.append(_MINIMAL_JFIF_SEGMENT)
        elif code == 0xEE and data.startswith(b"Adobe", start + 4):
            segments.append(b"\xff\xee\x00\x0e" + data[start + 4 : start + 16])
        elif code < 0xE0:
            segments.append(data[start:offset])
    raise ValueError("no end-of-image marker")


def _strip_png(data: bytes) -> bytes:
    if data[24] != 8 or b"acTL" in data[: data.index(b"IDAT")]:
        raise ValueError("decoders differ on animations and on bit depths other than 8")
    chunks = [data[:8]]
    offset = 8
    while True:
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type in (b"IHDR", b"IDAT"):
            chunks.append(data[offset : offset + length + 12])
        elif chunk_type == b"IEND":
            return b"".join([*chunks, b"\0\0\0\0IEND\xaeB`\x82"])
        offset += length + 12


def _strip_webp(data: bytes) -> bytes:
    offset = 12
    while True:
        chunk_type, length = struct.unpack_from("<4sI", data, offset)
        end = offset + 8 + length + length % 2
        if chunk_type in (b"VP8 ", b"VP8L"):
            return b"RIFF" + struct.pack("<I", 4 + end - offset) + b"WEBP" + data[offset:end]
        offset = end
