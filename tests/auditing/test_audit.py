"""Each audit check, triggered by a defect in an otherwise valid benchmark."""

import json
import random
import shutil
import tarfile
from pathlib import Path

import fgbmk_files
import polars as pl
import pytest
from building.sources import write_class_directories, write_example_catalogue, write_noise_image, write_table
from helpers import DEMO_IMAGES, run_cli, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import eyechart
from eyechart.errors import InputError

NAMES = ["rose", "iris", "lily", "aloe", "fern", "moss", "sage", "mint", "pine", "palm", "reed", "flax"]


def make_choice_row(index, gold=None, distractors=None, gold_index=None, seed=0):
    rng = random.Random(f"{seed}/{index}")
    gold = gold or rng.choice(NAMES)
    options = list(distractors or rng.sample([name for name in NAMES if name != gold], 3))
    if gold_index is None:
        gold_index = rng.randrange(len(options) + 1)
    options.insert(gold_index, gold)
    return make_row(index, "Which?", "ABCDE"[gold_index]) | {"options": options}


def make_row(index, question, answer):
    return {"id": f"q{index}", "images": [f"{index}.png"], "question": question, "answer": answer}


def make_valid_rows(row_count=240):
    return [make_choice_row(index) for index in range(row_count)]


def audit_rows(rows, **settings):
    return eyechart.audit(write_rows("questions.jsonl", rows), **settings)


def get_checks(result):
    """Return the (severity, check) pairs of the issues in `result`."""
    assert result.passed == (not result.faults)
    return {(issue.severity, issue.check) for issue in (*result.faults, *result.warnings)}


@settings(max_examples=15)
@given(st.integers(1, 300), st.integers(0, 1000))
def test_balanced_benchmark_of_any_size_passes_without_images(row_count, seed):
    result = audit_rows([make_choice_row(index, seed=seed) for index in range(row_count)])
    assert result.passed
    assert result.questions == row_count
    assert "were not checked" in result.notes[0]


def test_valid_benchmark_has_no_issues():
    assert not get_checks(audit_rows(make_valid_rows()))


@pytest.mark.parametrize(
    ("overrides", "severity", "check", "example"),
    [
        ({"answer": "F"}, "fault", "gold_missing", "row 241: the answer 'F' names none"),
        ({"answer": "oak"}, "fault", "gold_missing", "'oak'"),
        ({"id": "q3"}, "fault", "repeated_id", "also in row 4"),
        ({"question": "", "images": []}, "fault", "bad_row", "row 241"),
        ({"option_roles": ["gold"]}, "fault", "bad_row", "a word for each option"),
        ({"options": ["rose", "iris", "rose", "moss"]}, "fault", "repeated_option", 'q999: "rose" and "rose"'),
        ({"options": ["rose", "a tomb of kings", "Kings' tomb", "fir"]}, "warning", "near_equal_options", "tomb"),
        ({"options": ["rose", "守卫的渡口", "守卫渡口", "fir"]}, "warning", "near_equal_options", "渡口"),
        ({"options": ["rose", "colt&#39;s foot", "R&D;", "fir"]}, "warning", "html_entities", "colt&#39;s"),
        (make_choice_row(5) | {"id": "again"}, "warning", "repeated_question", "again repeats q5"),
        (
            make_choice_row(5) | {"id": "x", "options": make_choice_row(5)["options"][::-1]},
            "fault",
            "contradiction",
            "x has",
        ),
    ],
)
def test_single_invalid_question_is_reported_with_example(overrides, severity, check, example):
    result = audit_rows([*make_valid_rows(), make_choice_row(999) | overrides])
    assert get_checks(result) == {(severity, check)}
    (issue,) = result.faults + result.warnings
    assert issue.count == 1
    assert example in issue.examples[0]


def test_distinct_names_with_similar_spelling_are_not_near_equal():
    rows = [
        make_choice_row(998, "737-300", ["737-400", "Ming", "Qing"]),
        make_choice_row(999, "dress", ["sundress", "B-2", "B-29"]),
    ]
    assert not get_checks(audit_rows(make_valid_rows() + rows))


@pytest.mark.parametrize(
    ("row_factory", "expected"),
    [
        (
            lambda index: make_choice_row(index, gold_index=0 if index % 4 == 0 else None),
            {"skewed_positions": "warning", "guessable": "warning"},
        ),
        (lambda index: make_choice_row(index, gold_index=2), {"constant_gold": "fault", "guessable": "fault"}),
        (
            lambda index: make_choice_row(index, "rose" if index % 3 else None),
            {"skewed_classes": "warning", "guessable": "fault"},
        ),
        (
            lambda index: make_choice_row(index, f"the long name {index % 12}", ["a", "b", "c"]),
            {"never_right": "warning", "guessable": "fault"},
        ),
        (
            lambda index: make_row(index, "Is it?", "yes" if index % 3 else "no"),
            {"skewed_yes_no": "warning", "guessable": "warning"},
        ),
        (lambda index: make_row(index, f"Is it {index % 2}?", "yes" if index % 2 else "no"), {"guessable": "fault"}),
        (lambda index: make_row(index, "Which class?", "aves"), {"constant_gold": "fault"}),
    ],
)
def test_skewed_or_guessable_answers_are_reported(row_factory, expected):
    result = audit_rows(map(row_factory, range(400)))
    assert {check: severity for severity, check in get_checks(result)} == expected


def test_longest_option_baseline_works_with_unique_option_texts():
    result = audit_rows(
        make_choice_row(index, f"a long name {index}", [f"x{index}", f"y{index}", f"z{index}"]) for index in range(100)
    )
    (baseline,) = result.guessing
    assert baseline.chance == 25
    assert baseline.scores["longest"].value == 100
    assert baseline.scores["commonest"].value == 25
    assert "the longest option scores 100.0%" in result.faults[0].message


def test_blind_baseline_does_not_leak_between_questions_of_one_image():
    rows = []
    for index in range(200):
        image_index = index // 4
        row = make_choice_row(image_index, f"g{image_index}", [f"{prefix}{image_index}" for prefix in "xyz"])
        rows.append(row | {"id": index, "question": f"Paraphrase {index % 4}?"})
    scores = audit_rows(rows).guessing[0].scores
    assert scores["commonest"].value == 25
    assert scores["never_right"].value == 25


def test_text_checks_run_on_questions_without_golds():
    rows = [{name: value for name, value in row.items() if name != "answer"} for row in make_valid_rows(20)]
    rows[0]["options"] = ["rose", "rose"]
    result = audit_rows(rows)
    assert get_checks(result) == {("fault", "repeated_option")}
    assert not result.guessing


# Each of these writes a file in which two golds are not among the options, and returns its path and valid row count.


def write_heritage_file(directory):
    eyechart.build(write_example_catalogue(directory / "DATA"), out=directory / "built", format="heritage")
    path = directory / "built/quesion_info/q1.json"
    document = json.loads(path.read_text(encoding="utf-8"))
    for entry in document["question_info"]["options_INFO"][1:3]:
        entry["options"] = [option | {"is_true": False} for option in entry["options"]]
    path.write_text(json.dumps(document))
    return path, 2 * 18


def write_hvcu_file(directory):
    options = [{"option_key": key, "option_text": name} for key, name in zip("AB", NAMES, strict=False)]
    levels = [{"level": 1, "question": "Which?", "options": options, "correct_answer_key": key} for key in "AEEB"]
    path = directory / "task.json"
    path.write_text(json.dumps([{"id": index, "qa_levels": [level]} for index, level in enumerate(levels)]))
    return path, 2


def write_fgbmk_file(directory):
    golds = ["rose", "oak", "fir", "iris"]
    rows = [fgbmk_files.make_choice_row(f"{index}.jpg", gold, "rose", "iris") for index, gold in enumerate(golds)]
    return fgbmk_files.write_rows(directory / "species_question_choice.jsonl", rows), 2


def write_table_file(directory, suffix=".csv", answers=("rose", "oak", "fir", "iris")):
    rows = [(f"Which {index}?", "rose", "iris", answer) for index, answer in enumerate(answers)]
    frame = pl.DataFrame(rows, ["question", "A", "B", "answer"], orient="row")
    writers = {".csv": frame.write_csv, ".xlsx": frame.write_excel, ".parquet": frame.write_parquet}
    path = directory / f"table{suffix}"
    writers[suffix](path)
    return path, len(answers) - 2


@pytest.mark.parametrize(
    "write_file",
    [
        write_heritage_file,
        write_hvcu_file,
        write_fgbmk_file,
        write_table_file,
        lambda directory: write_table_file(directory, ".xlsx", "ACDB"),
        lambda directory: write_table_file(directory, ".parquet", (2, 0, 7, 1, 2)),
    ],
)
def test_audit_reports_all_missing_golds_and_run_raises_on_first(tmp_path, write_file):
    path, valid_count = write_file(tmp_path)
    result = eyechart.audit(path)
    assert [(issue.check, issue.count) for issue in result.faults] == [("gold_missing", 2)]
    assert result.questions == valid_count
    with pytest.raises(InputError) as error_info:
        eyechart.run(path, model=object())
    assert str(error_info.value).endswith(result.faults[0].examples[0])


def test_unreadable_file_does_not_hide_issues_in_other_files(tmp_path):
    write_rows(tmp_path / "a.jsonl", [make_choice_row(0) | {"answer": "F"}])
    (tmp_path / "b.jsonl").write_text(json.dumps(make_choice_row(0)) + "\n{truncated")
    for paths in ([tmp_path], sorted(tmp_path.iterdir())):
        assert get_checks(eyechart.audit(paths)) == {("fault", "gold_missing"), ("fault", "bad_file")}
    messages = {tmp_path / "b.jsonl": "row 2", "missing": "no such file", Path.cwd(): "no benchmark file"}
    for path, message in messages.items():
        with pytest.raises(InputError, match=message):
            eyechart.audit(path)


def test_missing_and_broken_images_are_reported():
    for index in range(4):
        write_noise_image(Path(f"{index}.png"))
    Path("3.png").write_bytes(Path("3.png").read_bytes()[:100])
    rows = make_valid_rows(5)
    assert [(issue.check, Path(issue.examples[0]).name[:5]) for issue in audit_rows(rows).faults] == [
        ("missing_image", "4.png"),
        ("broken_image", "3.png"),
    ]
    assert audit_rows(rows, skip_photos=True).passed
    Path("empty").mkdir()
    assert audit_rows(rows, images="empty").faults[0].count == 5


def test_identical_broken_images_are_each_reported_with_their_own_path():
    paths = [Path("0.png").absolute(), Path("1.png").absolute()]
    for path in paths:
        path.write_bytes(b"not an image")
    (issue,) = audit_rows(make_valid_rows(2)).faults
    assert [example.partition(": ")[0] for example in issue.examples] == list(map(str, paths))
    assert [example.count(".png") for example in issue.examples] == [1, 1]


def write_resized_copy(source_path, target_path):
    with Image.open(source_path) as image:
        image.reduce(2).save(target_path, "JPEG", quality=70)


def test_resized_copy_across_splits_or_classes_is_reported(tmp_path):
    for split in ("train", "test"):
        for class_name in ("cat", "dog"):
            write_noise_image(tmp_path / split / class_name / f"{split}.png")
    assert not get_checks(eyechart.audit(tmp_path))
    shutil.copy(DEMO_IMAGES[0], tmp_path / "train/cat/a.jpg")
    write_resized_copy(DEMO_IMAGES[0], tmp_path / "test/cat/b.jpg")
    (issue,) = eyechart.audit(tmp_path).faults
    assert (issue.check, issue.examples) == ("train_test_overlap", ["cat/a.jpg (train) and cat/b.jpg (test)"])
    (tmp_path / "test/cat/b.jpg").rename(tmp_path / "train/dog/b.jpg")
    (issue,) = eyechart.audit(tmp_path).faults
    assert (issue.check, issue.examples) == ("two_labels", ["cat/a.jpg (cat) and dog/b.jpg (dog)"])


def test_near_duplicate_in_built_benchmark_is_reported(tmp_path):
    shutil.copy(DEMO_IMAGES[0], write_class_directories(tmp_path) / "rook/a.jpg")
    write_resized_copy(DEMO_IMAGES[0], tmp_path / "magpie/b.jpg")
    assert get_checks(eyechart.audit(eyechart.build(tmp_path, out="built").folder)) == {("fault", "two_labels")}


def test_unlabeled_duplicate_images_are_compared_by_prompt_and_answer():
    rows = [make_row(0, "What?", "cat"), make_row(1, "What?", "dog")]
    for filename in ("0.png", "1.png"):
        shutil.copy(DEMO_IMAGES[0], filename)
    assert get_checks(audit_rows(rows)) == {("fault", "two_labels")}
    write_resized_copy(DEMO_IMAGES[0], "1.png")
    assert get_checks(audit_rows(rows)) == {("warning", "two_labels")}
    assert not get_checks(audit_rows([rows[0], make_row(1, "How many?", "one")]))


def test_train_test_overlap_is_detected_from_paths_without_images(tmp_path):
    write_table(tmp_path / "train.csv", [("a.jpg", 0), ("b.jpg", 1)])
    write_table(tmp_path / "test.csv", [("b.jpg", 1), ("c.jpg", 0)])
    assert get_checks(eyechart.audit(tmp_path)) == {("fault", "train_test_overlap")}
    paths = [write_rows(f"{split}.jsonl", [make_row(0, split, "x")]) for split in ("train", "val")]
    assert get_checks(eyechart.audit(paths)) == {("fault", "train_test_overlap")}


@pytest.mark.slow
def test_cli_exits_with_1_on_faults_and_escapes_control_characters():
    path = write_rows("questions.jsonl", [make_choice_row(0, "[red]\x1b[2J", ["[red]\x1b[2J"])])
    text_process = run_cli("audit", path)
    json_process = run_cli("audit", path, "--json")
    assert text_process.returncode == json_process.returncode == 1
    assert "[red]\\x1b[2J" in text_process.stdout
    assert "\x1b" not in text_process.stdout + json_process.stdout
    assert json.loads(json_process.stdout)["faults"][0]["check"] == "repeated_option"


def test_guessable_groups_in_published_fgbmk_files_are_reported(test_data, tmp_path):
    subsets = ("/aircraft/", "/deepfashion/", "/cub/class/")
    with tarfile.open(test_data / "fgbmk-files.tar.xz") as archive:
        for member in archive:
            if "human-oriented" in member.name and any(subset in member.name for subset in subsets):
                archive.extract(member, tmp_path, filter="data")
    result = eyechart.audit(tmp_path)
    scores = {baseline.group: baseline.scores["commonest"].value for baseline in result.guessing}
    guessable_groups = {issue.group for issue in result.faults if issue.check == "guessable"}
    expected_scores = {"deepfashion, granularity, species, choice": 73, "cub, granularity, class, choice": 100}
    for group, expected_score in expected_scores.items():
        assert scores[group] == pytest.approx(expected_score, abs=0.5)
        assert group in guessable_groups
    assert sum(group.startswith("aircraft") for group in scores) == 4
    assert not any(issue.group.startswith("aircraft") for issue in result.faults + result.warnings)
