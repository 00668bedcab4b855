"""Reading tables: file types, column mapping, options and answer encodings."""

import csv
import io
import json

import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from table_files import ColorOracleModel, make_png, read_questions, write_table

import eyechart
from eyechart.benchmarks.registry import detect_benchmark
from eyechart.benchmarks.table.options import extract_inline_options
from eyechart.datasets.cells import parse_cell
from eyechart.datasets.columns import read_column_mapping
from eyechart.errors import InputError
from eyechart.types import fill_options

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet"]
ROWS = [
    {"id": "01", "image": "a.png", "question": 'Which "hue",\nhere?', "A": "None", "B": "red", "answer": "B"},
    {"id": "02", "image": "a.png", "question": "How many?", "A": "", "B": "", "answer": "3"},
]


def get_fields(questions):
    return [
        (question.id, question.images, question.text, question.kind, question.gold, question.options)
        for question in questions
    ]


@pytest.fixture
def expected_fields(tmp_path):
    return get_fields(read_questions(write_table(tmp_path / "clean.jsonl", ROWS)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_types_yield_same_questions_and_run(tmp_path, suffix, expected_fields):
    path = write_table(tmp_path / f"t{suffix}", ROWS)
    assert get_fields(read_questions(path)) == expected_fields
    assert [fields[3:] for fields in expected_fields] == [("choice", "B", ("None", "red")), ("short", "3", ())]
    (tmp_path / "a.png").write_bytes(make_png("red"))
    assert eyechart.run(path, model=ColorOracleModel()).answers["status"][0] == "correct"


def test_csv_with_bom_title_semicolons_and_padding_is_read(tmp_path, expected_fields):
    lines = ["My questions;;", "", " ID ;Image;Question;Option A;Option B;Correct answer;;"]
    lines += ['01;a.png;"Which ""hue"",\r\nhere?";None; red ;b;;', ";;;;;", "02;a.png;How many?;;;3"]
    (tmp_path / "t.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert get_fields(read_questions(tmp_path / "t.csv")) == expected_fields


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps({row["id"]: {key: row[key] for key in row if key != "id"} for row in ROWS}),
        "\n".join(map(json.dumps, ROWS)),
    ],
)
def test_json_structures_yield_same_questions(tmp_path, text, expected_fields):
    (tmp_path / "t.json").write_text(text)
    assert get_fields(read_questions(tmp_path / "t.json")) == expected_fields


def write_sheets(path, *sheets, has_image=False):
    with xlsxwriter.Workbook(path) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 1, row)
        if has_image:
            sheet.insert_image(1, 1, "a.png", {"image_data": io.BytesIO(make_png("red"))})
    return path


def test_workbook_skips_notes_and_titles_and_rejects_invalid_sheets(tmp_path):
    path = tmp_path / "t.xlsx"
    sheet = [[], ["Title"], ["question", "answer"], ["How many?", 3]]
    assert [question.gold for question in read_questions(write_sheets(path, [["Read me"]], sheet))] == ["3"]
    with pytest.raises(InputError, match="row 5: `question` is empty"):
        read_questions(write_sheets(path, [*sheet, ["", 4]]))
    with pytest.raises(InputError, match="Sheet1, Sheet2 all contain questions"):
        read_questions(write_sheets(path, sheet, sheet))
    with pytest.raises(InputError, match="pasted images"):
        read_questions(write_sheets(path, sheet, has_image=True))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"question,answer\nOne, or two?,2\n", "row 2: the row has 3 cells, but the header has 2"),
        ("t.csv", b'question,answer\n"a\nb",1\n"Open,2\nNext,3\n', "row 4: invalid CSV .* must be quoted"),
        ("t.csv", b"question,answer,answer\na,1,2\n", "two columns named `answer`"),
        ("t.csv", "question,answer\ncafé,1\n".encode("cp1252"), "row 2: the file is not UTF-8"),
        ("t.csv", b"question,first,second,answer\n?,x,y,A\n", "--column options=FIRST,SECOND"),
        ("t.json", b'[{"question": "a", "answer": ', "truncated"),
        ("t.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
        ("t.xlsx", b"PK\3\4 cut short", "not an xlsx workbook"),
    ],
)
def test_invalid_file_in_directory_raises_error(tmp_path, name, content, message):
    write_table(tmp_path / "valid.csv", ROWS)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path)


def test_oversized_csv_cell_error_includes_row_and_limit(tmp_path, monkeypatch):
    path = write_table(tmp_path / "t.csv", [*[ROWS[1]] * 30, {"question": "x" * 101}])
    monkeypatch.setattr("eyechart.datasets.rows.MAX_LINE_CHARACTERS", 100)
    original_limit = csv.field_size_limit()
    try:
        with pytest.raises(InputError, match=r"row 32: invalid CSV .*\(100\)"):
            read_questions(path)
    finally:
        csv.field_size_limit(original_limit)


def write_choice_table(tmp_path, options, *answers):
    return write_table(
        tmp_path / "t.csv", [{"question": "?", "choices": options, "answer": answer} for answer in answers]
    )


@pytest.mark.parametrize(
    ("options", "answers", "expected_golds"),
    [
        (["x", "y"], ["b", "(A)", "B.", "A. x", "Ｂ"], "BABAB"),
        (["x", "y"], [0, 1], "AB"),
        (["x", "y"], [1, "2.0"], "AB"),
        (["x", "y"], ["Y", "A"], "BA"),
        (["1", "2"], [1, 2], "AB"),
        (["2", "7"], [2, 7], "AB"),
        (["A. x", "B. y"], ["y"], "B"),
        ({"B": "y", "A": "x"}, ["y"], "B"),
        ("['x' 'y']", ["y"], "B"),
        ("A. x\nB. y", ["y"], "B"),
        (["x", "", "y"], ["C"], "B"),
    ],
)
def test_unambiguous_answer_encoding_is_inferred(tmp_path, options, answers, expected_golds):
    questions = read_questions(write_choice_table(tmp_path, options, *answers))
    assert "".join(question.gold for question in questions) == expected_golds
    assert len(questions[0].options) == 2


def test_ambiguous_answer_encoding_requires_answer_as(tmp_path):
    path = write_choice_table(tmp_path, ["2", "3", "4"], 2)
    with pytest.raises(InputError, match=r"row 2: the answer '2' could be an index from 0 .*--answer-as text"):
        read_questions(path)
    assert [read_questions(path, answer_as=encoding)[0].gold for encoding in ("text", "index1", "index")] == [
        "A",
        "B",
        "C",
    ]
    with pytest.raises(InputError, match="none of the options as a letter"):
        read_questions(path, answer_as="letter")
    with pytest.raises(InputError, match="could be a letter"):
        read_questions(write_choice_table(tmp_path, ["B", "A"], "A"))
    with pytest.raises(InputError, match="row 3: the answer '2' names none of the options as an index from 0"):
        read_questions(write_choice_table(tmp_path, ["x", "y"], 0, 2))


def test_unrecognized_columns_are_listed_and_can_be_mapped(tmp_path):
    row = {"Frage": "?", "Bild": "a.png", "eins": "x", "zwei": "y", "Lösung": 1, "Art": "hue", "system": "skin"}
    path = write_table(tmp_path / "t.csv", [row])
    with pytest.raises(InputError, match=r"Frage, Bild, eins.*--column question=NAME"):
        read_questions(path)
    (tmp_path / "c.toml").write_text(
        'answer_as = "index1"\nquestion = "Frage"\nimages = "Bild"\noptions = ["eins", "zwei"]\n'
        'answer = "Lösung"\ntags = ["Art", "system"]',
        encoding="utf-8",
    )
    columns, answer_as = read_column_mapping(tmp_path / "c.toml")
    (question,) = read_questions(path, columns=columns, answer_as=answer_as)
    assert (question.options, question.gold, question.system) == (("x", "y"), "A", None)
    assert (question.images, question.tags) == ((str(tmp_path / "a.png"),), {"art": "hue", "system": "skin"})
    with pytest.raises(InputError, match="no column `Antwort` for answer"):
        read_questions(path, columns=columns | {"answer": "Antwort"})
    with pytest.raises(InputError, match="the name before = must be one of"):
        read_questions(path, columns={"Frage": "question"})


@pytest.mark.parametrize("text", ["question = 3", 'frage = "x"', 'answer_as = "number"', "question ="])
def test_invalid_mapping_file_error_includes_path(tmp_path, text):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=r"c\.toml: "):
        read_column_mapping(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", "images/1.jpg,0\nimages/2.jpg,1\n"),
        ("labels.csv", "image,label\n1.jpg,0\n"),
        ("meta.json", '{"Fort": {"Name": "x"}}'),
        ("words.json", '["question", "answer"]'),
        ("result.tsv", "index\tquestion\tanswer\tprediction\n1\t?\tA\tB\n"),
        ("answers.jsonl", '{"id": "1", "images": [], "prompt": "?", "gold": "A", "reply": "A"}\n'),
        ("empty.csv", ""),
    ],
)
def test_non_question_files_are_not_detected(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert detect_benchmark(tmp_path / name) is None


def test_rows_with_missing_fields_log_warnings(tmp_path, caplog):
    read_questions(
        write_table(
            tmp_path / "t.csv", [ROWS[0], {"question": "?", "answer": "B"}, {"question": "?", "image": "a.png"}]
        )
    )
    assert [message.partition("rows with ")[2] for message in caplog.messages] == [
        "a letter answer but no options: 4",
        "no image: 4",
        "no answer: 5",
    ]


def test_tag_values_are_unicode_normalized(tmp_path):
    rows = [{"question": "?", "answer": "x", "category": name} for name in ("caf\xe9", "cafe\u0301")]
    assert {question.tags["category"] for question in read_questions(write_table(tmp_path / "t.csv", rows))} == {
        "caf\xe9"
    }


def test_labeled_statements_are_not_parsed_as_options(tmp_path):
    statements = "Given:\nA. It rains.\nB. It snows.\nWhich hold?"
    rows = [
        {"question": statements, "choices": ["only A", "both"], "answer": "B"},
        {"question": statements, "answer": "both"},
        {"question": "Start at point A. Walk to point B. Which is higher?", "answer": "A"},
    ]
    assert [question.options for question in read_questions(write_table(tmp_path / "t.json", rows))] == [
        ("only A", "both"),
        (),
        (),
    ]


@given(st.lists(st.sampled_from(["A. ", "B. ", "C. ", "(A) ", "(B) ", "A: ", "B: ", "\n", ", ", "x", "?", "Please "])))
def test_fill_options_inverts_inline_extraction(fragments):
    text = "Which? A. x\nB. y\n" + "".join(fragments)
    inline = extract_inline_options(text)
    assert inline is None or fill_options(*inline) == text


@given(st.lists(st.text()))
def test_list_cell_round_trips_through_repr_and_json(items):
    assert parse_cell(repr(items)) == parse_cell(json.dumps(items)) == items
