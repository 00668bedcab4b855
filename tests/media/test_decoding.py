"""Metadata, bit depths, ICC profiles, special files, large collages and `--max-pixels`."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from encoder_fixtures import MeanColorEncoder, write_split_files
from helpers import DEMO_IMAGES, StubModel, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import (
    SRGB_PROFILE,
    SWAPPED_PROFILE,
    compute_mean_difference,
    make_linear_gray_profile,
    write_16_bit_png,
    write_16_bit_tiff,
)
from PIL import Image, PngImagePlugin
from scripted_server import ScriptedServer

import eyechart
from eyechart.encoders.features import embed_images
from eyechart.errors import ImageError, InputError
from eyechart.files import compute_file_digest, get_cache_directory
from eyechart.media.corruptions import find_masks
from eyechart.media.images import has_revised_pixels, limit_pixels, load_image, make_collage
from eyechart.models.openai_api.image_encoding import encode_image
from eyechart.storage.pixel_digests import find_pixel_digests
from eyechart.types import ImageRef

DEMO_IMAGE = np.asarray(Image.open(DEMO_IMAGES[2]).resize((48, 32)))


def make_ref(path):
    return ImageRef(str(path), compute_file_digest(path))


def write_questions(*image_lists, question="Is it red?"):
    return write_rows("q.jsonl", [{"images": names, "question": question, "answer": "yes"} for names in image_lists])


@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
def test_png_with_large_metadata_loads(tmp_path, method):
    metadata = PngImagePlugin.PngInfo()
    getattr(metadata, method)("workflow", "x" * 3_000_000, zip=True)
    Image.fromarray(DEMO_IMAGE).save(tmp_path / "a.png", pnginfo=metadata)
    assert np.array_equal(load_image(make_ref(tmp_path / "a.png")), DEMO_IMAGE)


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("layout", ["gray", "rgb", "rgba", "rgba with 16-bit alpha", "tiff"])
def test_narrow_data_in_16_bit_samples_uses_full_range(tmp_path, bit_count, layout):
    pixels = DEMO_IMAGE[..., :1] if layout == "gray" else DEMO_IMAGE
    white_level = 2**bit_count - 1
    samples = np.rint(pixels / 255 * white_level)
    if layout.startswith("rgba"):
        samples = np.dstack([samples, np.full(DEMO_IMAGE.shape[:2], white_level if layout == "rgba" else 65535)])
    path = (write_16_bit_tiff if layout == "tiff" else write_16_bit_png)(tmp_path / "image", samples)
    assert compute_mean_difference(load_image(make_ref(path)), pixels) < 0.5
    assert has_revised_pixels(str(path)) == (bit_count < 16)


@pytest.mark.parametrize("band_count", [1, 3])
def test_dark_image_scaled_to_16_bits_stays_dark(tmp_path, band_count):
    path = write_16_bit_png(tmp_path / "a.png", np.full((4, 4, band_count), 10 * 257))
    assert load_image(make_ref(path)).getpixel((0, 0)) == (10, 10, 10)
    assert not has_revised_pixels(str(path))


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [*((suffix, "RGB") for suffix in ("jpg", "png", "webp", "tiff", "heic", "avif")), ("png", "P"), ("png", "RGBA")],
)
def test_icc_profile_is_converted_to_srgb(tmp_path, suffix, mode):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (16, 16), "red").convert(mode).save(path, icc_profile=SWAPPED_PROFILE)
    assert compute_mean_difference(load_image(make_ref(path)), (0, 0, 255)) < 3
    assert has_revised_pixels(str(path))


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_gray_profile_is_converted_to_srgb(tmp_path, mode):
    Image.new("L", (4, 4), 128).convert(mode).save(tmp_path / "a.png", icc_profile=make_linear_gray_profile())
    assert compute_mean_difference(load_image(make_ref(tmp_path / "a.png")), 188) <= 1


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"corrupt", make_linear_gray_profile()], ids=range(3))
def test_srgb_or_unusable_profile_changes_no_pixel(tmp_path, profile):
    Image.fromarray(DEMO_IMAGE).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(load_image(make_ref(tmp_path / "a.png")), DEMO_IMAGE)
    assert not has_revised_pixels(str(tmp_path / "a.png"))


def test_only_images_with_revised_pixels_get_new_request_keys():
    for name, profile in {"plain.jpg": None, "srgb.jpg": SRGB_PROFILE, "swapped.jpg": SWAPPED_PROFILE}.items():
        Image.new("RGB", (8, 8), "red").save(name, icc_profile=profile)
    model = StubModel("yes")
    path = write_questions(["plain.jpg"], ["srgb.jpg"], ["swapped.jpg"])
    result = eyechart.run(path, model=model)
    images = [request.images[0] for request in model.received_requests]
    assert [Path(image.path).name for image in images if image != make_ref(image.path)] == ["swapped.jpg"]
    assert result.answers["image_digests"][2].to_list() == [compute_file_digest("swapped.jpg")]
    assert eyechart.run(path, model=model, dry_run=True).calls == 0


def test_each_file_is_inspected_once():
    Image.new("RGB", (8, 8)).save("plain.png")
    Image.new("RGB", (8, 8)).save("swapped.png", icc_profile=SWAPPED_PROFILE)
    digests = {name: compute_file_digest(name) for name in ("plain.png", "swapped.png")}
    expected = find_pixel_digests(digests)
    Path("swapped.png").replace("plain.png")
    assert list(expected) == ["swapped.png"]
    assert find_pixel_digests(digests) == expected
    assert find_pixel_digests({}) == {}


def test_special_file_is_rejected_as_image_and_as_mask(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    for path in (str(tmp_path / "a.png"), os.devnull):
        with pytest.raises(ImageError, match="not a regular file"):
            load_image(ImageRef(path, ""))
    with pytest.raises(InputError, match="not a regular file"):
        find_masks(["/images/a.jpg"], tmp_path)


@pytest.mark.parametrize("argument", ["data/q.json", "data"])
def test_special_file_is_rejected_as_question_file(argument):
    Path("data").mkdir()
    os.mkfifo("data/q.json")
    with pytest.raises(InputError, match=r"q\.json: .*not a regular file"):
        eyechart.run(argument, model=StubModel("yes"))


def test_collage_of_over_26_images_keeps_whole_prompt():
    Image.new("RGB", (1000, 1), "red").save("a.png")
    question = " ".join(f"<image {number}>" for number in range(1, 29)) + " Is it red?"
    path = write_questions(["a.png"] * 28, question=question)
    (request,) = eyechart.run(path, model=StubModel("yes"), collage=True, dry_run=True).first_requests
    assert "[image Z] [image 27] [image 28] Is it red?" in request.text
    assert load_image(request.images[0]).size == (6 * 448, 5 * 496)
    with pytest.raises(ImageError, match="a grid of 600 images exceeds"):
        load_image(make_collage([make_ref("a.png")] * 600))


@settings(max_examples=40)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 20_000))
def test_limited_image_fits_and_keeps_aspect_ratio(width, height, max_pixels):
    Image.new("RGB", (width, height)).save("a.png")
    original = make_ref("a.png")
    limited = limit_pixels(original, max_pixels)
    image = load_image(limited)
    assert image.width * image.height <= max_pixels
    assert (limited.digest == original.digest) == (width * height <= max_pixels)
    if min(image.size) > 1:
        assert abs(image.width * height - image.height * width) <= max(width, height)


def test_max_pixels_applies_last_and_is_part_of_request_key():
    Image.fromarray(DEMO_IMAGE).save("a.png")
    path = write_questions(["a.png"], ["a.png", "a.png"])
    model = StubModel("yes")
    keywords = {"model": model, "collage": True, "corrupt": "blur=1", "thumbnails": False}
    eyechart.run(path, max_pixels=384, **keywords)
    assert {load_image(request.images[0]).size for request in model.received_requests} == {(24, 16), (26, 14)}
    limits = (384, 100, 48 * 32)
    assert [eyechart.run(path, max_pixels=limit, dry_run=True, **keywords).calls for limit in limits] == [0, 4, 4]


def test_max_pixels_downscales_upload():
    Image.fromarray(DEMO_IMAGE).save("a.jpg")
    with ScriptedServer() as server:
        eyechart.run(write_questions(["a.jpg"]), model="openai:m", base_url=server.url, max_pixels=384)
    ((_, data),) = server.calls[0].images
    assert Image.open(io.BytesIO(data)).size == (24, 16)


def test_upload_has_converted_colors():
    Image.new("RGB", (16, 16), "red").save("a.jpg", icc_profile=SWAPPED_PROFILE)
    _, _, text = encode_image(make_ref("a.jpg"), 10**6).url_json.partition(b",")
    assert compute_mean_difference(Image.open(io.BytesIO(base64.b64decode(text))), (0, 0, 255)) < 3


def test_features_of_unconverted_pixels_are_not_reused(tmp_path, monkeypatch):
    write_split_files(tmp_path / "set", train_count=1, test_count=1)
    paths = sorted(map(str, tmp_path.rglob("*.png")))
    Image.new("RGB", (8, 8), "red").save(paths[0], icc_profile=SWAPPED_PROFILE)
    with monkeypatch.context() as patch:  # as release 0.1.0 did
        patch.setattr("eyechart.encoders.features.find_pixel_digests", lambda digests: {})
        embed_images(MeanColorEncoder(), paths)
    (keys_path,) = get_cache_directory().glob("features/*/keys")
    eyechart.probe(tmp_path / "set", model=MeanColorEncoder(), thumbnails=False)
    assert keys_path.stat().st_size == 16 * (len(paths) + 1)
