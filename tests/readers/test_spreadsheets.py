"""Workbook and CSV round trips, Excel's limits, and invalid workbooks."""

import csv
import re
import zipfile

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.datasets import spreadsheets
from eyechart.datasets.spreadsheets import MAX_CELL_LENGTH, read_workbook, write_csv, write_workbook
from eyechart.errors import InputError

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "{=A1}", " =1", "\t=1", "\r=1", '=HYPERLINK("http://example.invalid")']
SPECIAL_TEXTS = [
    *FORMULAS,
    *["http://example.invalid/" + "a" * 3000, "mailto:a@example.invalid", "internal:Sheet1!A1"],
    *["a\x00b\x07\x1b[31m", "a\r\nb\r", "\n", " ", "  edges\t", "\u3000", "\x85\u2028", "", "'quoted"],
    *["_x000D_", "_x000D_x000D_", "_x005F_", "_x0041\x01", "_x4E2D_", "_xFFFE_", "\uffff", "_X000D_", "_x00+1_"],
    *["<r>rich</r>", "<r><t>a</t></r>", "&amp; ]]>", "007", "1e5", "TRUE", "NULL", "null", "NA", "#N/A", "中文🌸"],
]


def round_trip_workbook(directory, frame):
    write_workbook(directory / "book.xlsx", frame)
    return read_workbook(directory / "book.xlsx")


def read_sheet_xml(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("xl/worksheets/sheet1.xml").decode()


def test_special_text_round_trips_without_formulas_or_links(tmp_path):
    frame = pl.DataFrame({"=reply": [*SPECIAL_TEXTS, None, "last"]})
    assert round_trip_workbook(tmp_path, frame).to_dict(as_series=False) == frame.to_dict(as_series=False)
    assert not re.search("<f[ >]|<hyperlink", read_sheet_xml(tmp_path / "book.xlsx"))


FRAGMENTS = st.sampled_from(["_", "_x", "000D", "005F", "x", "\r", "\x01", " ", "\n"])


@settings(max_examples=40)
@given(st.lists(st.lists(FRAGMENTS | st.characters(codec="utf-8")).map("".join)))
def test_arbitrary_text_round_trips(tmp_path, texts):
    frame = pl.DataFrame({"reply": texts}, schema={"reply": pl.String}).with_row_index()
    assert round_trip_workbook(tmp_path, frame)["reply"].to_list() == texts


def test_long_text_is_split_into_continuation_columns(tmp_path, caplog):
    replies = [
        "a" * MAX_CELL_LENGTH,
        "a" * MAX_CELL_LENGTH + " ",
        "🌸" * 40_000,
        "中" * 20_000,
        "\x01" * 40_000,
        "short",
        None,
    ]
    frame = pl.DataFrame({"reply": replies, "id": list("abcdefg")})
    assert round_trip_workbook(tmp_path, frame).equals(frame)
    assert "reply (continued 2)" in read_sheet_xml(tmp_path / "book.xlsx")
    assert "32,767 characters in reply" in caplog.text


def test_excess_rows_are_split_into_continuation_sheets(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(spreadsheets, "MAX_SHEET_ROWS", 3)
    frame = pl.DataFrame({"id": list("abcdefg"), "note": ["x", *[None] * 6]})
    assert round_trip_workbook(tmp_path, frame).equals(frame)
    assert "xl/worksheets/sheet3.xml" in zipfile.ZipFile(tmp_path / "book.xlsx").namelist()
    assert "continuation sheets" in caplog.text


def test_non_text_values_are_read_as_text(tmp_path):
    frame = pl.DataFrame(
        {"n": [-3], "ratio": [0.25], "big": [2**62 + 1], "nan": [float("nan")], "ok": [True], "list": [["a", "中"]]}
    )
    assert round_trip_workbook(tmp_path, frame).row(0) == ("-3", "0.25", str(2**62 + 1), "NaN", "true", '["a","中"]')
    assert "<v>-3</v>" in read_sheet_xml(tmp_path / "book.xlsx")


def test_first_sheet_with_shared_strings_and_index_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        for row_index, values in enumerate([[None, "id", "reply"], [0, 7, "None"], [1, "x", 1.5], [2, 9, None]]):
            sheet.write_row(row_index, 0, values)
        sheet.write_blank("XFD1048576", None, book.add_format({"bold": True}))
        book.add_worksheet().write("A1", "notes")
    frame = read_workbook(tmp_path / "book.xlsx")
    assert frame.select("id", "reply").rows() == [("7", "None"), ("x", "1.5"), ("9", None)]


def test_unevaluated_formula_logs_warning(tmp_path, caplog):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        book.add_worksheet().write_column("A1", ["reply", "fine", "=B"])
    read_workbook(tmp_path / "book.xlsx")
    assert "the formulas in A3 are not read" in caplog.text


def test_outlying_cell_is_rejected(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "id")
        sheet.write("XFD1048576", "outlier")
    with pytest.raises(InputError, match="1,048,576 rows and 16,384 columns"):
        read_workbook(tmp_path / "book.xlsx")


def test_oversized_workbook_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_UNCOMPRESSED_BYTES", 1000)
    with pytest.raises(InputError, match="decompresses to more than"):
        round_trip_workbook(tmp_path, pl.DataFrame({"a": ["b"]}))


def test_corruption_at_any_offset_is_reported_or_has_no_effect(tmp_path):
    frame = pl.DataFrame({"a": ["b", "c"]})
    write_workbook(tmp_path / "book.xlsx", frame)
    original = (tmp_path / "book.xlsx").read_bytes()
    path = tmp_path / "corrupt.xlsx"
    for offset in range(0, len(original), 13):
        for content in (original[:offset], original[:offset] + b"\xff" + original[offset + 1 :]):
            path.write_bytes(content)
            try:
                assert read_workbook(path).equals(frame)
            except InputError as error:
                assert "corrupt.xlsx" in str(error)


@pytest.mark.parametrize("write_file", [write_workbook, write_csv])
def test_unwritable_path_raises_input_error(tmp_path, write_file):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        write_file(tmp_path / "file" / "out", pl.DataFrame({"a": ["b"]}))


def test_csv_escapes_formulas_reversibly(tmp_path):
    write_csv(tmp_path / "out.csv", pl.DataFrame({"=reply": SPECIAL_TEXTS, "difference": -1.5}))
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=reply", "difference"]
    assert not any(reply.lstrip().startswith(("=", "+", "-", "@")) for reply, _ in rows)
    assert [(reply.removeprefix("'"), difference) for reply, difference in rows] == [
        (text, "-1.5") for text in SPECIAL_TEXTS
    ]
