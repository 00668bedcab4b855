"""Reading FG-BMK's question files."""

import csv
import json
import shutil
import tarfile
from collections import Counter
from operator import attrgetter

import pytest
from fgbmk_files import ATTRIBUTES, BIAS, GRANULARITY, make_choice_row, make_short_row, make_yes_no_row, write_rows
from hypothesis import given
from hypothesis import strategies as st

from eyechart.benchmarks.dataset import read_dataset
from eyechart.benchmarks.fgbmk import FGBMK
from eyechart.benchmarks.fgbmk.attributes import detect_attribute
from eyechart.benchmarks.fgbmk.prompts import extract_class_name, split_options
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError
from eyechart.types import LETTERS, fill_options


def read_questions(path, images=None):
    return [question for _, question in FGBMK.read_questions(path, ReadOptions(images=images or {}))]


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


@pytest.fixture(scope="module")
def published_files(test_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fgbmk")
    with tarfile.open(test_data / "fgbmk-files.tar.xz") as archive:
        archive.extractall(directory, (member for member in archive if member.name.endswith(".jsonl")), filter="data")
    with (test_data / "fgbmk-counts.tsv").open() as file:
        return {directory / row["path"]: row for row in csv.DictReader(file, delimiter="\t")}


@pytest.mark.slow
def test_published_files_match_counts_and_prompts(published_files):
    kinds = {"choice": "choice", "short_answer": "short", "true_false": "yesno", "knowledge_bias": "yesno"}
    assert len(published_files) == 36
    for path, counts in published_files.items():
        questions = read_questions(path)
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        assert len(questions) == int(counts["lines"])
        assert [question.text for question in questions] == [row["text"] for row in rows]
        assert {question.kind for question in questions} == {kinds[counts["kind"]]}
        assert len({question.images for question in questions}) == int(counts["distinct_images"])
        gold_counts = Counter(question.gold for question in questions)
        if counts["kind"] == "choice":
            assert "/".join(str(gold_counts[letter]) for letter in "ABCD") == counts["gold_position_1_2_3_4"]
            assert [question.options[LETTERS.index(question.gold)] for question in questions] == [
                row["class"] for row in rows
            ]
        elif counts["kind"] == "short_answer":
            assert len(gold_counts) == int(counts["distinct_golds"])
        else:
            assert gold_counts == {"yes": int(counts["yes"]), "no": int(counts["no"])}
            assert {"class" in question.tags for question in questions} == {counts["category_field"] == "<true class>"}
            for question in questions:
                if question.gold == "yes" and "class" in question.tags:
                    assert extract_class_name(question.prompt) == question.tags["class"]


@pytest.mark.slow
def test_published_files_keep_ids_and_tags_outside_directory_tree(published_files, tmp_path):
    get_fields = attrgetter("id", "tags", "vocabulary")
    ids = set()
    for path in published_files:
        questions = read_questions(path)
        copied_questions = read_questions(shutil.copy(path, tmp_path / "copy.jsonl"))
        assert list(map(get_fields, questions)) == list(map(get_fields, copied_questions))
        ids.update(question.id for question in questions)
    assert len(ids) == 165_995


def test_kind_is_detected_from_row_not_file_name(tmp_path):
    rows = [
        make_choice_row("a.jpg", "tern", "gull", "tern"),
        make_yes_no_row("a.jpg", "gull", "No"),
        make_short_row("a.jpg", "tern"),
    ]
    path = write_rows(tmp_path / GRANULARITY / "cub/genus/genus_question_true_flase.jsonl", rows)
    first, second, third = read_questions(path)
    assert (first.id, first.gold, first.options) == ("cub/genus/choice/1", "B", ("gull", "tern"))
    assert first.tags == {"dataset": "cub", "level": "genus", "task": "granularity", "class": "tern"}
    assert (first.option_style, first.vocabulary) == ("named", "cub/genus")
    assert (second.kind, second.gold, "class" in second.tags) == ("yesno", "no", False)
    assert (third.kind, third.gold, third.images) == ("short", "tern", (str(path.parent / "a.jpg"),))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (make_choice_row("a.jpg", "crow", "gull", "tern"), "'crow' is none of the options"),
        (make_yes_no_row("a.jpg", "gull", "gull"), "asks for yes or no"),
        (make_short_row("", "tern"), "is empty"),
        ({"image": "a.jpg", "text": "What?"}, "missing required field `class`"),
        (make_short_row("a.jpg", "tern") | {"question_id": 1}, "also in row 1"),
    ],
)
def test_invalid_row_error_names_file_and_row(tmp_path, row, message):
    path = write_rows(tmp_path / "questions.jsonl", [make_short_row("a.jpg", "tern"), row])
    with pytest.raises(InputError, match=f"questions.jsonl, row 2: .*{message}"):
        read_dataset([path], ReadOptions())


def test_answer_file_is_rejected_as_questions(tmp_path):
    path = write_rows(
        tmp_path / "merge.jsonl", [make_short_row("a.jpg", "tern") | {"prompt": "Which bird?", "text": "A tern"}]
    )
    with pytest.raises(InputError, match="row 1: the row is an answer, not a question"):
        read_dataset([path], ReadOptions())


@given(st.lists(st.sampled_from(["following list:", " ", '"', ",", ", ", "[", "]", ".", "'", "\n", "a", "b c"])))
def test_fill_options_inverts_split_options(fragments):
    text = "Which? Choose one from the following list: " + "".join(fragments)
    assert fill_options(*split_options(text)) == text


@pytest.mark.parametrize(
    "option_list",
    ['"a, b", "16.4 c".', "[a b, 16.4 c]", "['a b', '16.4 c']. Answer briefly.", '["a b","16.4 c"]', "a b, 16.4 c. Go"],
)
def test_split_options_accepts_any_list_syntax(option_list):
    first, second = split_options(f"Which? Choose one from the following\xa0list: {option_list}")[1]
    assert (first.replace(",", ""), second) == ("a b", "16.4 c")


@pytest.mark.parametrize(
    ("prompt", "category", "expected"),
    [
        ("What is the color of the bird's under tail?", "generic", ("under tail color", "color")),
        ("Is the upper_tail colour of this bird blue?", "", ("upper tail color", "color")),
        ("Is the bird's tail pattern spotted?", "", ("tail pattern", "pattern")),
        ("Is the bill length about the same as head?", "", ("bill length", "length")),
        ("What is its shape? Choose one from the following list: [wing, tail]", "", ("overall shape", "shape")),
        ("Is the size of the bird small?", "", ("size", "size")),
        ("Is it white there?", "has_underparts_color::white", ("underparts color", "color")),
        ("Is it singing?", "generic", None),
    ],
)
def test_detect_attribute_returns_attribute_and_group(prompt, category, expected):
    assert detect_attribute(prompt, category) == expected


def test_attribute_rows_accept_golds_outside_options(tmp_path):
    prompt = "What is the wing color? Choose one from the following list: [blue, dark_brown, grey]"
    rows = [{"image": "a.jpg", "text": prompt, "class": gold} for gold in ("Dark Brown", "blue, grey", "pink")]
    rows.append({"image": "a.jpg", "text": "Is the wing color blue?", "class": True})
    questions = read_questions(write_rows(tmp_path / ATTRIBUTES, rows))
    assert [(question.kind, question.gold, question.accepted) for question in questions] == [
        ("choice", "B", ()),
        ("short", "blue", ("grey",)),
        ("short", "pink", ()),
        ("yesno", "yes", ()),
    ]
    assert [question.text for question in questions] == [row["text"] for row in rows]
    assert {(question.tags["task"], question.tags["attribute"], question.tags["group"]) for question in questions} == {
        ("attributes", "wing color", "color")
    }


class TestImageRoots:
    @pytest.fixture
    def question_files(self, tmp_path):
        rows = [make_yes_no_row("images/1.jpg", "gull", "yes")]
        return [write_rows(tmp_path / BIAS.format(dataset), rows) for dataset in ("aircraft", "cub")]

    def resolve_images(self, question_files, images):
        return [read_questions(path, images)[0].images[0] for path in question_files]

    def test_explicit_directory_per_dataset(self, tmp_path, question_files):
        expected_paths = [create_file(tmp_path / directory / "images/1.jpg") for directory in ("planes", "birds")]
        assert (
            self.resolve_images(question_files, {"Aircraft": tmp_path / "planes", "cub": tmp_path / "birds"})
            == expected_paths
        )

    def test_subdirectories_match_archive_names(self, tmp_path, question_files):
        create_file(tmp_path / "all/images/1.jpg")
        expected_paths = [
            create_file(tmp_path / "all" / name / "images/1.jpg")
            for name in ("fgvc-aircraft-2013b/data", "CUB_200_2011")
        ]
        assert self.resolve_images(question_files, {None: tmp_path / "all"}) == expected_paths

    def test_dataset_without_subdirectory_does_not_use_another(self, tmp_path, question_files):
        image_path = create_file(tmp_path / "all/aircraft/images/1.jpg")
        assert self.resolve_images(question_files, {None: tmp_path / "all"}) == [
            image_path,
            str(tmp_path / "all/cub/images/1.jpg"),
        ]

    def test_shared_root_is_rejected_when_image_names_collide(self, tmp_path, question_files):
        image_path = create_file(tmp_path / "root/images/1.jpg")
        with pytest.raises(
            InputError, match=r"aircraft and cub both have an image images/1.jpg.*--images aircraft=DIR"
        ):
            self.resolve_images(question_files, {None: tmp_path / "root"})
        write_rows(question_files[1], [make_yes_no_row("images/2.jpg", "gull", "yes")])
        assert self.resolve_images(question_files[:1], {None: tmp_path / "root"}) == [image_path]
