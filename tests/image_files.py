"""Writers of image files with ICC profiles, 16-bit samples and EXIF rotation."""

import struct
import zlib

import numpy as np
from PIL import Image, ImageCms

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The red and blue primaries are exchanged, so a stored red is shown as blue.
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


def make_linear_gray_profile():
    profile = bytearray(SRGB_PROFILE.replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC"))
    offset = profile.index(b"para")
    profile[offset + 8 : offset + 16] = struct.pack(">HHI", 0, 0, 1 << 16)  # a pure gamma of 1
    return bytes(profile)


def write_16_bit_png(path, samples):
    """`samples` has the shape (height, width, bands). Pillow writes no 16-bit color."""
    height, width, band_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[band_count], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)
    return path


def write_16_bit_tiff(path, samples):
    """`samples` has the shape (height, width, 3)."""
    height, width, _ = samples.shape
    data = samples.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    return path


def write_rotated_jpeg(path, image):
    """Store `image` on its side, with the EXIF orientation that makes it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif, quality=95)
    return path


def compute_mean_difference(left, right):
    return np.abs(np.asarray(left, float) - np.asarray(right, float)).mean()
