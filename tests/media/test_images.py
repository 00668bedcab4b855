"""The image loader and collages."""

import numpy as np
import pytest
from helpers import DEMO_IMAGES
from image_files import compute_mean_difference
from PIL import Image

from eyechart.errors import ImageError
from eyechart.media import images
from eyechart.types import ImageRef


def load_file(path):
    return images.load_image(ImageRef(str(path), "digest"))


@pytest.fixture
def source_image():
    return Image.open(DEMO_IMAGES[2]).resize((96, 64))


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("jpg", "RGB"), ("jpg", "CMYK"), ("png", "P"), ("webp", "RGB"), ("gif", "P"), ("tiff", "CMYK"), ("heic", "RGB")],
)
def test_each_format_loads_as_rgb(tmp_path, source_image, suffix, mode):
    (source_image.quantize() if mode == "P" else source_image.convert(mode)).save(tmp_path / f"a.{suffix}", quality=95)
    image = load_file(tmp_path / f"a.{suffix}")
    assert image.mode == "RGB"
    assert compute_mean_difference(image, source_image) < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_orientation_is_applied_once(tmp_path, source_image, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    source_image.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif, quality=95)
    image = load_file(tmp_path / f"a.{suffix}")
    assert compute_mean_difference(image, source_image) < 4
    assert not image.getexif()


@pytest.mark.parametrize(
    ("suffix", "dtype", "white_level"), [("png", "u2", 65535), ("tiff", ">u2", 65535), ("tiff", "f4", 1)]
)
def test_high_bit_depth_is_scaled_not_clipped(tmp_path, source_image, suffix, dtype, white_level):
    gray = source_image.convert("L")
    Image.fromarray((np.asarray(gray) / 255 * white_level).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert compute_mean_difference(load_file(tmp_path / f"a.{suffix}"), gray.convert("RGB")) < 0.5


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("L", {"transparency": 0})]
)
def test_transparent_pixels_become_white(tmp_path, mode, options):
    Image.new(mode, (4, 4)).save(tmp_path / "a.png", **options)
    assert load_file(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>Not found</html>", DEMO_IMAGES[0].read_bytes()[:9000], b"%!PS-Adobe-3.0 EPSF-3.0"],
    ids=range(4),
)
def test_corrupt_file_error_names_path(tmp_path, content):
    (tmp_path / "broken.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=r"broken\.jpg: the (file is not an image|image cannot be decoded)"):
        load_file(tmp_path / "broken.jpg")


@pytest.mark.parametrize("side", [11_000, 20_000])
def test_image_above_pixel_limit_is_rejected(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "huge.png")
    with pytest.raises(ImageError, match="120,000,000 pixels"):
        load_file(tmp_path / "huge.png")


def test_collage_contains_images_in_order(tmp_path):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    tiles = []
    for index, color in enumerate(colors):
        Image.new("RGB", (30 + 10 * index, 30), color).save(tmp_path / f"{index}.png")
        tiles.append(ImageRef(str(tmp_path / f"{index}.png"), str(index)))
    collage = images.load_image(images.make_collage(tiles))
    assert [collage.getpixel(center) for center in [(224, 270), (672, 270), (224, 766)]] == colors
    assert collage.crop((200, 0, 250, 48)).getextrema()[0][0] == 0  # the label of the first tile
    assert images.make_collage(tiles).digest != images.make_collage(tiles[::-1]).digest
