"""Detection of yes/no questions. An instruction is chosen for a group of questions, so that it leaks no gold."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal

from eyechart.benchmarks.table.prompts import has_yes_no_instruction
from eyechart.benchmarks.table.row_parser import ParsedRow
from eyechart.errors import InputError

_Form = Literal["polar", "alternative", "open", "unknown"]  # "Is it red?", "Is it red or blue?", "What is it?"
_Group = tuple[_Form, str, bool]  # the form, `question_type`, and whether the row names a `vocabulary`

_MIN_GROUP_SIZE = 5  # fewer golds do not show what a group of questions asks for
_MAX_SENTENCE_LENGTH = 400
_WORDS = dict.fromkeys(("yes", "true", "是", "是的"), "yes") | dict.fromkeys(("no", "false", "否", "不是"), "no")
_CODES = dict.fromkeys(("1", "1.0", "y", "t"), "yes") | dict.fromkeys(("0", "0.0", "n", "f"), "no")
_SENTENCE_END_PATTERN = re.compile(r"[.?!:;]\s|[\n。？]")
_AUXILIARY = r"(?:is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|should|may|might|must)(?:n.t)?\b"
_REQUEST = r"(?:read|transcribe|name|tell|give|identify|describe|count|write|list|say|state|find|extract|spell)\b"
_OPEN_PATTERN = re.compile(
    rf"^\W*(?:(?:can|could) you )?(?:please )?{_REQUEST}(?!.{{0,4}}\b(?:if|whether)\b)"
    r"|^\W*(?:[^,]{1,80}, )?(?:\w{2,4} )?(?:what|which|who|whom|whose|where|when|why|how|number of"
    r"|quel(?:le)?s?|combien|où|wie|welche[mnrs]?|wer|wo|qué|cuál|cuánt[ao]s|dónde|quién)\b(?![^,]*, "
    + _AUXILIARY
    + ")"
    r"|什么|哪|多少|几[个只张种]|谁"
)
_POLAR_PREFIXES = ("is ", "are ", "does ")  # a fast prefilter
_POLAR_PATTERN = re.compile(rf"(?:^\W*|, ){_AUXILIARY}|\bwhether\b|吗|是否|是不是|有没有")
_CODE_INSTRUCTION_PATTERN = re.compile(
    r"\b(?:answer|reply|respond|output|return)\b[^?]{0,40}\b[01]\b[^?]{1,40}\b[01]\b"
)


@lru_cache(maxsize=4096)
def _normalize_answer(answer: str) -> str:
    return unicodedata.normalize("NFKC", answer).rstrip(".。").lower()


def is_binary_answer(answer: str) -> bool:
    """Whether `answer` may stand for yes or no."""
    if len(answer) > len("false."):
        return False
    key = _normalize_answer(answer)
    return key in _WORDS or key in _CODES


def _detect_form(text: str) -> _Form:
    text = text.lower().replace("\xa0", " ")
    if " 0" in text and _CODE_INSTRUCTION_PATTERN.search(text):  # "Answer 1 for yes and 0 for no."
        return "open"
    if ("yes" in text or "是" in text) and has_yes_no_instruction(text):
        return "polar"
    if "true or false" in text:
        return "polar"
    if "<" in text:
        text = re.sub(r"<image[ _\d]{0,4}>", "", text)
    question = text.rpartition("?")[0] or text.rstrip("？。")
    for sentence in (_SENTENCE_END_PATTERN.split(question[-_MAX_SENTENCE_LENGTH:])[-1], text[:_MAX_SENTENCE_LENGTH]):
        if not sentence.startswith(_POLAR_PREFIXES) and _OPEN_PATTERN.search(sentence):
            return "open"
        if _POLAR_PATTERN.search(sentence):
            return "alternative" if " or " in sentence or "还是" in sentence else "polar"
    return "unknown"


class YesNoDetector:
    """Groups the graded `rows` without options by the form of their text, and decides from each group's golds.

    Raises InputError if golds such as 1 and 0 could be either numbers or yes and no.
    """

    def __init__(self, path: Path, rows: Iterable[ParsedRow], answer_as: str | None) -> None:
        self._answer_as = answer_as
        self._groups: dict[int, _Group] = {}  # by row number
        self._counts: defaultdict[_Group, Counter[str]] = defaultdict(Counter)  # golds by category
        unique_groups: dict[_Group, _Group] = {}
        examples: dict[_Group, ParsedRow] = {}
        for row in rows:
            if row.options or not row.answers:
                continue
            form = "polar" if answer_as == "yesno" else _detect_form(row.text)
            group = form, "" if form == "polar" else row.tags.get("question_type", ""), bool(row.vocabulary)
            self._groups[row.number] = unique_groups.setdefault(group, group)
            category = self._categorize_answer(row.answers[0])
            self._counts[group][category] += 1
            if category == "code":
                examples.setdefault(group, row)
        self._is_binary_file = all(counts.keys() <= {"word", "code"} for counts in self._counts.values())
        self._decisions = {group: self._decide_group(group) for group in self._counts}
        for group, row in examples.items():
            if group[0] in ("alternative", "unknown") and self._counts[group].total() > 1 and self._is_binary(group):
                message = f"the answer {row.answers[0]!r} could be yes or no (--answer-as yesno) or literal"
                raise InputError.from_location(
                    path, row.number, f"{message} (--answer-as text); pass one of these flags"
                )

    def parse_answers(self, row: ParsedRow) -> tuple[list[str], bool]:
        """Return the references as "yes" and "no" (none if it is no yes/no question), and whether to instruct so."""
        words, has_instruction = self._decisions[self._groups[row.number]]
        first_word = words.get(_normalize_answer(row.answers[0]))
        if first_word is None or len(row.answers) == 1:
            return [first_word] if first_word else [], has_instruction
        return [words.get(_normalize_answer(answer), answer) for answer in row.answers], has_instruction

    def _categorize_answer(self, answer: str) -> str:
        key = _normalize_answer(answer)
        if key in _WORDS:
            return "word"
        if key in _CODES and self._answer_as != "text":
            return "code"
        return "number" if key.isdecimal() else "text"

    def _is_binary(self, group: _Group) -> bool:
        counts = self._counts[group]
        if not counts.keys() <= {"word", "code"}:
            return False
        if group[0] == "polar" or counts.total() >= _MIN_GROUP_SIZE:
            return True
        return group[0] != "open" and self._is_binary_file

    def _decide_group(self, group: _Group) -> tuple[dict[str, str], bool]:
        """Return the golds that mean yes or no in `group`, and whether its instruction is to answer so."""
        counts = self._counts[group]
        if group[0] == "polar":
            has_codes = self._answer_as == "yesno" or (self._answer_as != "text" and not counts["number"])
            return _WORDS | _CODES if has_codes else _WORDS, self._is_binary(group)
        has_instruction = self._is_binary(group) and not counts["code"]
        is_yes_no = has_instruction or group[0] == "alternative"
        is_yes_no |= group[0] == "unknown" and counts["word"] >= _MIN_GROUP_SIZE
        return _WORDS if is_yes_no else {}, has_instruction
