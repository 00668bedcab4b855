"""Golds of a table: references, yes and no, structured answers and several options."""

import pytest
from helpers import StubModel
from hypothesis import given
from hypothesis import strategies as st
from table_files import read_questions, write_table

import eyechart
from eyechart.benchmarks.table import TABLE
from eyechart.benchmarks.table.prompts import PROMPT_TEMPLATES
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError

COLORS = ["red", "green", "blue", "pink"]


@pytest.fixture
def read_pairs(tmp_path):
    def read(*pairs, **options):
        rows = [{"question": question, "answer": answer} for question, answer in pairs]
        return read_questions(write_table(tmp_path / "t.jsonl", rows), **options)

    return read


def read_choices(tmp_path, *rows):
    path = write_table(tmp_path / "t.jsonl", [{"question": "Which?", "choices": COLORS, **row} for row in rows])
    return [question for _, question in TABLE.read_questions(path, ReadOptions())]


def get_instruction_key(question):
    return next(key for key, text in PROMPT_TEMPLATES.items() if question.text.endswith(text))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (["blue", *["red"] * 9], ["red", "blue", *["red"] * 8]),
        ([{"answer": "red", "answer_id": 1}, {"answer": "red"}, {"answer": 2}], ["red", "red", "2"]),
        ("[{'answer': 'red'}, {'answer': 'pink'}]", ["red", "pink"]),
        ({"text": ["red", "pink"], "answer_start": [0, 4]}, ["red", "pink"]),
        ([2, 2, 2, 3, 2], ["2", "2", "2", "3", "2"]),
        ("1.25<OR>5/4 <OR> 1.25", ["1.25", "5/4"]),
        ('{"text": "STOP"}', ['{"text": "STOP"}']),
    ],
)
def test_references_are_read_with_repeats(read_pairs, answer, expected):
    (question,) = read_pairs(("What is it?", answer))
    assert [question.gold, *question.accepted] == expected


@pytest.mark.parametrize(
    ("answer", "expected_gold"),
    [
        ([10, 20, 50, 80], "[10, 20, 50, 80]"),
        ([0, 0, 0.5, 0.5], "[0, 0, 0.5, 0.5]"),
        ("[10, 20, 50, 80]", "[10, 20, 50, 80]"),
        (["10", "20", "5", "8"], '["10", "20", "5", "8"]'),
        ([[1, 2, 3, 4]], "[[1, 2, 3, 4]]"),
        ([31, 7], "[31, 7]"),
        ({"x": 1, "y": 2}, '{"x": 1, "y": 2}'),
        ("dog<AND>cat<OR>pets", "dog<AND>cat<OR>pets"),
    ],
)
def test_structured_answer_requires_scorer(read_pairs, answer, expected_gold):
    with pytest.raises(InputError, match=r"row 1: .*--scorer or --benchmark"):
        read_pairs(("Give the bounding box.", answer))
    (question,) = read_pairs(("Give the bounding box.", answer), allows_structured_answers=True)
    assert (question.gold, question.accepted) == (expected_gold, ())


def test_custom_scorer_receives_whole_box(tmp_path):
    path = write_table(tmp_path / "t.jsonl", [{"question": "Where?", "answer": [10, 20, 50, 80]}])
    model = StubModel("[10, 20, 50, 80]")
    with pytest.raises(InputError, match="--scorer"):
        eyechart.run(path, model=model, scorer="default")
    result = eyechart.run(path, model=model, scorer=lambda answer: float(answer.reply == answer.gold))
    assert result.answers["status"].to_list() == ["correct"]


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("1.0", "0.0"), ("Y", "N"), (1, "no")])
@pytest.mark.parametrize("text", ["Is there a dog?", "Look. In the left half, are there dogs?", "图中有狗吗？"])
def test_codes_are_yes_and_no_only_for_polar_questions(read_pairs, text, yes, no):
    questions = read_pairs((text, yes), (text, no), ("How many dogs are there?", 1), ("How many cats?", 0))
    assert [question.gold for question in questions] == ["yes", "no", "1", "0"]
    assert [get_instruction_key(question)[:5] for question in questions] == ["yesno", "yesno", "short", "short"]


def test_ambiguous_codes_require_answer_as(read_pairs):
    pairs = ("A dog is left of a cat.", 1), ("A cat is left of a dog.", 0)
    with pytest.raises(InputError, match=r"row 1: .*--answer-as yesno.*--answer-as text"):
        read_pairs(*pairs)
    assert [question.gold for question in read_pairs(*pairs, answer_as="yesno")] == ["yes", "no"]
    assert [question.gold for question in read_pairs(*pairs, answer_as="text")] == ["1", "0"]


def test_codes_remain_if_question_asks_for_them(read_pairs):
    assert read_pairs(("Is it red? Answer 1 for yes and 0 for no.", 1))[0].gold == "1"


@pytest.mark.parametrize("text", ["What does the sign say?", "Read the text.", "Sign text:", "图中写的是什么？"])
@given(gold=st.sampled_from(["NO", "Yes", "TRUE", "0", "N", "否"]))
def test_prompts_do_not_depend_on_one_gold(read_pairs, text, gold):
    other_pairs = (text, "STOP"), ("Is it red?", "no")
    questions = read_pairs((text, gold), *other_pairs)
    assert [question.text for question in questions] == [item.text for item in read_pairs((text, "GO"), *other_pairs)]
    assert [(question.kind, question.gold) for question in questions[::2]] == [("short", gold), ("yesno", "no")]


def test_only_ocr_row_gets_no_yes_no_instruction(read_pairs):
    assert get_instruction_key(*read_pairs(("What does the sign say?", "NO"))) == "short"


def test_polar_questions_share_one_instruction(read_pairs):
    questions = read_pairs(("Is it open?", "yes"), ("Is it open?", "partly"))
    assert [(question.kind, get_instruction_key(question)) for question in questions] == [
        ("yesno", "short"),
        ("short", "short"),
    ]


@pytest.mark.parametrize(
    "answer", ["AC", "CA", "A,C", "a, c", "A and C", "(A)(C)", "A、C", ["C", "A"], "['A', 'C']", ["red", "blue"]]
)
def test_several_options_make_every_choice_question_multiselect(tmp_path, answer):
    several, single = read_choices(tmp_path, {"answer": answer}, {"answer": "B"})
    assert (several.kind, several.gold, single.kind, single.gold) == ("multiselect", "AC", "multiselect", "B")
    assert several.text == single.text
    assert get_instruction_key(single) == "multiselect"


def test_multiselect_reads_indices_inline_options_and_question_types(tmp_path):
    assert [question.gold for question in read_choices(tmp_path, {"answer": [0, 2]}, {"answer": "[1, 3]"})] == [
        "AC",
        "BD",
    ]
    questions = read_choices(
        tmp_path,
        {"question": "Which?\nA. x\nB. y", "choices": None, "answer": "AB", "question_type": "multiple"},
        {"answer": "A", "question_type": "single"},
    )
    assert [(question.kind, question.gold) for question in questions] == [("multiselect", "AB"), ("choice", "A")]


def test_letters_that_are_an_option_text_select_that_option(tmp_path):
    (question,) = read_choices(tmp_path, {"choices": ["BC", "AC", "AB"], "answer": "AC"})
    assert (question.kind, question.gold) == ("choice", "B")


@pytest.mark.parametrize(("answer", "message"), [("BDCA", "orders"), ("bad", "names none"), ("AE", "names none")])
def test_letters_that_are_no_selection_are_rejected(tmp_path, answer, message):
    with pytest.raises(InputError, match=message):
        read_choices(tmp_path, {"answer": answer})
