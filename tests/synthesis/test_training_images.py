"""The images that `synthesize` accepts, and those that its training rows name."""

import json
import os
from pathlib import Path

import pytest
from fake_synthesis_model import FakeSynthesisModel
from helpers import DEMO_IMAGES, read_rows
from image_files import SWAPPED_PROFILE, compute_mean_difference, write_rotated_jpeg
from PIL import Image

import eyechart
from eyechart import InputError
from eyechart.files import compute_file_digest
from eyechart.synthesis.input_images import require_confined_lists
from eyechart.types import ImageRef


def run_synthesis(images, model=None, **keywords):
    model = model or FakeSynthesisModel()
    return eyechart.synthesize(images, model=model, out="out", depth=1, top_k=1, budget=2, test_share=0, **keywords)


def test_training_rows_name_copy_only_where_plain_decoding_differs():
    photos = [Image.open(path).resize((96, 64)) for path in DEMO_IMAGES]
    write_rotated_jpeg(Path("0.jpg"), photos[0])
    photos[1].save("1.heic")
    photos[2].save("2.png", icc_profile=SWAPPED_PROFILE)
    photos[3].putalpha(128)
    photos[3].save("3.png")
    photos[4].save("4.jpg")
    photos[5].convert("RGBA").save("5.png")
    originals = sorted(Path.cwd().iterdir())
    run_synthesis(".")
    stale_path = Path("out/trees/.0123abcd.tree.json")
    stale_path.touch()
    os.utime(stale_path, (0, 0))
    summary = run_synthesis(".").summary  # the copies are now below the input directory
    assert (summary.images["train"], summary.left_out, stale_path.exists()) == (6, {}, False)
    paths = [Path(row["images"][0]) for row in read_rows("out/sharegpt_train.jsonl")]
    assert [Path(row["images"][0]) for row in read_rows("out/messages_train.jsonl")] == paths
    assert [path in originals for path in paths] == [False] * 4 + [True] * 2
    for path, original in zip(paths, originals, strict=True):
        with Image.open(path, formats=["JPEG", "PNG"]) as image:
            assert compute_mean_difference(image.convert("RGB"), eyechart.load_image(ImageRef(str(original), ""))) < 3


def test_name_that_is_not_utf8_is_rejected():
    Path(os.fsdecode(b"\xff.jpg")).write_bytes(DEMO_IMAGES[0].read_bytes())
    with pytest.raises(InputError, match="not UTF-8"):
        run_synthesis(".")


@pytest.mark.parametrize("name", ["a.jpg", "list.json"])
def test_special_file_is_rejected(name):
    os.mkfifo(name)
    with pytest.raises(InputError, match="not a regular file"):
        run_synthesis(name)


@pytest.mark.parametrize("role", ["generator", "judge"])
def test_list_cannot_upload_external_image(role):
    Path("list.json").write_text(json.dumps([str(DEMO_IMAGES[0])]))
    remote = {"base_url": "https://models.invalid/v1"}
    keywords = (
        {"model": "openai:m", **remote} if role == "generator" else {"judge": "openai:m", "judge_settings": remote}
    )
    with pytest.raises(InputError, match=r"list\.json: .*demo_data.*--allow-images DIR"):
        run_synthesis("list.json", **keywords)
    require_confined_lists(["list.json"], [str(DEMO_IMAGES[0].parent)])


def test_image_with_revised_pixels_has_new_tree_and_a_thumbnail():
    Image.open(DEMO_IMAGES[0]).save("a.jpg", icc_profile=SWAPPED_PROFILE)
    run_synthesis("a.jpg")
    (tree_path,) = Path("out/trees").iterdir()
    assert not compute_file_digest("a.jpg").startswith(tree_path.stem)
    assert "data:image/jpeg" in Path("out/report.html").read_text()
