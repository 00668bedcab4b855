"""The contract between `LosslessWorksheet` and the private method of XlsxWriter that it overrides."""

import inspect
import zipfile

import pytest
from xlsxwriter import Workbook
from xlsxwriter.worksheet import Worksheet

from eyechart.compat.xlsxwriter import LosslessWorksheet


def write_sheet_xml(path, text, worksheet_class):
    with Workbook(path, {"constant_memory": True}) as book:
        book.add_worksheet(worksheet_class=worksheet_class).write_string(0, 0, text)
    with zipfile.ZipFile(path) as archive:
        return archive.read("xl/worksheets/sheet1.xml").decode()


def test_overridden_method_exists_with_same_parameters():
    expected = inspect.signature(Worksheet._escape_control_characters)
    actual = inspect.signature(LosslessWorksheet._escape_control_characters)
    assert list(actual.parameters) == list(expected.parameters)


@pytest.mark.parametrize("text", ["text", "a\x00b\x1f", "a\rb", "_x000D_", "\ufffe\uffff"])
def test_override_matches_xlsxwriter_without_overlapping_escapes(tmp_path, text):
    expected = write_sheet_xml(tmp_path / "expected.xlsx", text, Worksheet)
    assert write_sheet_xml(tmp_path / "actual.xlsx", text, LosslessWorksheet) == expected


def test_override_is_called_and_still_necessary(tmp_path):
    text = "_x000D_x000D_"
    expected = "<t>_x005F_x000D_x005F_x000D_</t>"
    assert expected in write_sheet_xml(tmp_path / "book.xlsx", text, LosslessWorksheet)
    assert expected not in write_sheet_xml(tmp_path / "book.xlsx", text, Worksheet), "the override can be removed"
