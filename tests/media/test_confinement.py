"""Which images a downloaded dataset may name, and which a local file may upload."""

import os
import tempfile
from pathlib import Path

import fgbmk_files
import pytest
from helpers import StubModel
from hypothesis import given, settings
from hypothesis import strategies as st
from published_fixtures import (
    make_heritage_file,
    make_hvcu_item,
    write_heritage_data,
    write_hvcu_data,
    write_image,
    write_json,
)
from scripted_server import ScriptedServer
from table_files import make_base64_png, read_questions, write_table

import eyechart
from eyechart.benchmarks.base import Benchmark
from eyechart.errors import InputError
from eyechart.media.confinement import ImageScope, get_image_cache_directory
from eyechart.runner.evaluation import Evaluation
from eyechart.runner.image_confinement import is_remote_model
from eyechart.types import Question

REMOTE_URL = "https://models.invalid/v1"
CUSTOM_BENCHMARK = Benchmark(
    name="custom",
    convert_row=lambda row: Question(id="1", images=(row["image"],), prompt="Is it?", kind="yesno", gold="yes"),
)


@pytest.fixture
def private_image(tmp_path):
    write_image(tmp_path / "private/secret.png")
    return tmp_path / "private/secret.png"


@pytest.fixture
def snapshot(tmp_path):
    path = tmp_path / "hub/datasets--lab--set/snapshots/0123"
    path.mkdir(parents=True)
    return path


def write_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def write_questions(directory, image, form="table"):
    """Write a question file that names `image`."""
    if form == "hvcu":
        path = directory / "Data/Affective-Reasoning.json"
        write_json(path, [make_hvcu_item(1) | {"id": image.removesuffix(".png")}])
    elif form == "heritage":
        path = directory / "quesion_info/q1.json"
        content = make_heritage_file("q1")
        content["question_info"]["options_INFO"][-1]["img_url"] = image
        write_json(path, content)
    elif form == "fgbmk":
        path = fgbmk_files.write_rows(directory / "questions.jsonl", [fgbmk_files.make_short_row(image, "rose")])
    else:
        path = write_table(directory / "test.jsonl", [{"image": image, "question": "Is it?", "answer": "yes"}])
    return path


def count_remote_questions(source, **keywords):
    """Read and check the questions as a run with a remote model does. No backend is opened."""
    return Evaluation([source], "openai:m", {"base_url": REMOTE_URL, **keywords})._dataset.questions.height


@pytest.mark.parametrize("form", ["table", "hvcu", "heritage", "fgbmk", "custom"])
@pytest.mark.parametrize("has_images_flag", [False, True])
@pytest.mark.parametrize("prefix", ["", "../" * 30])
def test_hub_dataset_cannot_name_local_image(tmp_path, snapshot, private_image, form, has_images_flag, prefix):
    (tmp_path / "images").mkdir()
    path = write_questions(snapshot, f"{prefix}{private_image}", form)
    keywords = {"images": tmp_path / "images"} if has_images_flag else {}
    with pytest.raises(InputError, match=r"row \d+: the image .*secret\.png is outside the dataset"):
        eyechart.run(path, model=StubModel("A"), benchmark=CUSTOM_BENCHMARK if form == "custom" else None, **keywords)


@pytest.mark.parametrize("name", ["file.png", "directory/secret.png", "cache"])
def test_hub_dataset_cannot_reach_local_image_indirectly(snapshot, private_image, name):
    write_link(snapshot / "file.png", private_image)
    write_link(snapshot / "directory", private_image.parent)
    get_image_cache_directory().mkdir()
    image = f"{get_image_cache_directory()}/{'../' * 30}{private_image}" if name == "cache" else name
    with pytest.raises(InputError, match="outside the dataset"):
        read_questions(write_questions(snapshot, image))


def test_hub_dataset_may_name_blobs_and_directories_of_user(tmp_path, snapshot, private_image):
    write_image(tmp_path / "hub/blobs/ab/shared.png")
    write_link(snapshot.parents[1] / "blobs/etag", "../../blobs/ab/shared.png")
    write_link(snapshot / "a.png", "../../blobs/etag")
    assert count_remote_questions(write_questions(snapshot, "a.png")) == 1
    assert count_remote_questions(write_questions(snapshot, "secret.png"), images=private_image.parent) == 1
    assert count_remote_questions(write_questions(snapshot, str(private_image)), allow_images=private_image.parent) == 1


@pytest.mark.parametrize("form", ["table", "hvcu", "heritage", "fgbmk"])
def test_local_file_cannot_upload_external_image(tmp_path, private_image, form):
    path = write_questions(tmp_path / "data", str(private_image), form)
    with pytest.raises(InputError, match=f"1 in {private_image.parent}, .*--allow-images DIR"):
        eyechart.run(path, model="openai:m", base_url=REMOTE_URL, out="out")
    assert not Path("out").exists()
    assert count_remote_questions(path, allow_images=private_image.parent)


@pytest.mark.parametrize("name", ["../private/secret.png", "link.png", "../data-2/a.png", "../Images/a.png"])
def test_local_file_cannot_upload_external_image_indirectly(tmp_path, private_image, name):
    write_link(tmp_path / "data/link.png", private_image)
    write_image(tmp_path / "data-2/a.png")
    write_image(tmp_path / "Images/a.png")
    with pytest.raises(InputError, match="--allow-images"):
        count_remote_questions(write_questions(tmp_path / "data", name))


def test_mask_cannot_link_to_external_image(tmp_path, private_image):
    write_image(tmp_path / "data/a.png")
    write_link(tmp_path / "masks/a.png", private_image)
    with pytest.raises(InputError, match=r"masks: .*--allow-images"):
        count_remote_questions(write_questions(tmp_path / "data", "a.png"), corrupt="hue", masks=tmp_path / "masks")


def test_published_layouts_need_no_flag(tmp_path, monkeypatch, private_image):
    write_heritage_data(tmp_path / "heritage")
    write_hvcu_data(tmp_path / "hvcu")
    write_image(tmp_path / "nested/a.png")
    write_questions(tmp_path / "nested/questions", "../a.png")
    write_link(tmp_path / "link", tmp_path / "nested")
    write_questions(tmp_path / "embedded", make_base64_png("red"))
    for name in (
        "heritage",
        "heritage/quesion_info",
        "heritage/quesion_info/q2.json",
        "hvcu",
        "nested",
        "link",
        "embedded",
    ):
        assert count_remote_questions(tmp_path / name), name
    assert count_remote_questions(write_questions(tmp_path / "data", "secret.png"), images=private_image.parent)
    for variable in ("DATA_DIR", "IMAGE_DIR", "LMUData"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(private_image.parent))
            assert count_remote_questions(write_questions(tmp_path / "data", str(private_image))), variable


def test_loopback_server_receives_external_image(tmp_path, private_image):
    with ScriptedServer() as server:
        eyechart.run(write_questions(tmp_path / "data", str(private_image)), model="openai:m", base_url=server.url)
    assert len(server.calls[0].images) == 1


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *((host, False) for host in ("localhost:8000", "LOCALHOST", "127.0.0.2", "[::1]:1", "0.0.0.0:8000")),
        *((host, True) for host in ("localhost.invalid", "127.0.0.1.invalid", "localhost@a.invalid", "192.0.2.1")),
    ],
)
def test_remote_model_is_detected_from_flag_or_variable(monkeypatch, host, expected):
    assert is_remote_model("openai:m", f"http://{host}/v1") == expected
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{host}/v1")
    assert is_remote_model("openai:m", None) == expected


RELATIVE_PATHS = st.lists(st.sampled_from(["..", ".", "in", "out", "x", "y", "f"]), min_size=1, max_size=4).map(
    "/".join
)


@settings(max_examples=60)
@given(st.lists(RELATIVE_PATHS, min_size=4, max_size=4), st.lists(RELATIVE_PATHS, max_size=20))
def test_scope_agrees_with_realpath(targets, names):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        for link, target in zip(("in/x", "in/y", "out/x", "out/y"), targets, strict=True):
            write_link(root / link, target)
            (root / link).with_name("f").touch()
        scope = ImageScope([root / "in"])
        for name in [*names, "f", "x", "y", "x/f", "../out/f", "../out/x", "../out/y/f"]:
            path = f"{root}/in/{name}"
            if Path(path).is_file():
                expected = None if Path(path).resolve() == root / "in/f" else os.path.realpath(path)
                assert scope.find_external_target(path) == expected
