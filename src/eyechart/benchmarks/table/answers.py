"""Interpretation of an answer cell as one or more options, or as the references of a short answer."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eyechart.datasets.cells import format_value, get_cell_text, parse_cell
from eyechart.datasets.columns import ANSWER_ENCODINGS
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError, RowError
from eyechart.types import LETTERS

# An answer's option index, or -1, under each of ANSWER_ENCODINGS and under _MIXED_ENCODING.
CandidateIndices = tuple[int, int, int, int, int]

_DESCRIPTIONS = ("a letter", "an index from 0", "an index from 1", "an option's text", "a letter or a text")
_MIXED_ENCODING = len(ANSWER_ENCODINGS)  # a letter in some rows and a text in others
_LETTER_PATTERN = re.compile(r"\(?([A-Za-z])(?:[.):、]\s*(.*))?", re.DOTALL)
_LETTER_CANDIDATES = {letter: (index, -1, -1, -1, index) for index, letter in enumerate(LETTERS)}
_SEPARATOR_PATTERN = re.compile(r"(?:[\s,;/|&+、()\[\].和]|\band\b)+")
_NUMBER = r"\s*+(-?\d++(?:\.\d++)?)\s*+"
_BOX_PATTERN = re.compile(rf"[\[(]{{1,2}}{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}[\])]{{1,2}}")
_BOX_QUESTION_PATTERN = re.compile(r"\bb?box|bounding|coordinates|\blocate\b|坐标|边界框", re.IGNORECASE)
_STRUCTURED_ANSWER_HINT = "which the default scorer cannot grade. Pass --scorer or --benchmark"


def parse_answers(cell: Any) -> list[str]:
    """Return the references with their repeats. A list of numbers in a text cell, such as a box, is a single one."""
    if type(cell) is str and cell.lstrip()[:1] != "[":
        text = cell.strip()
        return [text] if text else []
    value = _unwrap_answer(parse_cell(cell))
    forms = list(map(_unwrap_answer, value)) if type(value) is list else [value]
    if type(cell) is str and not all(isinstance(form, str) for form in forms):
        forms = [cell]
    return [text for text in map(_format_answer, forms) if text]


def _unwrap_answer(value: Any) -> Any:
    """Return the answer in an object of VQA's or SQuAD's form, or else `value`."""
    if type(value) is not dict:
        return value
    return value["text"] if value.keys() - {"answer_start"} == {"text"} else value.get("answer", value)


def _format_answer(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if type(value) in (list, dict) else get_cell_text(value)


def parse_references(cell: Any, answers: list[str], question: str, options: ReadOptions) -> list[str]:
    """Return the references of a question without options, the most frequent first.

    `answers` is the result of `parse_answers`. Raises RowError for a gold that needs its own scorer.
    """
    if type(cell) is str and "," not in cell and "<" not in cell and len(answers) == 1:
        return answers
    if _is_structured(cell, answers, question):
        text = _format_answer(cell)
        if options.allows_structured_answers or options.answer_as == "text":
            return [text]
        message = f"the answer {format_value(text)} is a box, a sequence or an object, {_STRUCTURED_ANSWER_HINT}"
        raise RowError(f"{message}, or --answer-as text to compare it as text; write alternatives as strings")
    if len(answers) > 1:
        index = answers.index(Counter(answers).most_common(1)[0][0])
        answers = [answers[index], *answers[:index], *answers[index + 1 :]]
    joined_answers = answers[0] if len(answers) == 1 else " ".join(answers)
    if "<" not in joined_answers or options.allows_structured_answers:
        return answers
    if "<AND>" in joined_answers:
        raise RowError(f"the answer {format_value(joined_answers)} has several parts, {_STRUCTURED_ANSWER_HINT}")
    return [form for answer in answers for form in dict.fromkeys(map(str.strip, answer.split("<OR>"))) if form]


def _is_structured(cell: Any, answers: list[str], question: str) -> bool:
    if type(cell) is str and len(answers) == 1:
        match = _BOX_PATTERN.fullmatch(answers[0]) if answers[0][0] in "[(" else None
        if not match:
            return False
        left, top, right, bottom = map(float, match.groups())
        return (left < right and top < bottom) or bool(_BOX_QUESTION_PATTERN.search(question))
    items = _unwrap_answer(cell)
    if type(items) is dict:
        return True
    if type(items) is list and any(type(_unwrap_answer(item)) in (list, dict) for item in items):
        return True
    if len(set(answers)) < 2:
        return False
    if (
        len(answers) == 4
        and _BOX_PATTERN.fullmatch(f"[{','.join(answers)}]")
        and _BOX_QUESTION_PATTERN.search(question)
    ):
        return True
    are_votes = len(answers) != 4 and len(set(answers)) <= 0.7 * len(answers)  # of annotators, who mostly agree
    return type(items) is list and all(type(item) in (int, float) for item in items) and not are_votes


def split_selection(answers: list[str], options: Sequence[str]) -> list[str]:
    """Return one answer for each option that `answers` select, given as ["A", "C"], "A, C" or "AC"."""
    if len(answers) == 1:
        if len(answers[0]) == 1 or max(find_candidates(answers[0], options)) >= 0:
            return answers
        parts = list(filter(None, _SEPARATOR_PATTERN.split(unicodedata.normalize("NFKC", answers[0]))))
        if len(parts) == 1 and parts[0].isupper():
            parts = list(parts[0])
        # Numbers in plain text, such as "1.2" or "1,3", are more likely a value than indices.
        is_list = answers[0][0] == "[" and "." not in answers[0]
        is_selection = all(parse_letter(part) >= 0 or (is_list and part.isdecimal()) for part in parts)
        is_selection &= len(set(parts)) == len(parts) > 1
        if not is_selection or any(max(find_candidates(part, options)) < 0 for part in parts):
            return answers
    else:
        parts = list(dict.fromkeys(answers))
        if 1 < len(parts) < len(answers):
            raise RowError(f"a choice question must have one answer or distinct ones, not {format_value(answers)}")
        indices = {find_candidates(part, options)[_MIXED_ENCODING] for part in parts}
        if len(indices) == 1 and -1 not in indices:  # a letter and its text
            return parts[:1]
    if len(parts) == len(options) > 2 and all(len(part) == 1 for part in parts) and parts != sorted(parts):
        raise RowError(f"the answer {format_value(''.join(parts))} orders the options; give it without options")
    return parts


def parse_letter(answer: str) -> int:
    """Return the option index of an answer such as B, b, (B) or B., or else -1."""
    match = _LETTER_PATTERN.fullmatch(unicodedata.normalize("NFKC", answer))
    return LETTERS.index(match[1].upper()) if match and not match[2] else -1


def find_candidates(answer: str, options: Sequence[str]) -> CandidateIndices:
    candidates = _LETTER_CANDIDATES.get(answer)
    if candidates and candidates[0] < len(options) and options[candidates[0]] and answer not in options:
        return candidates

    def check_index(index: int) -> int:
        return index if 0 <= index < len(options) and options[index] else -1

    letter_index = check_index(parse_letter(answer))
    match = _LETTER_PATTERN.fullmatch(answer)
    if match and match[2]:  # "B. iris"
        index = check_index(LETTERS.index(match[1].upper()))
        letter_index = index if options[index].casefold() == match[2].casefold() else -1
    number = int(float(answer)) if re.fullmatch(r"\d{1,2}(\.0+)?", answer) else -1
    indices = [index for index, option in enumerate(options) if option == answer]
    indices = indices or [index for index, option in enumerate(options) if option.casefold() == answer.casefold()]
    text_index = indices[0] if indices else -1
    is_consistent = -1 in (letter_index, text_index) or letter_index == text_index
    mixed_index = max(letter_index, text_index) if is_consistent else -1
    return letter_index, check_index(number), check_index(number - 1), text_index, mixed_index


class EncodingDetector:
    """Infers from all answers of a file how they refer to options. An encoding is an index into CandidateIndices."""

    def __init__(self) -> None:
        self.counts: Counter[CandidateIndices] = Counter()
        self._examples: dict[CandidateIndices, tuple[int, str]] = {}  # the first row and answer

    def add_answer(self, row: int, answer: str, candidates: CandidateIndices) -> None:
        self._examples.setdefault(candidates, (row, answer))
        self.counts[candidates] += 1

    def select_encoding(self, path: Path, answer_as: str | None, native: bool) -> int:
        """Return `answer_as`, or else the encoding that fits the most answers. Raise InputError if tied ones differ."""
        if answer_as in ANSWER_ENCODINGS:
            return ANSWER_ENCODINGS.index(answer_as)
        if native and all(candidates[0] >= 0 or max(candidates) < 0 for candidates in self.counts):
            return 0  # in the native format, a letter takes precedence over an option with that text
        match_counts = [
            sum(count for candidates, count in self.counts.items() if candidates[encoding] >= 0)
            for encoding in range(_MIXED_ENCODING + 1)
        ]
        encodings = [encoding for encoding, count in enumerate(match_counts) if count == max(match_counts)]
        for candidates, (row, answer) in self._examples.items():
            if len({candidates[encoding] for encoding in encodings} - {-1}) > 1:
                choices = " or ".join(
                    f"{_DESCRIPTIONS[encoding]} (--answer-as {name})"
                    for encoding, name in enumerate(ANSWER_ENCODINGS)
                    if encoding in encodings
                )
                message = f"the answer {format_value(answer)} could be {choices}; pass one of these flags"
                raise InputError.from_location(path, row, message)
        return encodings[0]


def get_gold_index(answer: str, candidates: CandidateIndices, encoding: int) -> int:
    if candidates[encoding] < 0:
        detail = f" as {_DESCRIPTIONS[encoding]}" if max(candidates) >= 0 else ""
        message = f"the answer {format_value(answer)} names none of the options{detail}"
        raise RowError(message, code="gold_not_in_options")
    return candidates[encoding]
