"""FG-BMK's metrics, computed from answer files in the authors' format."""

import re

import polars as pl
import pytest
from fgbmk_files import add_reply, make_choice_row, make_short_row, make_yes_no_row, write_rows
from hypothesis import given
from hypothesis import strategies as st

import eyechart
from eyechart.benchmarks.fgbmk.containment import contains_gold
from eyechart.errors import InputError


def is_gold_in_reply(gold, reply):
    frame = pl.DataFrame({"gold": [gold], "reply": [reply]})
    return frame.select(contains_gold(pl.col("reply"), pl.col("gold"))).item()


def score_rows(directory, rows):
    return eyechart.score(write_rows(directory / "merge.jsonl", rows)).summary


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        ("no", "I do not know", True),
        ("no", "Yes, this is a northern fulmar.", True),
        ("yes", "No, the eyes are wrong.", True),
        ("B-2", "B-29", True),
        ("kingbird", "mockingbird", True),
        ("dress", "sundress", True),
        ("", "anything", True),
        ("brewer blackbird", "Brewer's Blackbird", False),
        ("707-320", "707 - 320", False),
        ("F/A-18", "FA-18", False),
        ("yes", "True", False),
    ],
)
def test_containment_matches_official_script_outputs(gold, reply, expected):
    assert is_gold_in_reply(gold, reply) is expected


@given(st.text("aA-_, .\x1f\nİΣ", max_size=4), st.text("aA-_, .\x1f\nİΣ", max_size=10))
def test_containment_matches_python_reference(gold, reply):
    normalized_gold, normalized_reply = (" ".join(re.split("[-_,]+", text)).lower().strip() for text in (gold, reply))
    assert is_gold_in_reply(gold, reply) == (normalized_gold in normalized_reply)


def test_echoed_prompt_is_correct_only_under_containment(tmp_path):
    rows = [
        make_choice_row("jpg/image_00001.jpg", "rose", "rose", "iris"),
        make_yes_no_row("jpg/image_00002.jpg", "rose", "no"),
    ]
    summary = score_rows(tmp_path, [add_reply(row, row["text"]) for row in rows])
    assert (summary.accuracy, summary.metrics["containment"], summary.metrics["containment_per_image"]) == (0, 100, 100)
    table = next(table for table in summary.tables if "level and kind" in table.title)
    assert [(*row[:4], row[4].value, row[5].value) for row in table.rows] == [
        ("flowers102", "species", "choice", 1, 0, 100),
        ("flowers102", "species", "true/false", 1, 0, 100),
    ]


@pytest.mark.parametrize("with_category", [True, False])
def test_knowledge_bias_ranks_true_classes(tmp_path, with_category):
    rows = []
    for index, (name, replies) in enumerate({"A310": "Yes Yes", "DC-8": "Yes No", "MD-11": "No Yes"}.items()):
        image = f"images/000000{index}.jpg"
        pair = [make_yes_no_row(image, name, "yes", name), make_yes_no_row(image, "C-47", "no", name)]
        rows += map(add_reply, pair, replies.split(), strict=True)
    rows = [{key: row[key] for key in row if with_category or key != "category"} for row in rows]
    metrics = score_rows(tmp_path, rows).metrics
    bias = metrics["knowledge_bias"]["aircraft"]
    assert list(bias["classes"].items()) == [("DC-8", 100), ("A310", 50), ("MD-11", 0)]
    assert (bias["best_class"], bias["worst_class"], bias["spread"], bias["accuracy"]) == ("DC-8", "MD-11", 100, 50)
    assert bias["deviation"] == pytest.approx(40.825, abs=1e-3)
    assert (metrics["containment"], metrics["containment_per_image"]) == pytest.approx((50, 100 / 3))


def test_attribute_groups_are_unweighted_means(tmp_path):
    attribute_replies = [("wing color", "Yes")] * 3 + [("eye color", "No"), ("size", "Yes")]
    rows = [
        add_reply({"image": f"images/001.Gull/{index}.jpg", "text": f"Is the {name} usual?", "class": "yes"}, reply)
        for index, (name, reply) in enumerate(attribute_replies)
    ]
    metrics = score_rows(tmp_path, rows).metrics["attributes"]
    assert {name: score["accuracy"] for name, score in metrics["groups"].items()} == {"color": 50, "size": 100}
    assert metrics["groups"]["color"]["containment"] == 50
    assert metrics["attributes"]["wing color"]["questions"] == 3


def test_null_reply_is_error_under_both_rules(tmp_path):
    rows = [add_reply(make_short_row("a.jpg", "rose"), "A rose."), add_reply(make_short_row("b.jpg", "iris"), None)]
    summary = score_rows(tmp_path, rows)
    assert (summary.errors, summary.complete, summary.accuracy) == (1, False, 100)
    assert (summary.metrics["containment"], summary.metrics["containment_per_image"]) == (100, 100)


def test_duplicated_shard_is_rejected(tmp_path):
    with pytest.raises(InputError, match="row 2: question 1 is also answered in row 1"):
        score_rows(tmp_path, [add_reply(make_short_row("a.jpg", "rose"), "rose") | {"question_id": 1}] * 2)


def test_missing_shard_logs_warning(tmp_path, caplog):
    score_rows(tmp_path, [add_reply(make_short_row("a.jpg", "rose"), "rose") | {"question_id": 5}])
    assert "lacks 4 of the question ids up to 5" in caplog.text
