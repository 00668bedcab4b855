"""The native JSON Lines format: fields, prompts, image markers, chains and invalid rows."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import ColorOracleModel, make_png, read_questions, write_table

import eyechart
from eyechart.errors import InputError
from eyechart.types import IMAGE_PLACEHOLDER

CHOICE_ROW = {
    "id": "q1",
    "images": ["jpg/a.jpg"],
    "question": "Which flower?",
    "options": ["rose", "iris"],
    "answer": "B",
}
CHOICE_INSTRUCTION = "Answer with the letter of the right option."


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "custom.jsonl"


def read_question(table_path, **row):
    (question,) = read_questions(write_table(table_path, [row]))
    return question


def test_choice_row_sets_question_fields(table_path):
    question = read_question(
        table_path, **CHOICE_ROW, tags={"year": 2020, "rare": True}, system="Be exact.", cluster="plot 4"
    )
    assert (question.id, question.kind, question.gold, question.format) == ("q1", "choice", "B", "native")
    assert question.images == (str(table_path.parent / "jpg" / "a.jpg"),)
    assert question.tags == {"year": "2020", "rare": "true"}
    assert (question.system, question.cluster) == ("Be exact.", "plot 4")


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (CHOICE_ROW, f"Which flower?\nA. rose\nB. iris\n{CHOICE_INSTRUCTION}"),
        ({"question": "Is it red?", "answer": "no"}, "Is it red?\nAnswer yes or no."),
        ({"question": "What is {this}?", "answer": "x"}, "What is {this}?\nAnswer with a word or a short phrase."),
        (
            {**CHOICE_ROW, "hint": "See the leaves."},
            f"Hint: See the leaves.\nWhich flower?\nA. rose\nB. iris\n{CHOICE_INSTRUCTION}",
        ),
        ({**CHOICE_ROW, "question": "这是什么花？"}, "这是什么花？\nA. rose\nB. iris\n请只回答正确选项的字母。"),
        ({"question": "这是玫瑰吗？", "answer": "是"}, "这是玫瑰吗？\n请回答“是”或“否”。"),
        ({"question": "这是什么？", "answer": "花"}, "这是什么？\n请用一个词或短语回答。"),
        ({"question": "What does 福 mean?"}, "What does 福 mean?\nAnswer with a word or a short phrase."),
        ({"question": "Red? Please answer yes or no.", "answer": "no"}, "Red? Please answer yes or no."),
        ({"question": "How many?\nAnswer with a number.", "answer": 2}, "How many?\nAnswer with a number."),
        ({"question": "这是玫瑰吗？请回答是或否。", "answer": "否"}, "这是玫瑰吗？请回答是或否。"),
        (
            {**CHOICE_ROW, "question": "Which? Reply with one letter."},
            "Which? Reply with one letter.\nA. rose\nB. iris",
        ),
        (
            {**CHOICE_ROW, "question": "Which answer has a letter?"},
            f"Which answer has a letter?\nA. rose\nB. iris\n{CHOICE_INSTRUCTION}",
        ),
    ],
)
def test_prompt_matches_snapshot(table_path, row, text):
    assert read_question(table_path, **row).text == text


def test_prompt_templates_can_be_overridden(table_path):
    templates = {"native": {"choice": "Pick.", "with_options": "Q: {question}\nOptions:\n{options}", "short": ""}}
    questions = read_questions(write_table(table_path, [CHOICE_ROW, {"question": "What?"}]), prompt_templates=templates)
    assert [question.text for question in questions] == ["Q: Which flower?\nOptions:\nA. rose\nB. iris\nPick.", "What?"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Yes", ("yesno", "yes", ())),
        (False, ("yesno", "no", ())),
        (["yes", "Yes"], ("yesno", "yes", ())),
        (["no", "yes", "yes"], ("short", "yes", ("no", "yes"))),
        (["no", "none"], ("short", "no", ("none",))),
        (2, ("short", "2", ())),
        (2.5, ("short", "2.5", ())),
        ("[0, 1]", ("short", "[0, 1]", ())),
        ("None", ("short", "None", ())),
        (["daisy", "Bellis", "daisy"], ("short", "daisy", ("Bellis", "daisy"))),
        (None, ("short", None, ())),
    ],
)
def test_answer_determines_question_kind(table_path, answer, expected):
    question = read_question(table_path, question="Red?", answer=answer)
    assert (question.kind, question.gold, question.accepted) == expected


def test_letter_takes_precedence_over_option_text(table_path):
    assert read_question(table_path, question="Blood group?", options=["B", "A"], answer="A").gold == "A"


def test_ids_are_preserved_or_generated(table_path):
    rows = [{"id": "007", "question": "a"}, {"id": 0, "question": "b"}, {"question": "c"}]
    assert [question.id for question in read_questions(write_table(table_path, rows))] == ["007", "0", "custom-3"]


def test_image_paths_are_relative_to_image_directory(table_path, tmp_path):
    (question,) = read_questions(
        write_table(table_path, [{**CHOICE_ROW, "images": ["a\\b.jpg"]}]), images={None: tmp_path / "images"}
    )
    assert question.images == (str(tmp_path / "images" / "a" / "b.jpg"),)


@pytest.mark.parametrize(
    ("text", "expected_prefix", "expected_order"),
    [
        ("Alike?", "Alike?", "ab"),
        ("Is <image> like <image>?", "Is # like #?", "ab"),
        ("Is <image 2> like <image 1>?", "Is # like #?", "ba"),
        ("Is it like <image 1>?", "#Is it like #?", "ba"),
        ("See <image>.", "See ##.", "ab"),
    ],
)
def test_markers_determine_image_positions(table_path, text, expected_prefix, expected_order):
    question = read_question(table_path, question=text, images=["a", "b"])
    assert question.prompt.partition("\n")[0] == expected_prefix.replace("#", IMAGE_PLACEHOLDER)
    assert "".join(path[-1] for path in question.images) == expected_order


def test_chain_order_follows_steps_or_file_order(table_path):
    rows = [{"chain": "x", "step": step, "question": f"x{step}"} for step in (10, 2, 30, 4)]
    rows += [{"chain": 0, "question": "first", "tags": {"level": "see"}}, {"chain": 0, "question": "second"}]
    questions = read_questions(write_table(table_path, rows))
    assert [(question.chain, question.step, question.tags["level"]) for question in questions] == [
        *[("x", 2, "3"), ("x", 0, "1"), ("x", 3, "4"), ("x", 1, "2")],
        *[("0", 0, "see"), ("0", 1, "2")],
    ]
    assert questions[0].lead == "Keep your earlier answers in mind.\n"


def test_vocabularies_differ_by_content_and_ignore_location(tmp_path):
    def read_vocabularies(root):
        for name in ("rose", "fiat"):
            write_table(root / name / "test.jsonl", [{"question": "What?", "answer": name}])
        return [question.vocabulary for question in read_questions(root)]

    vocabularies = read_vocabularies(tmp_path / "first")
    assert len(set(vocabularies)) == 2
    assert vocabularies == read_vocabularies(tmp_path / "second")


@pytest.mark.parametrize("is_first_row", [True, False])
@pytest.mark.parametrize(
    ("key", "alias"),
    [
        ("options", "option"),
        ("options", "choices"),
        ("answer", "Answer"),
        ("images", "image"),
        ("question", "Question"),
    ],
)
def test_column_aliases_are_recognized(table_path, key, alias, is_first_row):
    row = {alias if name == key else name: value for name, value in CHOICE_ROW.items()}
    preceding_rows = [] if is_first_row else [{**CHOICE_ROW, "id": number} for number in range(9)]
    question = read_questions(write_table(table_path, [*preceding_rows, row]))[-1]
    assert (question.kind, question.gold, len(question.images)) == ("choice", "B", 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?", "anwser": "x"}, "`anwser` looks like a misspelling of `answer`"),
        ({"question": "?", "opitons": ["a", "b"]}, "`opitons` looks like a misspelling of `options`"),
        ({"question": "?", "imgaes": ["a"]}, "`imgaes` looks like a misspelling of `images`"),
        ({"question": "?", "snaps": ["a.jpg"]}, "`snaps` appears to contain an image"),
        ({"question": "?", "candidates": ["a", "b"], "answer": "B"}, "`candidates` appears to contain options"),
        ({"question": "?", "answer": "x", "Answer": "y"}, "two columns named `answer`"),
        ({"question": " "}, "`question` is empty"),
        ({"question": ["?"]}, "must be text or a number, not a list"),
        ({"question": "?", "options": ["a", "b"], "answer": "C"}, "'C' names none of the options"),
        ({"question": "?", "options": ["a", "b"], "answer": ["A", "B", "A"]}, "must have one answer"),
        ({"question": "?", "options": ["a"], "answer": "A"}, "2 to 26 options"),
        ({"question": "?", "options": "a or b"}, "must be a list"),
        ({"question": "<image 2>?", "images": ["a"]}, "image 2, but the row has no such image"),
        ({"question": "?", "images": ["https://example.invalid/a.jpg"]}, "URLs are not supported"),
        ({"question": "?", "step": 1}, "a step but no chain"),
        ({"question": "?", "chain": "c", "step": 1}, "must have a distinct step"),
        ({"question": "?", "id": "q1"}, "also in row 1"),
    ],
)
def test_invalid_row_error_includes_path_and_row(table_path, row, message):
    with pytest.raises(InputError, match=rf"custom\.jsonl, row 2: .*{message}"):
        read_questions(write_table(table_path, [{**CHOICE_ROW, "chain": "c", "step": 1}, row]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"question": "a",}\n{"question": "b"}\n', "row 1: JSON is malformed"),
        (b'my questions\n{"question": "b"}\n', "row 1: JSON is malformed"),
        ('{"question": "a"}\n'.encode("utf-16-le"), "row 1: the file is not UTF-8"),
        ('{"question": "a"}\n{"question": "café"}\n'.encode("cp1252"), "row 2: the file is not UTF-8"),
    ],
)
def test_malformed_file_in_directory_raises_error(table_path, content, message):
    write_table(table_path.with_name("valid.jsonl"), [CHOICE_ROW])
    table_path.write_bytes(content)
    with pytest.raises(InputError, match=rf"custom\.jsonl, {message}"):
        read_questions(table_path.parent)


def test_chain_runs_in_context_mode(table_path):
    table_path.with_name("a.png").write_bytes(make_png("red"))
    shared_fields = {"images": ["a.png"], "chain": "c"}
    rows = [
        {**shared_fields, "question": "Which?", "options": ["blue", "red"], "answer": "B"},
        {**shared_fields, "question": "Is it blue?", "answer": "no"},
        {**shared_fields, "question": "What color?", "answer": ["crimson", "red"]},
    ]
    result = eyechart.run(write_table(table_path, rows), model=ColorOracleModel(), context_mode=True)
    assert result.answers["status"].to_list() == ["correct"] * 3
    assert result.answers["history"].list.len().to_list() == [0, 1, 2]


TEXTS = st.text(max_size=5) | st.sampled_from(["A", "<image 1>", "<image>", "['a', 'b']", "A. x\nB. y", "1", "yes"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXTS, children, max_size=2),
    max_leaves=4,
)
KEYS = st.sampled_from(["id", "index", "images", "options", "answer", "tags", "chain", "step", "A", "B", "g_index", ""])


@given(
    st.lists(st.builds(lambda text, row: {"question": text, **row}, TEXTS, st.dictionaries(KEYS, VALUES, max_size=3)))
)
@pytest.mark.slow
def test_arbitrary_rows_are_read_or_raise_input_error(tmp_path, rows):
    table_path = tmp_path / "any.jsonl"
    table_path.write_text("\n".join(map(json.dumps, rows)))
    try:
        questions = read_questions(table_path)
    except InputError as error:
        assert "any.jsonl" in str(error)
    else:
        assert len(questions) == sum(any(row.values()) for row in rows)
