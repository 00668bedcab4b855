"""The layouts of VLMEvalKit and of ten Hugging Face benchmarks, with synthetic rows."""

import json
from pathlib import Path

import polars as pl
import pytest
from table_files import (
    ColorOracleModel,
    make_base64_png,
    make_image_struct,
    make_png,
    read_image_colors,
    read_questions,
    write_table,
)

import eyechart
from eyechart.files import get_cache_directory
from eyechart.types import IMAGE_PLACEHOLDER

RED, BLUE, GREEN = map(make_image_struct, ("red", "blue", "green"))
QUESTION = "Which color?"
SHORT_INSTRUCTION = "Please answer directly with a single word or number."


def make_rows(names, *values):
    return [dict(zip(names.split(), row, strict=True)) for row in values]


LAYOUTS = {
    "vlmevalkit.tsv": make_rows(
        "index question hint A B C answer category l2-category image",
        (1, QUESTION, "", "red", "None", "NA", "A", "hue", "plain", "2"),
        (2, QUESTION, "Look\nclosely.", "blue", "red", "", "B", "hue", "plain", make_base64_png("red")),
        (
            3,
            QUESTION,
            "",
            "blue",
            "red",
            "",
            "A",
            "hue",
            "pair",
            str([make_base64_png("blue"), make_base64_png("red")]),
        ),
    ),
    "mmbench.parquet": make_rows(
        "index question hint A B C D answer image category L2-category source split",
        (7, QUESTION, "nan", "red", "blue", "nan", None, "A", RED, "hue", "plain", "x", "dev"),
        (1000007, QUESTION, "nan", "blue", "red", "nan", None, "B", RED, "hue", "plain", "x", "dev"),
    ),
    "mmstar.parquet": make_rows(
        "index question image answer category l2_category",
        (0, f"{QUESTION}\nOptions: A: blue, or so., B: red, C: nan", RED, "B", "hue", "plain"),
        (
            1,
            f"Hint: Please answer with the option letter.\n{QUESTION}\nChoices:\n(A) blue\n(B) red",
            BLUE,
            "A",
            "a",
            "b",
        ),
    ),
    "mmmu.parquet": make_rows(
        "id question options image_1 image_2 answer question_type",
        ("validation_Art_Theory_1", f"<image 2> {QUESTION}", "['red', 'blue']", RED, BLUE, "B", "multiple-choice"),
        ("validation_Art_Theory_2", "Name <image 1>.", "[]", RED, None, "['crimson', 'red']", "open"),
    ),
    "seed.parquet": make_rows(
        "question_id question image choice_a choice_b choice_c choice_d answer data_type",
        ("101", QUESTION, [RED], "blue", "green", "pink", "red", "D", "image"),
        ("v1", QUESTION, [BLUE, RED], "blue", "green", "pink", "red", "A", "video"),
    ),
    "ai2d.parquet": make_rows(
        "question options answer image", (QUESTION, ["red", "blue"], "0", RED), (QUESTION, ["1", "blue"], "1", BLUE)
    ),
    "scienceqa.parquet": make_rows(
        "question choices answer hint image",
        (QUESTION, ["red", "blue"], 0, "", RED),
        ("Grass?", ["red", "green"], 1, "In spring.", None),
    ),
    "pope.parquet": make_rows(
        "id question_id question answer image_source image category",
        ("0", "1", "Is it red?", "yes", "val_1", RED, "random"),
        ("1", "1", "Is it blue?", "no", "val_1", RED, "popular"),
    ),
    "mme.parquet": make_rows(
        "question_id image question answer category",
        ("hue/1.png", RED, "Is it red? Please answer yes or no.", "Yes", "hue"),
        ("hue/1.png", RED, "Is it blue? Please answer yes or no.", "No", "hue"),
    ),
    "realworldqa.parquet": make_rows(
        "image question answer",
        (RED, f"{QUESTION}\n\nA. blue\nB. red\nPlease answer directly with only the letter.", "B"),
        (BLUE, f"{QUESTION}\n{SHORT_INSTRUCTION}", "Blue"),
        (BLUE, f"Is it red?\n{SHORT_INSTRUCTION}", "No"),
    ),
    "blink.parquet": make_rows(
        "idx question sub_task image_1 image_2 choices answer prompt",
        ("val_Hue_1", QUESTION, "Hue", RED, BLUE, ["blue", "red"], "(B)", "Of the first.\n(A) blue\n(B) red"),
        ("val_Hue_2", QUESTION, "Hue", BLUE, None, ["blue", "red"], "(A)", "Of the first.\n(A) blue\n(B) red"),
    ),
}


@pytest.fixture
def layout_reader(tmp_path):
    return lambda name: read_questions(write_table(tmp_path / name, LAYOUTS[name]))


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_detected_and_runs(tmp_path, name):
    write_table(tmp_path / name, LAYOUTS[name])
    result = eyechart.run(tmp_path, model=ColorOracleModel())
    assert result.answers["status"].to_list() == ["correct"] * len(LAYOUTS[name])


def test_vlmevalkit_images_are_cached_once_and_allow_forward_references(layout_reader):
    first, second, third = layout_reader("vlmevalkit.tsv")
    assert first.options == ("red", "None", "NA")
    assert first.tags == {"category": "hue", "l2_category": "plain"}
    assert second.text.startswith(f"Hint: Look\nclosely.\n{QUESTION}\nA. blue\nB. red\nAnswer")
    assert first.images == second.images == third.images[1:]
    cached_images = [path.read_bytes() for path in (get_cache_directory() / "images").rglob("*") if path.is_file()]
    assert sorted(cached_images) == sorted([make_png("red"), make_png("blue")])


def test_mmbench_rotations_are_detected(layout_reader):
    original, rotated = layout_reader("mmbench.parquet")
    assert (original.rotation, original.base, original.options) == (0, None, ("red", "blue"))
    assert (rotated.rotation, rotated.base, rotated.gold) == (1, "7", "B")
    assert original.text.startswith(QUESTION)


def test_inline_options_are_preserved_verbatim(layout_reader):
    first, second = layout_reader("mmstar.parquet")
    assert first.options == ("blue, or so.", "red", "nan")
    assert first.text == LAYOUTS["mmstar.parquet"][0]["question"] + "\nAnswer with the letter of the right option."
    assert second.text == LAYOUTS["mmstar.parquet"][1]["question"]
    realworldqa_questions = layout_reader("realworldqa.parquet")
    assert [question.text for question in realworldqa_questions] == [
        row["question"] for row in LAYOUTS["realworldqa.parquet"]
    ]
    assert [question.kind for question in realworldqa_questions] == ["choice", "short", "yesno"]


def test_mmmu_includes_only_marked_images(layout_reader, caplog):
    choice, short = layout_reader("mmmu.parquet")
    assert (read_image_colors(choice), choice.tags["subject"]) == (["blue"], "Art_Theory")
    assert (short.kind, short.gold, short.accepted) == ("short", "crimson", ("red",))
    assert "the text has no marker for it: 1" in caplog.text


def test_image_markers_in_options_become_image_options(tmp_path):
    rows = make_rows(
        "question options image_1 image_2 image_3 answer",
        ("Like <image 3>?", "['<image 2>', '<image 1>']", RED, BLUE, GREEN, "B"),
        ("Which?", "['<image 1>', 'none']", RED, None, None, "A"),
    )
    image_choice, mixed_choice = read_questions(write_table(tmp_path / "t.parquet", rows))
    assert image_choice.option_style == "images"
    assert image_choice.options == ("", "")
    assert read_image_colors(image_choice) == ["green", "blue", "red"]
    assert mixed_choice.prompt.startswith(f"Which?\nA. {IMAGE_PLACEHOLDER}\nB. none\n")


def test_mme_pair_has_distinct_ids_and_one_cluster(layout_reader):
    first, second = layout_reader("mme.parquet")
    assert (first.id, second.id) == ("hue/1.png", "hue/1.png#2")
    assert first.cluster == second.cluster


def test_mme_pair_can_be_mapped_to_chain(tmp_path):
    pair = read_questions(write_table(tmp_path / "t.parquet", LAYOUTS["mme.parquet"]), columns={"chain": "question_id"})
    assert [(question.chain, question.step) for question in pair] == [("hue/1.png", 0), ("hue/1.png", 1)]


def test_blink_uses_full_prompt_column(layout_reader):
    first, _ = layout_reader("blink.parquet")
    assert first.text == "Of the first.\n(A) blue\n(B) red\nAnswer with the letter of the right option."
    assert read_image_colors(first) == ["red", "blue"]


def test_rotations_require_g_index_or_equal_content(tmp_path):
    names = "index g_index question A B answer image"
    rows = make_rows(
        names, (10_000_005, 5, QUESTION, "b", "a", "B", "5"), (5, 5, QUESTION, "a", "b", "A", make_base64_png("red"))
    )
    assert [
        (question.rotation, question.base) for question in read_questions(write_table(tmp_path / "t.tsv", rows))
    ] == [(1, "5"), (0, None)]
    rows = make_rows(
        names,
        (5, "", QUESTION, "a", "b", "A", make_base64_png("red")),
        (1_000_005, "", QUESTION, "b", "a", "A", make_base64_png("blue")),
    )
    assert [question.base for question in read_questions(write_table(tmp_path / "t.tsv", rows))] == [None, None]


def test_image_reference_uses_index_column_instead_of_id(tmp_path):
    rows = make_rows(
        "id index question A B answer image",
        ("x", "5.0", QUESTION, "a", "b", "A", make_base64_png("red")),
        ("y", "1000005.0", QUESTION, "b", "a", "B", "5"),
    )
    _, rotated = read_questions(write_table(tmp_path / "t.tsv", rows))
    assert (rotated.id, rotated.base, read_image_colors(rotated)) == ("y", "x", ["red"])


@pytest.mark.parametrize("answer", ["?", "hidden", -1, None])
def test_withheld_answers_yield_ungraded_predictions(tmp_path, answer):
    rows = make_rows("question choices answer image", (QUESTION, ["blue", "red"], answer, RED))
    answers = eyechart.run(write_table(tmp_path / "t.parquet", rows), model=ColorOracleModel()).answers
    assert answers.select("gold", "prediction", "status").rows() == [(None, "B", "ungraded")]


def test_corrupt_embedded_image_becomes_error_row(tmp_path):
    cells = [
        f"data:image/png;base64,{make_base64_png('red')}",
        make_base64_png("red").rstrip("="),
        make_base64_png("red")[:68],
        "iVBORw0 ?" * 9,
    ]
    rows = [{"index": index, "question": QUESTION, "answer": "red", "image": cell} for index, cell in enumerate(cells)]
    result = eyechart.run(write_table(tmp_path / "t.tsv", rows), model=ColorOracleModel())
    assert result.answers.sort("id")["status"].to_list() == ["correct"] * 2 + ["error"] * 2


def test_image_paths_resolve_under_lmudata(tmp_path, monkeypatch):
    image_path = tmp_path / "home" / "images" / "Mine" / "a.png"
    image_path.parent.mkdir(parents=True)
    image_path.write_bytes(make_png("red"))
    monkeypatch.setenv("LMUData", str(tmp_path / "home"))
    (question,) = read_questions(
        write_table(tmp_path / "Mine.tsv", make_rows("index question answer image_path", (1, QUESTION, "red", "a.png")))
    )
    assert Path(question.images[0]) == image_path


def test_class_labels_are_decoded_to_names(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    frame = pl.DataFrame(make_rows("question label image", ("Is it red?", 1, RED)))
    frame.write_parquet(tmp_path / "t.parquet", metadata={"huggingface": json.dumps(features)})
    assert [(question.kind, question.gold) for question in read_questions(tmp_path / "t.parquet")] == [("yesno", "yes")]
