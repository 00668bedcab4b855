"""A workbook's cells are read as the sheet shows them."""

from datetime import datetime
from decimal import Decimal

import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from table_files import read_questions

from eyechart.datasets.number_formats import format_number
from eyechart.errors import InputError

EPOCH = datetime(1899, 12, 30)
CELLS = [
    (0.25, "0%", "25%"),
    (0.1234, 10, "12.34%"),
    (7, "000", "007"),
    (3, "0.0", "3.0"),
    (2.675, "0.00", "2.68"),
    (-5.5, "$0.00", "-$5.50"),
    (-1234.5, "#,##0.00;[Red](#,##0.00)", "(1,234.50)"),
    (-3, "0;[Red]0", "-3"),
    (12, '0" <m> & more"', "12 <m> & more"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (5.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.50"),
    (1_500_000, '0.0,,"M"', "1.5M"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (12345, 11, "1.23E+04"),
    (1.5, 12, "1 1/2"),
    (0.375, "?/8", "3/8"),
    (3.5 / 24, "h:mm", "3:30"),
    (15.5 / 24, 18, "3:30 PM"),
    (1.5, "[h]:mm", "36:00"),
    (61.5 / 86400, "mm:ss.0", "01:01.5"),
    (45356, "dddd, d mmm yyyy", "Tuesday, 5 Mar 2024"),
    (45356, 'yyyy"年"m"月"d"日"', "2024年3月5日"),
    (45356, 14, "2024-03-05"),
    (1.5e-12, "General", "1.5E-12"),
    (0.25, "General", "0.25"),
    ("0.250", "0%", "0.250"),
]


def write_answers(path, cells, **options):
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "answer"])
        for row, (value, code, *_) in enumerate(cells, start=1):
            sheet.write(row, 0, "What is shown?")
            sheet.write(row, 1, value, book.add_format({"num_format": code}))
        sheet.write_row(len(cells) + 1, 0, ["What is computed?"])
        sheet.write_formula(len(cells) + 1, 1, "=1/4", book.add_format({"num_format": "0%"}), 0.25)
    return path


def test_cells_are_read_as_displayed(tmp_path):
    questions = read_questions(write_answers(tmp_path / "t.xlsx", CELLS))
    assert [question.gold for question in questions] == [*(text for *_, text in CELLS), "25%"]


def test_1904_date_system_is_used(tmp_path):
    path = write_answers(tmp_path / "t.xlsx", [(datetime(2024, 3, 5), "d mmm yyyy")], date_1904=True)
    assert read_questions(path)[0].gold == "5 Mar 2024"


def test_repeated_long_string_is_rejected_before_parsing(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["question", *["x" * 32_000] * 10_000])
    with pytest.raises(InputError, match="repeat long texts"):
        read_questions(tmp_path / "t.xlsx")


@given(st.decimals(-(10**9), 10**9, places=3))
def test_format_with_enough_decimals_preserves_value(number):
    assert Decimal(format_number(str(number), "#,##0.000", EPOCH).replace(",", "")) == number


@given(st.floats(), st.text('0#?.,%/E+-ymdhs[]<=;"\\_*@$ 1', max_size=12))
def test_arbitrary_format_yields_text_or_none(number, code):
    assert isinstance(format_number(repr(number), code, EPOCH), str | None)
