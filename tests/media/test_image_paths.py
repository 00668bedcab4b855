"""Resolution of image paths: root directories, separators, letter case, suffixes and directory listings."""

import os
from pathlib import Path

import pytest

from eyechart.errors import InputError
from eyechart.media.paths import (
    ImageResolver,
    find_image_root,
    iter_images,
    require_utf8_paths,
    resolve_image_path,
)


def create_files(root: Path, *relative_paths: str) -> list[str]:
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    return [str(root / relative_path) for relative_path in relative_paths]


def test_find_image_root_returns_first_candidate_with_a_match(tmp_path: Path) -> None:
    create_files(tmp_path, "b/cats/1.jpg", "c/cats/1.jpg")
    candidates = [tmp_path / name for name in "abc"]
    assert find_image_root(candidates, ["missing.jpg", "cats\\1.jpg"]) == tmp_path / "b"
    assert find_image_root(candidates, ["cats"]) is None
    assert find_image_root(candidates, ["cats"], os.path.exists) == tmp_path / "b"


def test_resolve_image_path_tries_roots_and_suffixes_then_returns_first_candidate(tmp_path: Path) -> None:
    [image_path] = create_files(tmp_path, "b/1.png")
    roots = [tmp_path / "a", tmp_path / "b"]
    assert resolve_image_path(roots, "1.png") == image_path
    assert resolve_image_path(roots, "1", (".jpg", ".png")) == image_path
    assert resolve_image_path(roots, "2", (".jpg", ".png")) == str(tmp_path / "a" / "2.jpg")


def test_resolve_image_path_does_not_stat_a_single_candidate(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    checked_paths: list[str] = []
    monkeypatch.setattr(os.path, "isfile", checked_paths.append)
    assert resolve_image_path([tmp_path], "1.png") == str(tmp_path / "1.png")
    assert not checked_paths


def test_iter_images_skips_hidden_entries_and_other_files(tmp_path: Path) -> None:
    expected = create_files(tmp_path, "1.JPG", "a/2.png")
    create_files(tmp_path, "notes.txt", "._1.jpg", "__MACOSX/3.jpg", ".cache/4.jpg")
    assert sorted(iter_images(str(tmp_path))) == expected


def test_resolver_ignores_case_separators_normalization_and_missing_suffix(tmp_path: Path) -> None:
    expected = create_files(tmp_path, "Images/Cafe\u0301/Front.jpg")
    resolver = ImageResolver(tmp_path, ["images"])
    assert resolver.find_images("caf\u00e9\\front") == expected
    assert resolver.find_images("caf\u00e9") == expected
    assert resolver.find_images(".") == []
    assert resolver.find_images("other") == []
    assert resolver.missing_names == [".", "other"]


def test_require_utf8_paths_rejects_undecodable_bytes() -> None:
    with pytest.raises(InputError, match="not UTF-8"):
        require_utf8_paths(["valid.jpg", os.fsdecode(b"\xff.jpg")])
