"""Columns that belong to a question are used or rejected, and never dropped."""

import pytest
from table_files import make_base64_png, read_questions, write_table

from eyechart.errors import InputError

ROW = {"image": "left/a.jpg", "question": "How many?", "answer": "3"}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (ROW | {"second_image": "b.jpg"}, "second_image"),
        (ROW | {"right": "right/a.jpg"}, "right"),
        (ROW | {"photo": "b.jpg"}, "photo"),
        (ROW | {"image": make_base64_png("red"), "depth": make_base64_png("blue")}, "depth"),
        (ROW | {"context": "Tom has 3 apples"}, "context"),
        (ROW | {"Passage": "汤姆有三个苹果"}, "Passage"),
        (ROW | {"instruction": "Count in dozens."}, "instruction"),
        (ROW | {"query": "Give one decimal."}, "query"),
        (ROW | {"ground_truth": "4"}, "ground_truth"),
        (ROW | {"recording": "a.mp4"}, "recording"),
        ({"question": "What color?", "label": "bird", "solution": "red"}, "solution"),
        ({"question": "What happens?", "answer": "rain", "videoID": "clip01"}, "videoID"),
    ],
)
def test_meaningful_column_is_rejected_unless_ignored(tmp_path, row, name):
    path = write_table(tmp_path / "t.csv", [row])
    with pytest.raises(InputError, match=rf"row 2: `{name}` .*--column ignore={name}"):
        read_questions(path)
    (question,) = read_questions(path, columns={"ignore": f"{name},absent"})
    assert question.text.startswith(row["question"])


@pytest.mark.parametrize(
    "cells",
    [
        {"notes": "Checked twice.", "annotator": "Ana", "width": 640, "caption": "Three apples."},
        {"solution": "Count them.", "lecture": "Counting is useful.", "label": "fruit"},
        {"file_name": "a.jpg", "image_id": "7.jpg", "coco_url": "http://example.invalid/7.jpg"},
        {"context": "natural image", "passage": "", "video_id": "clip01", "gt": "3"},
    ],
)
def test_harmless_columns_are_silent(tmp_path, caplog, cells):
    (question,) = read_questions(write_table(tmp_path / "t.csv", [ROW | cells]))
    assert (question.gold, len(question.images), caplog.messages) == ("3", 1, [])


def test_suggested_mappings_use_the_columns(tmp_path):
    row = {"image": "a.jpg", "other": "b.jpg", "context": "Tom has 3.", "question": "?", "label": "x", "solution": "3"}
    columns = {"images": "image,other", "context": "context", "answer": "solution"}
    (question,) = read_questions(write_table(tmp_path / "t.csv", [row]), columns=columns)
    assert (len(question.images), question.gold) == (2, "3")
    assert question.text.startswith("Tom has 3.\n?\n")


def test_query_that_contains_question_is_the_prompt(tmp_path):
    (question,) = read_questions(write_table(tmp_path / "t.csv", [ROW | {"query": "In dozens.\nHow many?"}]))
    assert question.text.startswith("In dozens.\nHow many?\n")


def test_empty_question_beside_image_is_read(tmp_path):
    row = {"image": "a.jpg", "question": "", "A": "x", "B": "y", "answer": "B"}
    (question,) = read_questions(write_table(tmp_path / "t.csv", [row]))
    assert question.text == "A. x\nB. y\nAnswer with the letter of the right option."


def test_invalid_index_is_a_row_error(tmp_path):
    errors = []
    path = write_table(tmp_path / "t.jsonl", [ROW | {"id": "a", "index": [1]}, ROW | {"id": "b", "index": 2}])
    assert [question.id for question in read_questions(path, on_row_error=errors.append)] == ["b"]
    assert [error.row for error in errors] == [1]
