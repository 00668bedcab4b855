"""The image loader. Every model receives the upright, 8-bit RGB image that a viewer displays."""

import io
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pillow_heif
from PIL import Image, ImageDraw, ImageFile, ImageFont, ImageOps, PngImagePlugin, UnidentifiedImageError

from eyechart.errors import ImageError, SettingError, format_exception
from eyechart.files import compute_digest
from eyechart.media.color import (
    MAX_16_BIT_LEVEL,
    convert_to_rgb,
    find_white_level,
    get_color_transform,
    has_wide_samples,
    read_samples,
    scale_samples,
)
from eyechart.media.corruptions import CORRUPTION_SPECS, apply_corruption
from eyechart.media.special_files import SPECIAL_FILE_MESSAGE, is_special_file
from eyechart.types import LETTERS, Corruption, ImageRef

MAX_PIXELS = 120_000_000
# An allowlist, because Pillow runs an external program for some other formats (EPS).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
IMAGE_SUFFIX_PATTERN = r"(?i)\.(?:jpe?g|jfif|png|webp|gif|tiff?|bmp|avif|hei[cf])"  # valid in both Python and polars
_TILE_SIZE = 448
_LABEL_HEIGHT = 48
_ROW_HEIGHT = _TILE_SIZE + _LABEL_HEIGHT
_DOWNSCALE_KIND = "max_pixels"  # of the edit that `limit_pixels` adds
_HEAD_BYTES = 2**16

transferred_files: dict[str, bytes] = {}  # on a worker, the files sent with its batch, by their path on the driver

pillow_heif.register_heif_opener()
# Pillow rejects a PNG with a compressed metadata chunk above 1 MB, which image editors and generators do write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 * 2**20)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, 128 * 2**20)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # superseded by MAX_PIXELS


def load_image(image: ImageRef) -> Image.Image:
    """Return the RGB pixels of `image`, with its corruptions applied and no metadata. Raises ImageError."""
    if image.tiles:
        result = _draw_collage(image.tiles)
    else:
        with open_image(image.path) as source:
            result = decode_image(image.path, source)
    for corruption in image.edits:
        result.info = {}
        if corruption.kind == _DOWNSCALE_KIND:
            result = _downscale_image(result, int(corruption.strength))
            continue
        mask = _load_mask(corruption.mask, result.size) if corruption.mask else None
        result = apply_corruption(result, corruption, mask)
    result.info = {}
    return result


@contextmanager
def open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image file and read only its header. Any exception in the block becomes an ImageError."""
    size_error = ImageError(f"{path}: the image exceeds the limit of {MAX_PIXELS:,} pixels")
    source = io.BytesIO(transferred_files[path]) if path in transferred_files else path
    if isinstance(source, str) and is_special_file(source):
        raise ImageError(f"{path}: {SPECIAL_FILE_MESSAGE}")
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise size_error from error
    except UnidentifiedImageError as error:
        raise ImageError(f"{path}: the file is not an image in any of {', '.join(FORMATS)}") from error
    except Exception as error:  # decoders raise many exception types on a corrupt file
        raise ImageError(f"{path}: the image cannot be decoded ({format_exception(error)})") from error


def decode_image(path: str, source: ImageFile.ImageFile) -> Image.Image:
    """Return the upright sRGB pixels of `source`, which `open_image(path)` yielded."""
    return convert_to_rgb(_decode_narrow_color(path, source) or ImageOps.exif_transpose(source))


def has_revised_pixels(path: str) -> bool:
    """Whether `load_image` returns other pixels for this file than in release 0.1.0. Raises ImageError or OSError.

    That is so for an ICC profile other than sRGB, and for data of at most 14 bits in wider samples.
    """
    if is_special_file(path):
        raise ImageError(f"{path}: {SPECIAL_FILE_MESSAGE}")
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow)
        head = file.read(_HEAD_BYTES)
    if len(head) < _HEAD_BYTES:  # searching a small file is several times faster than parsing its header
        if head.startswith(b"\xff\xd8") and b"ICC_PROFILE" not in head:
            return False
        if head.startswith(b"\x89PNG") and head[24:25] != b"\x10" and b"iCCP" not in head:
            return False
    with open_image(path) as source:
        if get_color_transform(source):
            return True
        if not has_wide_samples(source):
            return _decode_narrow_color(path, source) is not None
        has_fixed_range = source.mode.startswith("I;16")
        white_level = find_white_level(read_samples(source), has_fixed_range)
        return white_level < MAX_16_BIT_LEVEL and (has_fixed_range or white_level > 255)


def limit_pixels(image: ImageRef, max_pixels: int) -> ImageRef:
    """Return a reference to `image` downscaled to at most `max_pixels`. A smaller image keeps its reference."""
    if _count_pixels(image) <= max_pixels:
        return image
    digest = image.digest[:8] + compute_digest([image.digest, _DOWNSCALE_KIND, max_pixels])[8:]
    return ImageRef(image.path, digest, image.tiles, (*image.edits, Corruption(_DOWNSCALE_KIND, float(max_pixels))))


def get_tile_label(index: int) -> str:
    """Return the label of a collage's tile: A to Z, then 27, 28 and so on."""
    return LETTERS[index] if index < len(LETTERS) else str(index + 1)


def make_collage(images: Sequence[ImageRef]) -> ImageRef:
    """Return a reference to a grid of `images`, labeled by `get_tile_label`."""
    return ImageRef(images[0].path, compute_digest(["collage", [image.digest for image in images]]), tuple(images))


def add_corruptions(
    image: ImageRef, corruptions: Sequence[Corruption], seed: int, mask: ImageRef | None = None
) -> ImageRef:
    """Return a reference to the corrupted image. Random corruptions depend only on `seed` and the image's digest."""
    digest = image.digest
    edits = list(image.edits)
    for corruption in corruptions:
        spec = CORRUPTION_SPECS[corruption.kind]
        mask_path = mask_digest = None
        if spec.region:
            if mask is None:
                raise SettingError(f"--corrupt {corruption.kind} needs --masks")
            mask_path, mask_digest = mask.path, mask.digest
        image_seed = int(compute_digest([seed, digest])[:15], 16) if spec.is_random else 0
        edits.append(Corruption(corruption.kind, corruption.strength, image_seed, mask_path))
        new_digest = compute_digest([digest, corruption.kind, float(corruption.strength), image_seed, mask_digest])
        digest = digest[:8] + new_digest[8:]  # the shared prefix keeps an image's replies adjacent in the store
    return ImageRef(image.path, digest, image.tiles, tuple(edits))


def _load_mask(path: str, size: tuple[int, int]) -> Image.Image:
    """The object is the opaque part of a cutout, the non-black part of a color palette, or else the brighter half."""
    with open_image(path) as source:
        mask = ImageOps.exif_transpose(source)
        rgba = np.asarray(mask.convert("RGBA"))
        if rgba[..., 3].min() < 255:
            values = rgba[..., 3]
        elif mask.mode == "P" and np.ptp(rgba[..., :3], axis=2).any():
            values = rgba[..., :3].max(axis=2).clip(0, 1)
        else:
            values = np.asarray(mask.convert("F"))
    if abs(mask.width * size[1] / (mask.height * size[0]) - 1) > 0.02:
        raise ImageError(f"{path}: the mask is {mask.width}×{mask.height}, but its image is {size[0]}×{size[1]}")
    if not values.any():
        raise ImageError(f"{path}: the mask marks no object")
    return Image.fromarray(values > values.max() / 2).resize(size, Image.Resampling.NEAREST)


def _compute_collage_size(image_count: int) -> tuple[int, int]:
    column_count = math.ceil(math.sqrt(image_count))
    return column_count * _TILE_SIZE, math.ceil(image_count / column_count) * _ROW_HEIGHT


def _draw_collage(images: Sequence[ImageRef]) -> Image.Image:
    width, height = _compute_collage_size(len(images))
    if width * height > MAX_PIXELS:
        raise ImageError(f"--collage: a grid of {len(images):,} images exceeds the limit of {MAX_PIXELS:,} pixels")
    column_count = width // _TILE_SIZE
    collage = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(collage)
    font = ImageFont.load_default(_LABEL_HEIGHT - 8)
    for index, image in enumerate(images):
        left, top = index % column_count * _TILE_SIZE, index // column_count * _ROW_HEIGHT
        label = get_tile_label(index)
        draw.text((left + _TILE_SIZE // 2, top + _LABEL_HEIGHT // 2), label, fill="black", font=font, anchor="mm")
        collage.paste(_pad_tile(load_image(image)), (left + 4, top + _LABEL_HEIGHT))
    return collage


def _pad_tile(image: Image.Image) -> Image.Image:
    side = _TILE_SIZE - 8
    if max(image.size) >= 2 * side * min(image.size):  # its shorter side would round to 0 pixels
        image = image.resize((side, 1) if image.width > image.height else (1, side))
    return ImageOps.pad(image, (side, side), color="white")


def _downscale_image(image: Image.Image, max_pixels: int) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    width = min(max(1, int(image.width * scale)), max_pixels)
    height = min(max(1, int(image.height * scale)), max_pixels // width)
    return image.resize((width, height), Image.Resampling.LANCZOS)


@lru_cache(maxsize=1024)
def _count_pixels(image: ImageRef) -> float:
    if image.tiles:
        return math.prod(_compute_collage_size(len(image.tiles)))
    try:
        with open_image(image.path) as source:
            return source.width * source.height
    except ImageError:  # reported when the image is loaded
        return math.inf


def _decode_narrow_color(path: str, source: ImageFile.ImageFile) -> Image.Image | None:
    """Return the upright image if `source` has color data of at most 14 bits in 16-bit samples, and otherwise None.

    Pillow keeps only the high byte of such a sample. Decoding with the opposite byte order yields the low byte.
    """
    tiles = list(source.tile)
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
    raw_mode = str(arguments[0][0]) if arguments and arguments[0] else ""
    if not raw_mode.startswith(("RGB;16", "RGBA;16")):
        return None
    image = ImageOps.exif_transpose(source)
    high_bytes = np.asarray(image)
    if high_bytes[..., :3].max() >= 2**6:
        return None
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and sys.byteorder == "big")
    opposite_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    with open_image(path) as copy:
        copy.tile = [
            tile._replace(args=(opposite_mode, *values[1:])) for tile, values in zip(tiles, arguments, strict=True)
        ]
        samples = high_bytes.astype(np.float32) * 256 + np.asarray(ImageOps.exif_transpose(copy))
    white_level = find_white_level(samples[..., :3], has_fixed_range=True)
    if white_level == MAX_16_BIT_LEVEL:
        return None
    band_count = samples.shape[2] if samples.max() <= white_level else 3  # an alpha band may use all 16 bits
    pixels = high_bytes.copy()
    pixels[..., :band_count] = scale_samples(samples[..., :band_count], white_level)
    image.frombytes(pixels.tobytes())
    return image
