"""Reading labeled images from split files and class directories."""

import shutil
import tarfile
from pathlib import Path

import pytest
from encoder_fixtures import write_color_image, write_split_files
from hypothesis import given
from hypothesis import strategies as st

from eyechart.datasets.options import ReadOptions
from eyechart.datasets.splits import read_splits
from eyechart.errors import InputError

TRAIN_CSV = "a/x, y.jpg,0\nb's.jpg,2 1\n"


def write_dataset(directory, train=TRAIN_CSV, test="c.jpg,1\n", classes="one\ntwo\nthree"):
    directory.mkdir(exist_ok=True)
    for name, text in {"train.csv": train, "test.csv": test, "classes.txt": classes}.items():
        if text is not None:
            (directory / name).write_bytes(text.encode())
    return directory


def read_datasets(*directories, **images):
    return read_splits(directories, ReadOptions(images=images))


@pytest.mark.parametrize(
    "text",
    [
        TRAIN_CSV,
        "\ufeff" + TRAIN_CSV.replace("\n", "\r\n"),
        "My split\n\nPath,Label\n" + TRAIN_CSV + ",\n\n",
        '"a/x, y.jpg","0"\n"b\'s.jpg","2 1"',
        "a/x, y.jpg;0;\nb's.jpg;2 1;\n",
        "a\\x, y.jpg\t0.0\n b's.jpg \t 2  1 2 \n",
    ],
)
def test_split_file_accepts_spreadsheet_variants(tmp_path, text):
    train = read_datasets(write_dataset(tmp_path / "set", text)).train
    assert train.select("id", "labels").rows() == [("set/a/x, y.jpg", [0]), ("set/b's.jpg", [2, 1])]
    assert train["path"][0] == str(tmp_path / "set/a/x, y.jpg")


@given(
    st.dictionaries(
        st.from_regex(r"[\w,;'][\w,;' ]{0,8}\.jpg", fullmatch=True), st.sets(st.integers(0, 99), min_size=1), min_size=1
    )
)
def test_any_path_and_labels_round_trip(tmp_path, rows):
    text = "".join(f"x{path},{' '.join(map(str, labels))}\n" for path, labels in rows.items())
    splits = read_datasets(write_dataset(tmp_path / "set", text, classes=None))
    assert splits.train.select("id", "labels").rows() == [(f"set/x{path}", [*labels]) for path, labels in rows.items()]
    assert splits.unnamed_datasets == ["set"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train": "a.jpg,0\nb.jpg,rose\n"}, r"train.csv, row 2: 'b.jpg,rose': the row must be a path"),
        ({"train": "a.jpg,\nb.jpg,1\n"}, "row 1"),
        ({"train": "a.jpg,0\nb.jpg,１\n"}, "row 2"),
        ({"train": "a.jpg,0\nb.jpg,-1\n"}, "row 2"),
        ({"train": "a.jpg,0\n\nb.jpg,3\n"}, "row 3.*count from 0, and classes.txt names 3"),
        ({"train": "a.jpg,999999999\n", "classes": None}, "limit is 1,000,000"),
        ({"train": "a.jpg,0\na.jpg,1\n"}, "row 2.*same image"),
        ({"train": "c.jpg,1\n"}, "in both train and test"),
        ({"train": ""}, "no row"),
        ({"train": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"),
        ({"test": None}, "test.csv: the file cannot be read"),
        ({"classes": "one\n\nthree\nfour"}, "classes.txt, row 2: the line is blank"),
    ],
)
def test_invalid_split_file_error_names_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_datasets(write_dataset(tmp_path / "set", **files))


def test_title_in_class_names_logs_warning(tmp_path, caplog):
    assert read_datasets(write_dataset(tmp_path / "set", classes="no.\u00a01\r\ntwo \r\nthree")).classes == [
        "no. 1",
        "two",
        "three",
    ]
    assert not caplog.text
    read_datasets(write_dataset(tmp_path / "set", classes="Name\none\ntwo\nthree"))
    assert "If 'Name' is a title" in caplog.text


def test_merged_datasets_keep_separate_classes(tmp_path):
    write_split_files(tmp_path / "b", ("red", "blue"), 1, 1)
    write_split_files(tmp_path / "a", ("red", "green"), 1, 1)
    splits = read_datasets(tmp_path)
    assert splits.classes == ["red (a)", "green", "red (b)", "blue"]
    assert splits.test["labels"].to_list() == [[0], [1], [2], [3]]
    with pytest.raises(InputError, match="a and b both name"):
        read_datasets(tmp_path, a=tmp_path / "a", b=tmp_path / "a")


def test_aliases_select_the_image_subdirectory(tmp_path):
    directory = write_dataset(tmp_path / "cub")
    image_path = tmp_path / "images/CUB_200_2011/c.jpg"
    write_color_image(image_path, (0, 0, 0), 0)
    options = ReadOptions(images={None: tmp_path / "images"})
    assert read_splits([directory], options).test["path"].to_list() == [str(image_path)]


def test_class_directories_with_split(tmp_path):
    for name in ("Train/cat/a.png", "Train/dog/deep/b.JPG", "val/dog/c.png", "val/emu/d.png", "val/dog/.e.png"):
        write_color_image(tmp_path / name, (0, 0, 0), 0)
    (tmp_path / "val/dog/Thumbs.db").touch()
    splits = read_datasets(tmp_path)
    assert splits.classes == ["cat", "dog", "emu"]
    assert (splits.train["labels"].to_list(), splits.test["labels"].to_list()) == ([[0], [1]], [[1], [2]])


def test_class_directories_without_split_hold_out_a_quarter(tmp_path):
    for name, image_count in {"one": 1, "two": 2, "eight": 8}.items():
        for index in range(image_count):
            write_color_image(tmp_path / name / f"{index}.png", (99, 99, 99), [image_count, index])
    splits = read_datasets(tmp_path)
    assert [splits.classes[label] for (label,) in splits.test["labels"]] == ["eight", "eight", "two"]
    assert splits.train.height == 8
    test_image_path = Path(splits.test["path"][0])
    shutil.copy(test_image_path, tmp_path / "one/copy.png")
    assert str(test_image_path) in read_datasets(tmp_path).train["path"]
    with pytest.raises(InputError, match="class directories contain their images"):
        read_datasets(tmp_path, one=tmp_path)


def test_published_split_files_match_counts(test_data, tmp_path):
    expected = {
        "deepfashion": (14_000, 4000, 50, 0),
        "skincon": (3445, 421, 48, 3384),
        "wine": (3916, 600, 11, 511),
        "products10k": (141_931, 55_376, 9691, 0),
    }
    with tarfile.open(test_data / "fgbmk-files.tar.xz") as archive:
        archive.extractall(tmp_path, (file for file in archive if "machine-oriented" in file.name), filter="data")
    for name, counts in expected.items():
        splits = read_datasets(next(tmp_path.rglob(name)))
        multi_label_count = splits.train["labels"].list.len().gt(1).sum()
        assert (splits.train.height, splits.test.height, len(splits.classes), multi_label_count) == counts
