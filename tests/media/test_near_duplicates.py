from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import eyechart
from eyechart.media.near_duplicates import Fingerprints, compute_fingerprints, find_near_pairs

IMAGE_PATHS = sorted((Path(eyechart.__file__).parent / "demo_data").glob("*.jpg"))


def write_resized_copies(image_paths, directory, scale, suffix, **save_options):
    paths = [directory / f"{index}{suffix}" for index in range(len(image_paths))]
    for image_path, path in zip(image_paths, paths, strict=True):
        with Image.open(image_path) as image:
            image.resize((int(image.width * scale), int(image.height * scale))).save(path, **save_options)
    return paths


@pytest.mark.parametrize(
    ("scale", "suffix", "quality"), [(1, ".jpg", 30), (0.37, ".jpg", 60), (1.5, ".webp", 50), (0.5, ".png", 0)]
)
def test_resized_or_recompressed_copy_matches_only_its_source(tmp_path, scale, suffix, quality):
    copy_paths = write_resized_copies(IMAGE_PATHS, tmp_path, scale, suffix, quality=quality)
    assert find_near_pairs(compute_fingerprints(IMAGE_PATHS), compute_fingerprints(copy_paths)) == [
        (index, index) for index in range(len(IMAGE_PATHS))
    ]


def test_exif_rotated_copy_matches_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(IMAGE_PATHS[0]) as image:
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    assert find_near_pairs(compute_fingerprints([*IMAGE_PATHS, tmp_path / "rotated.jpg"])) == [(0, len(IMAGE_PATHS))]


def test_recolored_shapes_and_different_text_pages_do_not_match(tmp_path):
    for name, color in (("red", (200, 60, 60)), ("green", (40, 140, 70))):
        image = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(image).ellipse((40, 40, 160, 160), color)
        image.save(tmp_path / f"{name}.png")
    for name, text in (("one", "Total due: 12\nPaid in May"), ("two", "Nothing is owed\nfor this year")):
        image = Image.new("RGB", (400, 400), "white")
        ImageDraw.Draw(image).text((20, 20), text, "black")
        image.save(tmp_path / f"{name}.png")
    assert find_near_pairs(compute_fingerprints(sorted(tmp_path.iterdir()))) == []


def test_unreadable_files_are_reported_and_match_nothing(tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(IMAGE_PATHS[0].read_bytes()[:9000])
    fingerprints = compute_fingerprints([tmp_path / "truncated.jpg", IMAGE_PATHS[0], tmp_path / "absent.jpg"])
    assert sorted(fingerprints.errors) == [0, 2]
    assert find_near_pairs(fingerprints) == []
    assert find_near_pairs(fingerprints, compute_fingerprints([])) == []
    assert find_near_pairs(compute_fingerprints([]), fingerprints) == []


def test_pair_count_is_bounded_for_identical_placeholders():
    placeholder = compute_fingerprints(IMAGE_PATHS[:1])
    pairs = find_near_pairs(
        Fingerprints(np.repeat(placeholder.blocks, 500, 0), np.repeat(placeholder.detail, 500, 0), {})
    )
    assert len(pairs) <= 16 * 500
    assert {index for pair in pairs for index in pair} == set(range(500))


def test_duplicates_are_found_among_thousands_of_similar_images():
    rng = np.random.default_rng(0)
    pages = rng.integers(200, 250, (4000, 24 * 24))
    noisy_copies = pages[:200] + rng.integers(-2, 3, (200, 24 * 24))
    fingerprints = Fingerprints(
        np.full((4200, 48), 225, np.uint8), np.vstack([pages, noisy_copies]).astype(np.uint8), {}
    )
    assert find_near_pairs(fingerprints) == [(index, 4000 + index) for index in range(200)]


def test_flowers_dataset_has_no_duplicates(test_data):
    image_paths = sorted((test_data / "flowers102").rglob("*.jpg"))
    assert len(image_paths) == 816
    assert find_near_pairs(compute_fingerprints(image_paths)) == []
