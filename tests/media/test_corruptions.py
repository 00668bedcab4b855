"""Parsing and applying `--corrupt` values, and finding masks."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import eyechart
from eyechart.errors import ImageError, InputError
from eyechart.media.corruptions import find_masks, parse_corruptions
from eyechart.media.images import add_corruptions, load_image
from eyechart.types import Corruption, ImageRef

IMAGE = ImageRef(str(Path(eyechart.__file__).parent / "demo_data" / "cat.jpg"), "ab" * 32)
ORIGINAL_PIXELS = np.asarray(load_image(IMAGE)).astype(int)
IS_OBJECT = np.zeros(ORIGINAL_PIXELS.shape[:2], bool)
IS_OBJECT[40:120, 60:160] = True


def corrupt_image(spec, seed=0, mask=None, image=IMAGE):
    (corruptions,) = parse_corruptions([spec]).values()
    return add_corruptions(image, corruptions, seed, mask)


def load_pixels(*arguments, **keywords):
    return np.asarray(load_image(corrupt_image(*arguments, **keywords))).astype(int)


def save_mask(mask, name="mask.png"):
    mask.save(name)
    return ImageRef(name, name)


def test_values_expand_to_named_variants():
    variants = parse_corruptions(["blur", " Noise = 2.5, 100", "jpeg=20,20+blur=1,2", "background", "blur=3"])
    names = "blur=1 blur=3 blur=5 noise=2.5 noise=100 jpeg=20+blur=1 jpeg=20+blur=2 background=128"
    assert list(variants) == names.split()
    assert variants["jpeg=20+blur=2"] == (Corruption("jpeg", 20), Corruption("blur", 2))
    assert parse_corruptions(variants) == variants


@pytest.mark.parametrize(
    "spec", ["fog", "", "blur=", "blur=-1", "blur=nan", "jpeg=0", "blur,noise", "blur+" * 9 + "blur"]
)
def test_invalid_values_are_rejected(spec):
    with pytest.raises(InputError, match="--corrupt"):
        parse_corruptions([spec])


def test_stronger_blur_and_lower_jpeg_quality_increase_pixel_error():
    for specs in (["blur=1", "blur=3", "blur=5"], ["jpeg=50", "jpeg=20", "jpeg=5"]):
        mild, moderate, strong = (np.abs(load_pixels(spec) - ORIGINAL_PIXELS).mean() for spec in specs)
        assert 0 < mild < moderate < strong


def test_noise_sets_requested_proportion_to_black_or_white():
    noisy = load_pixels("noise=10")
    changed_pixels = noisy[(noisy != ORIGINAL_PIXELS).any(axis=2)]
    assert len(changed_pixels) / IS_OBJECT.size == pytest.approx(0.1, abs=0.005)
    assert set(changed_pixels.sum(axis=1)) == {0, 765}
    assert (changed_pixels == 255).mean() == pytest.approx(0.5, abs=0.02)


def test_only_noise_depends_on_seed_and_image_digest():
    assert (load_pixels("noise=10") == load_pixels("noise=10")).all()
    assert (load_pixels("noise=10") != load_pixels("noise=10", seed=1)).any()
    assert (load_pixels("noise=10") != load_pixels("noise=10", image=ImageRef(IMAGE.path, "cd" * 32))).any()
    assert corrupt_image("blur=1", seed=1) == corrupt_image("blur=1")
    images = [
        IMAGE,
        corrupt_image("noise=10"),
        corrupt_image("noise=10", seed=1),
        corrupt_image("noise=5"),
        corrupt_image("blur=5"),
    ]
    images += [corrupt_image("hue", mask=ImageRef("same.png", digest)) for digest in "ab"]
    assert len({image.digest for image in images}) == len(images)


def make_palette_mask():
    mask = Image.fromarray(IS_OBJECT.astype(np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0])
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(IS_OBJECT),
        Image.fromarray(IS_OBJECT.astype(np.uint8)),
        Image.fromarray(np.where(IS_OBJECT, 250, 9).astype(np.uint8)).convert("RGB"),
        Image.fromarray(np.dstack([ORIGINAL_PIXELS, 255 * IS_OBJECT]).astype(np.uint8)),
        Image.fromarray(IS_OBJECT.repeat(2, axis=0).repeat(2, axis=1)),
        make_palette_mask(),
    ],
)
def test_each_mask_format_separates_object_from_background(mask):
    gray_background, rotated_hue, desaturated = (
        load_pixels(spec, mask=save_mask(mask)) for spec in ("background", "hue=120", "saturation")
    )
    assert (gray_background[~IS_OBJECT] == 128).all()
    assert (gray_background[IS_OBJECT] == ORIGINAL_PIXELS[IS_OBJECT]).all()
    assert (rotated_hue[~IS_OBJECT] == ORIGINAL_PIXELS[~IS_OBJECT]).all()
    assert (
        np.abs(rotated_hue[IS_OBJECT] - np.roll(ORIGINAL_PIXELS[IS_OBJECT], 1, axis=1)).mean() < 2
    )  # red becomes green
    assert not np.ptp(desaturated[IS_OBJECT], axis=1).any()


def test_empty_or_mismatched_mask_raises_image_error():
    with pytest.raises(ImageError, match="10×500"):
        load_pixels("hue", mask=save_mask(Image.new("L", (10, 500), 255)))
    with pytest.raises(ImageError, match="marks no object"):
        load_pixels("hue", mask=save_mask(Image.fromarray(IS_OBJECT & False)))


def test_masks_match_by_relative_path_or_stem(tmp_path):
    for name in ("cats/1.png", "dogs/1.png", "2.PNG"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    masks = find_masks(["/p/cats/1.jpg", "/p/dogs/1.jpg", "/p/dogs/2.jpg"], tmp_path)
    assert [str(Path(mask).relative_to(tmp_path)) for mask in masks.values()] == ["cats/1.png", "dogs/1.png", "2.PNG"]
    with pytest.raises(InputError, match=r"2 of 2 images .*/p/birds/1\.jpg, /p/3\.jpg"):
        find_masks(["/p/birds/1.jpg", "/p/3.jpg"], tmp_path)
    with pytest.raises(InputError, match="matches both"):
        find_masks(["/p/dogs/2.jpg"], tmp_path, other_images=["/p/cats/2.jpg"])
