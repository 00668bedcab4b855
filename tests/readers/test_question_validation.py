"""The invariants that are checked after every reader."""

import pytest
from table_files import read_questions, write_table

from eyechart.benchmarks.base import Benchmark
from eyechart.errors import InputError
from eyechart.types import Question


def read_multiselect_question(directory, gold, option_count):
    question = Question(id="1", prompt="Which?", kind="multiselect", gold=gold, options=("x",) * option_count)
    benchmark = Benchmark(name="custom", convert_row=lambda row: question)
    return read_questions((write_table(directory / "a.jsonl", [{"id": 1}]), benchmark))[0]


@pytest.mark.parametrize(("gold", "option_count"), [("A", 2), ("ABC", 3), ("BZ", 26), (None, 2)])
def test_valid_multiselect_question_is_read(tmp_path, gold, option_count):
    assert read_multiselect_question(tmp_path, gold, option_count).gold == gold


@pytest.mark.parametrize(
    ("gold", "option_count"), [("", 3), ("CA", 3), ("AA", 3), ("AD", 3), ("A,B", 3), ("ab", 3), ("A", 1), ("A", 27)]
)
def test_invalid_multiselect_question_is_rejected(tmp_path, gold, option_count):
    with pytest.raises(InputError, match=r"row 1: .*(distinct letters from A to C|takes 2 to 26 options)"):
        read_multiselect_question(tmp_path, gold, option_count)
