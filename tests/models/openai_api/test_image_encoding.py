"""The pixels and metadata of uploaded images."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from scripted_server import ScriptedServer, make_requests, send_requests

from eyechart.errors import ImageError
from eyechart.media.images import limit_pixels, load_image, make_collage
from eyechart.models.openai_api import endpoints, image_encoding
from eyechart.types import ImageRef

SECRET = b"PRIVATE-LOCATION"


def make_noise_image(mode="RGB", size=(48, 32), seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 4), np.uint8)).convert(mode)


def save_with_metadata(name, image, orientation=1, **options):
    exif = Image.Exif()
    png_info = PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = SECRET
    png_info.add_text("Comment", SECRET.decode())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image.save(name, exif=exif.tobytes(), xmp=SECRET, comment=SECRET, pnginfo=png_info, icc_profile=profile, **options)
    with Path(name).open("ab") as file:
        file.write(b"" if name.endswith(".heic") else SECRET)
    return ImageRef(name, name)


def encode_and_decode(image_ref, max_bytes=10**9):
    header, _, data = image_encoding.encode_image(image_ref, max_bytes).url_json.strip(b'"').partition(b",")
    data = base64.b64decode(data)
    decoded_image = Image.open(io.BytesIO(data))
    assert header.decode() == f"data:{decoded_image.get_format_mimetype()};base64"
    assert SECRET not in data
    assert not decoded_image.info.keys() & {"exif", "xmp", "comment", "icc_profile", "mp"}
    return decoded_image, data


def assert_same_pixels(decoded_image, image_ref):
    assert np.array_equal(np.asarray(decoded_image.convert("RGB")), np.asarray(load_image(image_ref)))


@pytest.mark.parametrize(
    ("name", "mode", "options", "expected_format"),
    [
        ("a.jpg", "RGB", {}, "JPEG"),
        ("a.jpg", "L", {}, "JPEG"),
        ("a.jpg", "RGB", {"keep_rgb": True}, "JPEG"),
        ("a.png", "RGB", {"format": "JPEG"}, "JPEG"),
        ("a.mpo", "RGB", {"save_all": True, "append_images": [make_noise_image(seed=1)]}, "JPEG"),
        ("a.jpg", "RGB", {"orientation": 6}, "PNG"),
        ("a.jpg", "CMYK", {}, "PNG"),
        ("a.png", "RGB", {}, "PNG"),
        ("a.png", "RGBA", {}, "PNG"),
        ("a.png", "P", {}, "PNG"),
        ("a.png", "I;16", {}, "PNG"),
        ("a.png", "RGB", {"orientation": 3}, "PNG"),
        ("a.png", "RGB", {"save_all": True, "append_images": [make_noise_image(seed=1)]}, "PNG"),
        ("a.webp", "RGB", {}, "WEBP"),
        ("a.webp", "RGB", {"lossless": True}, "WEBP"),
        ("a.webp", "RGBA", {}, "PNG"),
        ("a.webp", "RGB", {"save_all": True, "append_images": [make_noise_image(seed=1)]}, "PNG"),
        ("a.gif", "P", {}, "PNG"),
        ("a.tif", "RGB", {}, "PNG"),
        ("a.heic", "RGB", {"orientation": 6}, "PNG"),
    ],
)
def test_upload_has_loader_pixels_and_no_metadata(name, mode, options, expected_format):
    image_ref = save_with_metadata(name, make_noise_image(mode), **options)
    decoded_image, _ = encode_and_decode(image_ref)
    assert (decoded_image.format, getattr(decoded_image, "n_frames", 1)) == (expected_format, 1)
    assert_same_pixels(decoded_image, image_ref)


@given(
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    options=st.fixed_dictionaries(
        {
            "quality": st.integers(1, 100),
            "progressive": st.booleans(),
            "subsampling": st.integers(0, 2),
            "restart_marker_blocks": st.integers(0, 3),
        }
    ),
    extra_bytes=st.binary(max_size=40),
)
def test_jpeg_compressed_data_is_preserved(size, options, extra_bytes):
    make_noise_image(size=size).save("original.jpg", **options)
    original_data = Path("original.jpg").read_bytes()
    segment_data = b"\xff\xd9" + extra_bytes + SECRET
    segment = b"\xff\xe9" + (len(segment_data) + 2).to_bytes(2) + segment_data
    Path("a.jpg").write_bytes(
        original_data[:20] + segment + original_data[20:-2] + segment + original_data[-2:] + original_data + extra_bytes
    )
    assert encode_and_decode(ImageRef("a.jpg", "a"))[1] == original_data


@given(
    name=st.sampled_from(["a.jpg", "a.png", "a.webp"]), offset_fraction=st.floats(0, 0.999), is_truncated=st.booleans()
)
def test_corrupt_file_behaves_as_in_loader(name, offset_fraction, is_truncated):
    make_noise_image().save(name)
    data = bytearray(Path(name).read_bytes())
    image_ref = ImageRef(name, name)
    offset = int(offset_fraction * len(data))
    data[offset] ^= 0xFF
    Path(name).write_bytes(data[:offset] if is_truncated else data)
    try:
        load_image(image_ref)
    except ImageError:
        with pytest.raises(ImageError):
            encode_and_decode(image_ref)
    else:
        assert_same_pixels(encode_and_decode(image_ref)[0], image_ref)


def test_collage_is_rendered():
    image_ref = make_collage(
        [save_with_metadata("a.jpg", make_noise_image()), save_with_metadata("b.jpg", make_noise_image(seed=1))]
    )
    assert_same_pixels(encode_and_decode(image_ref)[0], image_ref)


def test_real_jpegs_are_not_reencoded(test_data):
    for path in sorted((test_data / "flowers102" / "jpg").iterdir())[::40]:
        image_ref = ImageRef(str(path), "")
        decoded_image, data = encode_and_decode(image_ref)
        assert decoded_image.format == "JPEG"
        assert len(data) <= path.stat().st_size
        assert_same_pixels(decoded_image, image_ref)


def test_oversized_image_keeps_aspect_ratio():
    decoded_image, data = encode_and_decode(
        save_with_metadata("a.png", make_noise_image(size=(400, 200))), max_bytes=20_000
    )
    assert 10_000 < len(data) <= 20_000
    assert decoded_image.width / decoded_image.height == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(("mode", "orientation"), [("RGB", 6), ("CMYK", 1)])
def test_converted_photograph_stays_near_its_file_size(monkeypatch, mode, orientation):
    monkeypatch.setattr(image_encoding, "_LOSSY_TARGET_BYTES", 10_000)
    image = make_noise_image(mode, (100, 75)).resize((800, 600), Image.Resampling.BICUBIC)
    image_ref = save_with_metadata("a.jpg", image, orientation, quality=85)
    decoded_image, data = encode_and_decode(image_ref)
    assert len(data) <= 2 * Path("a.jpg").stat().st_size
    assert np.abs(np.asarray(decoded_image, int) - np.asarray(load_image(image_ref))).mean() < 3


def test_max_pixels_shrinks_the_upload_of_a_photograph():
    image = make_noise_image(size=(150, 100)).resize((1200, 800), Image.Resampling.BICUBIC)
    decoded_image, data = encode_and_decode(limit_pixels(save_with_metadata("a.jpg", image, quality=90), 240_000))
    assert decoded_image.size == (600, 400)
    assert len(data) < Path("a.jpg").stat().st_size


def test_images_share_request_limit(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "key")
    monkeypatch.setattr(endpoints, "_GEMINI_LIMITS", endpoints.UploadLimits(image_bytes=50_000, request_bytes=60_000))
    paths = [save_with_metadata(f"{seed}.png", make_noise_image(size=(100, 100), seed=seed)).path for seed in range(3)]
    with ScriptedServer() as server:
        (reply,) = send_requests(server, make_requests(1, *paths), "gemini:g")
    assert len(server.calls[0].images) == 3
    assert sum(len(data) for _, data in server.calls[0].images) <= 60_000
    assert "size limit" in reply.caveats[0]


def test_each_image_is_encoded_once_and_corrupt_image_fails_alone(monkeypatch):
    encoded_paths = []
    original_encode = image_encoding.encode_image

    def record_encode(image_ref, max_bytes):
        encoded_paths.append(image_ref.path)
        return original_encode(image_ref, max_bytes)

    monkeypatch.setattr(image_encoding, "encode_image", record_encode)
    path_a, path_b, path_c = (save_with_metadata(f"{seed}.jpg", make_noise_image(seed=seed)).path for seed in range(3))
    Path("corrupt.jpg").write_bytes(Path(path_a).read_bytes()[:-500])
    with ScriptedServer() as server:
        replies = send_requests(
            server,
            make_requests(3, path_a, path_c)
            + make_requests(2, "corrupt.jpg")
            + make_requests(3, path_b, path_c)
            + make_requests(1, path_a),
        )
    assert [index for index, reply in enumerate(replies) if reply.error] == [3, 4]
    assert "corrupt.jpg" in replies[3].error
    assert sorted(encoded_paths) == [path_a, path_b, path_c, "corrupt.jpg"]
