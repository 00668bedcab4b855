"""`build --overwrite` removes only the files that the previous build wrote."""

import json
import os
from pathlib import Path

import pytest
from building.sources import read_files, read_json, write_class_directories

import eyechart
from eyechart import InputError


def build_benchmark(**keywords):
    return eyechart.build(write_class_directories(Path("birds"), images_per_class=2), out="built", **keywords).folder


def remove_file_record(directory):
    """Reduce build.json to what release 0.1.0 recorded."""
    manifest = read_json(directory / "build.json")
    del manifest["files"]
    (directory / "build.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("keywords", [{}, {"photos": "link"}, {"format": "fgbmk"}])
@pytest.mark.parametrize("is_released", [False, True])
def test_files_of_user_are_kept_in_every_subdirectory(keywords, is_released):
    expected = read_files(build_benchmark(per_entity=1, seed=1, **keywords))
    directory = build_benchmark(overwrite=True, **keywords)
    if is_released:
        remove_file_record(directory)
    for parent in [directory, *directory.rglob("*/")]:
        for name in ("notes.txt", "mine.png"):
            (parent / name).write_bytes(b"mine")
            expected[(parent / name).relative_to(directory).as_posix()] = b"mine"
    (directory / "images/empty").mkdir()
    build_benchmark(overwrite=True, per_entity=1, seed=1, **keywords)
    assert read_files(directory) == expected
    assert (directory / "images/empty").is_dir()


def test_other_format_removes_only_recorded_question_files():
    directory = build_benchmark(format="fgbmk")
    (directory / "human-oriented/mine.jsonl").write_text("{}")
    build_benchmark(overwrite=True, photos="keep")
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*")}
    assert names == {"build.json", "questions.jsonl", "human-oriented", "human-oriented/mine.jsonl"}


def test_unrecorded_question_file_of_released_build_is_a_conflict():
    directory = build_benchmark(format="fgbmk")
    remove_file_record(directory)
    (directory / "human-oriented/mine.jsonl").write_text("{}")
    expected = read_files(directory)
    with pytest.raises(InputError, match=r"whether the previous build wrote human-oriented/mine\.jsonl,"):
        build_benchmark(overwrite=True, format="fgbmk")
    assert read_files(directory) == expected


def test_file_of_user_is_not_replaced():
    directory = build_benchmark(format="fgbmk")
    (directory / "questions.jsonl").write_text("mine")
    expected = read_files(directory)
    with pytest.raises(InputError, match=r"questions\.jsonl: the path exists with other content"):
        build_benchmark(overwrite=True)
    assert read_files(directory) == expected


def test_special_file_is_rejected_as_source():
    os.mkfifo("objects.csv")
    with pytest.raises(InputError, match="not a regular file"):
        eyechart.build("objects.csv", out="built")
