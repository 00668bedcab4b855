"""Conversion of any color mode, bit depth and ICC profile to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

MAX_16_BIT_LEVEL = 2**16 - 1
_WHITE_LEVELS = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))
_SRGB_TOLERANCE = 3  # of 255: the sRGB profiles of different vendors differ by rounding


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit sRGB, with transparent pixels composited over white."""
    transform = get_color_transform(image)
    if has_wide_samples(image):
        image = _scale_to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


def has_wide_samples(image: Image.Image) -> bool:
    """Whether `image` is grayscale with more than 8 bits."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def get_color_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC profile of `image` to sRGB, or None if its pixels need no conversion."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes) or image.mode == "LAB":
        return None
    if image.mode == "CMYK":
        return _build_transform(profile, "CMYK")
    return _build_transform(profile, "L" if Image.getmodebase(image.mode) == "L" else "RGB")


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb_profile = ImageCms.createProfile("sRGB")
    try:
        # Without its one-pixel cache, a transform is thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), srgb_profile, mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:  # a corrupt profile, or one of another color space, which viewers also ignore
        return None
    band_count = Image.getmodebands(mode)
    grid = np.indices((16,) * band_count, np.uint8).reshape(band_count, -1).T * 17
    probe = Image.frombytes(mode, (len(grid), 1), grid.tobytes())
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(difference).max() > _SRGB_TOLERANCE else None


def find_white_level(values: NDArray[np.float32], has_fixed_range: bool) -> float:
    """Return the sample value to show as white: the maximum of the smallest common bit depth that contains `values`.

    `has_fixed_range` is true of 16-bit samples, and false of 32-bit integers and floats.
    """
    max_value = float(values.max())
    if max_value <= 1 and not has_fixed_range:
        return 1
    white_level = next((level for level in _WHITE_LEVELS if max_value <= level), max_value)
    if white_level < MAX_16_BIT_LEVEL and not (values % 257).any():  # a dark 8-bit image that was scaled to 16 bits
        return MAX_16_BIT_LEVEL
    return white_level


def read_samples(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, dtype=np.float32))


def scale_samples(values: NDArray[np.float32], white_level: float) -> NDArray[np.uint8]:
    return np.rint(values.clip(0) * (255 / white_level)).astype(np.uint8)


def _scale_to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255, which turns a 16-bit image white."""
    values = read_samples(image)
    gray = scale_samples(values, find_white_level(values, has_fixed_range=image.mode.startswith("I;16")))
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)
