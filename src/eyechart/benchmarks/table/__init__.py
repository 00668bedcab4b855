"""A user's own file of questions: JSON Lines with eyechart's keys (`native`), or any other table (`table`)."""

import re
from functools import partial
from pathlib import Path

from eyechart.benchmarks.base import Benchmark
from eyechart.benchmarks.table.prompts import PROMPT_TEMPLATES
from eyechart.benchmarks.table.reader import read_questions
from eyechart.datasets.columns import has_native_columns, has_question_columns
from eyechart.datasets.rows import JSON_LINES_SUFFIXES, read_column_names
from eyechart.errors import InputError


def _is_native_file(path: Path, head: str) -> bool:
    if path.suffix.lower() not in JSON_LINES_SUFFIXES:
        return False
    try:
        return has_native_columns(read_column_names(path))
    except InputError:
        return True  # reading it reports the row and the cause


def _is_question_table(path: Path, head: str) -> bool:
    try:
        return has_question_columns(read_column_names(path))
    except InputError as error:
        # Accept what may be a damaged question file, so that its error is reported and the file is not skipped.
        if isinstance(error.__cause__, UnicodeDecodeError):  # the column names need --encoding
            return True
        pattern = r'"question"\s*:' if path.suffix.lower() == ".json" else r"\bquestion\b"
        return path.suffix.lower() in (".parquet", ".xlsx") or bool(re.search(pattern, head.replace("\0", "").lower()))


NATIVE = Benchmark(
    name="native",
    can_read=_is_native_file,
    read_questions=partial(read_questions, native=True),
    prompt_templates=PROMPT_TEMPLATES,
)
TABLE = Benchmark(
    name="table",
    can_read=_is_question_table,
    read_questions=partial(read_questions, native=False),
    prompt_templates=PROMPT_TEMPLATES,
)
