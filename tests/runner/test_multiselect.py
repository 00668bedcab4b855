"""Questions with several correct options, in rotations, summaries and the audit."""

import re

import pytest
from helpers import StubModel, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st

import eyechart
from eyechart.dataframes import to_frame
from eyechart.runner.rotations import rotate_options
from eyechart.types import LETTERS, Question, format_option_placeholders

OPTIONS = ["apple", "chair", "pear", "table"]


@settings(max_examples=40)
@given(st.lists(st.booleans(), min_size=2, max_size=26).filter(any))
def test_every_rotation_keeps_the_set_of_correct_texts(flags):
    options = tuple(f"option {index}" for index in range(len(flags)))
    gold = "".join(letter for letter, is_gold in zip(LETTERS, flags, strict=False) if is_gold)
    fields = {"prompt": format_option_placeholders(len(options)), "options": options}
    questions = [
        Question(id="several", kind="multiselect", gold=gold, **fields),
        Question(id="single", kind="choice", gold="B", **fields),
        Question(id="hidden", kind="multiselect", gold=None, **fields),
    ]
    rotations = rotate_options(to_frame(questions, Question), context_mode=False)
    assert rotations.height == 3 * (len(options) - 1)
    golds = {question.id: question.gold for question in questions}
    for base, letters, texts in rotations.select("base", "gold", "options").iter_rows():
        assert letters == (golds[base] and "".join(sorted(letters)))
        actual = {texts[LETTERS.index(letter)] for letter in letters or ""}
        assert actual == {options[LETTERS.index(letter)] for letter in golds[base] or ""}


def write_questions(count):
    rows = [
        {"question": f"Which are fruits ({index})?", "options": OPTIONS, "answer": "A, C"} for index in range(count)
    ]
    return write_rows("questions.jsonl", rows)


def test_circular_needs_the_exact_set_in_every_rotation():
    def select_fruits(request):
        return ", ".join(re.findall(r"([A-D])\. (?:apple|pear)", request.text))

    path = write_questions(3)
    summaries = [
        eyechart.run(path, model=StubModel(reply, str(index)), circular=True, hint=True).summary
        for index, reply in enumerate((select_fruits, "A and C", "A"))
    ]
    assert [summary.accuracy for summary in summaries] == [100, 100, 0]
    assert [summary.metrics["variations"]["circular"]["accuracy"] for summary in summaries] == [100, 0, 0]
    assert summaries[0].metrics["chance"] == pytest.approx(100 / 15)


def test_likelihood_generates_a_multiselect_reply():
    assert eyechart.run(write_questions(2), model=StubModel("A, C"), method="likelihood").summary.accuracy == 100


def test_audit_finds_a_constant_set_and_a_contradiction():
    path = write_questions(40)
    result = eyechart.audit(path)
    assert {"constant_gold", "guessable"} <= {issue.check for issue in result.faults}
    assert result.guessing[0].chance == pytest.approx(100 / 15)
    question = {"question": "Which are fruits?", "options": OPTIONS}
    rows = [question | {"answer": "A, C"}, question | {"options": OPTIONS[::-1], "answer": "B, D"}]
    assert "contradiction" not in {issue.check for issue in eyechart.audit(write_rows(path, rows)).faults}
    rows.append(question | {"answer": "A, B"})
    assert "contradiction" in {issue.check for issue in eyechart.audit(write_rows(path, rows)).faults}
