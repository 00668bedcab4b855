"""Text encodings, and JSON as Python writes it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import read_questions

import eyechart
from eyechart.config.run import RunSettings
from eyechart.datasets.options import ReadOptions
from eyechart.datasets.splits import read_splits
from eyechart.errors import InputError, SettingError
from eyechart.files import read_json

CONTENTS = {
    "t.csv": "question,answer\r\nQuel café?,crème\r\n",
    "t.txt": "question\tanswer\r\nQuel café?\tcrème\r\n",
    "t.jsonl": '{"question": "Quel café?", "answer": "crème"}\n',
    "t.json": '[{"question": "Quel café?", "answer": "crème"}]',
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_bom_takes_precedence_over_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(("\ufeff" + CONTENTS[name]).encode(encoding))
    assert [question.gold for question in read_questions(tmp_path / name, encoding="gbk")] == ["crème"]


@pytest.mark.parametrize(
    ("name", "text", "encoding", "expected_gold"),
    [
        ("t.csv", CONTENTS["t.csv"].replace("question", "query"), "cp1252", "crème"),
        ("t.csv", CONTENTS["t.csv"], "utf-16-le", "crème"),
        ("t.jsonl", CONTENTS["t.jsonl"], "cp1252", "crème"),
        ("t.csv", "问题,答案\n什么花？,玫瑰\n", "gbk", "玫瑰"),
    ],
)
def test_file_in_directory_requires_its_encoding(tmp_path, name, text, encoding, expected_gold):
    (tmp_path / name).write_bytes(text.encode(encoding))
    (tmp_path / "notes.csv").write_bytes("author,place\nZoë,café\n".encode("cp1252"))
    with pytest.raises(InputError, match=rf"{name}, row \d: .*--encoding"):
        read_questions(tmp_path)
    assert [question.gold for question in read_questions(tmp_path, encoding=encoding)] == [expected_gold]


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_unknown_encoding_is_rejected(tmp_path, encoding):
    with pytest.raises(SettingError, match=f"--encoding {encoding}: unknown encoding"):
        eyechart.audit(tmp_path, encoding=encoding)


def test_encoding_is_in_fingerprint_only_if_set():
    assert "encoding" not in RunSettings().get_fingerprint_fields()
    assert RunSettings(encoding="gbk").get_fingerprint_fields()["encoding"] == "gbk"


@pytest.mark.parametrize("total_row", ["Total,2", '"TOTAL";2;', "Total: 2 images", "合计,2", ",Grand total,2.0"])
def test_split_files_use_encoding_and_skip_total_row(tmp_path, total_row):
    texts = {"train.csv": f"total.jpg,0\n花.jpg,1\n{total_row}\n", "test.csv": "Total,1.jpg,1", "classes.txt": "花\n草"}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode("gbk"))
    splits = read_splits([tmp_path], ReadOptions(encoding="gbk"))
    assert [name.partition("/")[2] for name in splits.train["id"]] == ["total.jpg", "花.jpg"]
    assert (splits.test.height, splits.classes) == (1, ["花", "草"])


@given(st.lists(st.sampled_from(["NaN", '"', "\\", "-Infinity", " "])).map("".join))
def test_nan_is_missing_and_strings_are_unchanged(tmp_path, text):
    (tmp_path / "t.json").write_text(json.dumps([text, float("nan"), float("-inf"), text]))
    assert read_json(tmp_path / "t.json") == [text, None, "-Infinity", text]
