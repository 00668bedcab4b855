"""Match options that are formulas, for which every sign and symbol counts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase

from eyechart.scoring.extraction.mapped_text import MappedText
from eyechart.scoring.extraction.mention_ranking import Mention
from eyechart.scoring.extraction.preprocessing import (
    UNREADABLE,
    AnswerRegion,
    Extraction,
    convert_to_prose,
    find_statements,
)
from eyechart.scoring.values import is_same_value

_FORMULA = re.compile(
    r"\\(?!text|math|circ)[a-zA-Z]|[√π∞=²³⁰-⁹]|\^(?!\{?\\circ)|(?:^|[($])-[a-z]\b|\d ?[+×] ?\d|\d ?: \d"
)
_LAYOUT = re.compile(r"[ $~]|displaystyle|(?:left|right)(?=[][()|])|°|[√π×·]")
_GROUP = re.compile(r"\{(\w{1,9})\}|(?<=sqrt)\((\w{1,9})\)")
_SYMBOL_NAMES = {"√": "sqrt", "π": "pi", "×": "times", "·": "cdot"}
_MATHEMATICS = re.compile(r"[\d=√π^]|\bpi\b")
_MAX_VALUE_LENGTH = 80
_OPERATOR = r"(?:[/×·÷^]|times\b|cdot\b|div\b|pm\b|±)"
_OPERAND = r"(?:[\d(√π]|sqrt|pi\b|frac|(?!a [a-z])[a-z]\b)"
_OPERATOR_BEFORE = re.compile(
    rf"(?:(?:sqrt|√|frac|{_OPERATOR}|\b(?:sin|cos|tan|log|ln)|[\d)}}π] \*|(?:[\d)}}π]|\bpi|\b[a-z]) ?\+"
    r"|(?:[\d)}π]|\bpi|\b[a-z]) -) ?[{(]?|[\d}]|\}\{|(?<![a-zA-Z]{2})-)\Z"
)
_OPERATOR_AFTER = re.compile(
    rf" ?(?:sqrt|√|pi\b|π|frac|\^|(?:{_OPERATOR}|[+-]|(?<= )\*) ?{_OPERAND}|\d+/\d)|\}}\{{|\.?\d"
)


def is_formula(option: str) -> bool:
    return bool(_FORMULA.search(option))


def find_formulas(text: str, formulas: Mapping[str, str]) -> Iterator[Mention]:
    """Yield the occurrences in `text` of `formulas`, which maps letters to options. The longest match wins."""
    letters_by_key: dict[str, set[str | None]] = {}
    for letter, formula in formulas.items():
        if key := _normalize_formula(formula):
            letters_by_key.setdefault(key, set()).add(letter)
    if not letters_by_key:
        return
    compact = _remove_layout(text)
    for match in re.finditer("|".join(map(re.escape, sorted(letters_by_key, key=len, reverse=True))), compact.text):
        start, end = compact.get_source_span(*match.span())
        if not (text[start - 1 : start].isalnum() and text[start - 1].isascii()) and not text[end : end + 1].isalpha():
            yield Mention(set(letters_by_key[match[0]]), start, end)


def match_option_value(region: AnswerRegion, options: Sequence[str], prompt: str) -> Extraction:
    """Return the only option whose value the reply states in another notation, such as "0.5" for "1/2"."""
    text = region.content.text
    statements = find_statements(text)
    statements = [statement for statement in statements if statement.rule == "boxed"] or statements
    spans = {text[start:end]: (start, end) for start, end, _ in statements} or {text: (0, len(text))}
    value, span = spans.popitem()
    if spans or region.is_truncated or len(value) > _MAX_VALUE_LENGTH or not _MATHEMATICS.search(value):
        return UNREADABLE
    letters = [
        letter
        for letter, option in zip(ascii_uppercase, options, strict=False)
        if _MATHEMATICS.search(option) and is_same_value(value.removesuffix("."), option, prompt)
    ]
    return Extraction(letters[0], region.content.get_source_span(*span), "value") if len(letters) == 1 else UNREADABLE


def is_operand(text: str, mention: Mention) -> bool:
    """Whether the mention is part of a larger expression, as 2 is of "3√2" and "2 + x"."""
    if not _MATHEMATICS.search(text, mention.start, mention.end):
        return False
    before = text[max(0, mention.start - 12) : mention.start]
    return bool(_OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, mention.end))


@lru_cache(maxsize=4096)
def _normalize_formula(formula: str) -> str:
    return _remove_layout(convert_to_prose(formula)).text.removesuffix(".")


def _remove_layout(text: str) -> MappedText:
    compact = MappedText(text).substitute(_LAYOUT, lambda match: _SYMBOL_NAMES.get(match[0], ""))
    return compact.substitute(_GROUP, lambda group: group[1] or group[2])
