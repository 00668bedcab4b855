"""Copies of the images that a trainer would decode differently from `load_image`.

LLaMA-Factory calls `Image.open` and `convert("RGB")`, without EXIF rotation, a HEIF plugin or color management.
"""

from pathlib import Path

from PIL import ExifTags

from eyechart.files import write_atomically
from eyechart.media.color import has_wide_samples
from eyechart.media.images import has_revised_pixels, load_image, open_image
from eyechart.synthesis.input_images import InputImage
from eyechart.types import ImageRef

UPRIGHT_DIRECTORY_NAME = "__upright__"  # `iter_images` skips this prefix, so a copy never becomes an input image
_PLUGIN_FORMATS = ("HEIF", "AVIF")
_LOSSY_FORMATS = ("JPEG", "MPO", *_PLUGIN_FORMATS)
_MAX_JPEG_SIDE = 65_500


def prepare_training_image(image: InputImage, directory: Path) -> str:
    """Return the path for the training rows of `image`: its own, or that of a copy that is written to `directory`."""
    with open_image(image.path) as source:
        is_lossy = source.format in _LOSSY_FORMATS and max(source.size) <= _MAX_JPEG_SIDE
        needs_copy = (
            source.format in _PLUGIN_FORMATS
            or source.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
            or has_wide_samples(source)
            or (source.has_transparency_data and source.convert("RGBA").getchannel("A").getextrema() != (255, 255))
        )
    if not needs_copy and not has_revised_pixels(image.path):
        return image.path
    path = directory.absolute() / f"{image.digest[:20]}.{'jpg' if is_lossy else 'png'}"
    if not path.is_file():
        pixels = load_image(ImageRef(image.path, image.digest))
        with write_atomically(path) as temporary_path:
            pixels.save(temporary_path, quality=95, subsampling=0)
    return str(path)
