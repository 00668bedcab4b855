"""The image corruptions of `--corrupt`, and the lookup of the masks that some of them need."""

import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from eyechart.errors import ImageError, InputError, SettingError, format_list
from eyechart.files import make_absolute
from eyechart.media.special_files import reject_special_file
from eyechart.types import Corruption

MAX_CORRUPTIONS = 100
_MASK_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".tif", ".tiff", ".bmp")
_MAX_JPEG_SIDE = 65_500


def _apply_blur(image: Image.Image, corruption: Corruption) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(corruption.strength))


def _add_noise(image: Image.Image, corruption: Corruption) -> Image.Image:
    # A bit generator's raw stream is the only one that NumPy keeps stable between versions.
    pixel_count = image.width * image.height
    random_words = np.random.PCG64(corruption.seed).random_raw((pixel_count + 3) // 4).astype("<u8")
    draws = random_words.view("<u2")[:pixel_count].reshape(image.height, image.width)
    is_noisy = draws >> 1 < corruption.strength / 100 * 2**15  # the lowest bit selects black or white
    pixels = np.array(image)
    pixels[is_noisy] = 255 * (draws[is_noisy, None] & 1)
    return Image.fromarray(pixels)


def _compress_jpeg(image: Image.Image, corruption: Corruption) -> Image.Image:
    if max(image.size) > _MAX_JPEG_SIDE:
        raise ImageError(f"an image of {image.width}×{image.height} pixels is too large for JPEG")
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=round(corruption.strength))
    return Image.open(buffer, formats=["JPEG"]).convert("RGB")


def _fill_gray(image: Image.Image, corruption: Corruption) -> Image.Image:
    return Image.new("RGB", image.size, (round(corruption.strength),) * 3)


def _rotate_hue(image: Image.Image, corruption: Corruption) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    rotated_hue = hue.point([(level + round(corruption.strength / 360 * 255)) % 255 for level in range(256)])
    return Image.merge("HSV", [rotated_hue, saturation, value]).convert("RGB")


def _scale_saturation(image: Image.Image, corruption: Corruption) -> Image.Image:
    return ImageEnhance.Color(image).enhance(corruption.strength / 100)


@dataclass(frozen=True)
class CorruptionSpec:
    transform: Callable[[Image.Image, Corruption], Image.Image]
    strength_description: str
    strength_range: tuple[float, float]
    default_strengths: tuple[float, ...]
    region: Literal["object", "background"] | None = None  # the masked part that changes; None for the full image
    is_random: bool = False


CORRUPTION_SPECS = {
    "blur": CorruptionSpec(_apply_blur, "the Gaussian's standard deviation in pixels", (0, 1000), (1, 3, 5)),
    "noise": CorruptionSpec(
        _add_noise, "the percentage of pixels turned black or white", (0, 100), (5, 10, 15), is_random=True
    ),
    "jpeg": CorruptionSpec(_compress_jpeg, "the JPEG quality", (1, 100), (50, 20, 5)),
    "background": CorruptionSpec(_fill_gray, "the gray level", (0, 255), (128,), region="background"),
    "hue": CorruptionSpec(_rotate_hue, "the hue rotation in degrees", (-360, 360), (120,), region="object"),
    "saturation": CorruptionSpec(_scale_saturation, "a percentage of the original", (0, 1000), (0,), region="object"),
}


def apply_corruption(image: Image.Image, corruption: Corruption, mask: Image.Image | None) -> Image.Image:
    spec = CORRUPTION_SPECS[corruption.kind]
    corrupted = spec.transform(image, corruption)
    if mask is None:
        return corrupted
    foreground, background = (corrupted, image) if spec.region == "object" else (image, corrupted)
    return Image.composite(foreground, background, mask)


def parse_corruptions(values: Iterable[str]) -> dict[str, tuple[Corruption, ...]]:
    """Return the corruptions by variant name, from `--corrupt` values such as `blur=1,3`, `jpeg` and `blur=2+noise=5`.

    A variant name such as `blur=3` is itself a value, which parses to that one variant.
    """
    variants: dict[str, tuple[Corruption, ...]] = {}
    for value in values:
        for steps in itertools.product(*(_parse_step(value, text) for text in value.split("+"))):
            name = "+".join(f"{step.kind}={step.strength:.12f}".rstrip("0").rstrip(".") for step in steps)
            variants[name] = steps
            if len(variants) > MAX_CORRUPTIONS:
                raise SettingError(f"--corrupt {value}: a run takes at most {MAX_CORRUPTIONS} corruptions")
    return variants


def _parse_step(value: str, text: str) -> list[Corruption]:
    kind, separator, arguments = (part.strip() for part in text.lower().partition("="))
    if kind not in CORRUPTION_SPECS:
        kinds = format_list(list(CORRUPTION_SPECS))
        raise SettingError(f"--corrupt {value}: choose from {kinds}, and repeat the flag for each")
    spec = CORRUPTION_SPECS[kind]
    try:
        strengths = [float(argument) for argument in arguments.split(",")] if separator else spec.default_strengths
    except ValueError:
        strengths = []
    minimum, maximum = spec.strength_range
    if not strengths or not all(minimum <= strength <= maximum for strength in strengths):
        raise SettingError(f"--corrupt {value}: {kind} takes {spec.strength_description}, from {minimum} to {maximum}")
    return [Corruption(kind, float(strength)) for strength in dict.fromkeys(strengths)]


def has_masked_corruption(corruptions: Iterable[Corruption]) -> bool:
    return any(CORRUPTION_SPECS[corruption.kind].region for corruption in corruptions)


def find_masks(images: Sequence[str], directory: Path | str | None, other_images: Sequence[str] = ()) -> dict[str, str]:
    """Return mask paths by image path. A mask's path in `directory` is the longest matching tail of its image's path.

    Suffixes are ignored. `other_images` lists further images of the benchmark, which need no mask but may match one.
    """
    if directory is None:
        raise SettingError("--corrupt: corruptions of the background or the object need --masks DIR")
    root = str(make_absolute(directory))
    if not Path(root).is_dir():
        raise SettingError(f"--masks {directory}: the directory does not exist", code="not_found")
    masks_by_tail: dict[str, list[str]] = {}
    for path in iter_masks(root):
        masks_by_tail.setdefault(path.removeprefix(root).rpartition(".")[0], []).append(path)
    image_by_mask: dict[str, str] = {}
    for image in dict.fromkeys([*images, *other_images]):
        mask = _match_mask(image, masks_by_tail)
        if mask and image_by_mask.setdefault(mask, image) != image:
            conflict = f"{mask} matches both {image_by_mask[mask]} and {image}"
            raise InputError(f"--masks: {conflict}; mirror the images' directories")
    masks = {image: mask for mask, image in image_by_mask.items()}
    if missing := [image for image in images if image not in masks]:
        message = f"{len(missing):,} of {len(images):,} images have no file of the same name or relative path"
        raise InputError(f"--masks {directory}: {message}: {format_list(missing, 50)}", code="not_found")
    for image in images:
        reject_special_file(masks[image])
    return masks


def iter_masks(directory: str) -> Iterator[str]:
    """Yield the path of each file at any depth below `directory` that has the suffix of a mask."""
    for parent, _, names in os.walk(directory):
        yield from (parent + os.sep + name for name in sorted(names) if name.lower().endswith(_MASK_SUFFIXES))


def _match_mask(image: str, masks_by_tail: dict[str, list[str]]) -> str | None:
    stem = os.path.splitext(os.sep + image)[0]  # noqa: PTH122 (pathlib is slow)
    start = 0
    while start >= 0:  # each tail starts at a separator; the longest is tried first
        if stem[start:] in masks_by_tail:
            masks = [path for path in masks_by_tail[stem[start:]] if path != image]
            if len(masks) > 1:
                raise InputError(f"--masks: {masks[0]} and {masks[1]} both match {image}")
            if masks:
                return masks[0]
        start = stem.find(os.sep, start + 1)
    return None
