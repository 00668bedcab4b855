"""Find the numbers and whole expressions in prose, and select the one that a sentence gives as its answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from eyechart.scoring.extraction.question_cues import QuestionCues, collect_word_keys
from eyechart.scoring.values.expressions import FUNCTION_PATTERN
from eyechart.scoring.values.notation import SUPERSCRIPTS, VULGAR_FRACTIONS
from eyechart.scoring.values.numbers import NUMBER_WORDS_PATTERN, SCALE_PATTERN
from eyechart.scoring.values.units import CURRENCY_PATTERN, parse_unit

_ATOM = (
    rf"(?:\d+(?:(?:[.,:٫]|\{{,\}})\d+| \d{{3}}(?!\d))*(?: \d+/\d+)?(?:[eE][-+]?\d+)?|\.\d+"
    rf"|{CURRENCY_PATTERN} ?(?=[-\d.])"
    rf"|\\(?:text|mathrm) ?\{{[^{{}}]{{0,40}}\}}| ?\\[A-Za-z]+(?: (?=[\d\\{{(]|[a-z]\b))?|\\[%$,]"
    rf"|(?<![A-Za-z])(?:{FUNCTION_PATTERN}|pi|[A-Za-z])(?![A-Za-z']|\.[a-z])|(?<=\d)[a-z]{{2}}(?= ?[-+=^] ?)"
    rf"|[({{√∛]-?|[)}}α-ω∞%°_|{SUPERSCRIPTS}{VULGAR_FRACTIONS}]|(?<=\d) (?:[π√%°{VULGAR_FRACTIONS}]|pi\b))"
)
_OPERATOR = r"(?: {0,3}[-+*/^=×·÷±≈<>≤≥≠] {0,3}-?|(?<=\d) x (?=\d))"
_MATH = re.compile(
    r"(?<![\\\w])\$\$?(?=\S)(?P<dollars>[^$\n]{1,300})(?<=[^\s(])\$\$?(?!\d)|\\[(\[](?P<brackets>[^\n]{1,300}?)\\[)\]]"
    rf"|(?<![A-Za-z\d_])(?<![A-Za-z]-)(?:(?:(?<![\w)])[-+±]|(?i:minus |negative |负))?(?! ){_ATOM}"
    rf"(?:{_OPERATOR}?{_ATOM}){{0,200}}+(?: ?{SCALE_PATTERN})?)(?![A-Za-z]{{2}}(?<!\d..))"
    rf"|(?P<words>(?i:{NUMBER_WORDS_PATTERN}))"
)
_NUMERIC = re.compile(rf"[\dπ∞{VULGAR_FRACTIONS}]|\\(?:pi|infty)|\w ?= ?\S")
_UNIT_WORD = re.compile(r" ?(?:[^\s,;:!?()*\"$.]|\.(?=\w))+")
# What changes the value of the number before it.
_SUFFIX = re.compile(
    r"[A-Za-z]+|\+|[₀-₉]+|' ?\d+(?:\"|'')?| in \d{1,3}\b(?! [a-z])| (?:mod|modulo|choose) \d+"
    r"|-(?!\S)|\.\\\S+| ?[+×÷^] ?[A-Za-z]\w*| \([a-z] ?[-+][^()]*\)"
    r"| (?:and a half|squared|cubed|factorial|or (?:more|less|fewer)|halves|thirds|quarters|[a-z]+ths|[KMB])\b"
    rf"| (?:(?:to the power|times (?:pi|the|[a-z])\b|(?:{FUNCTION_PATTERN})(?![a-z]))[^.,;]*"
    r"|[b-z]\b(?!\.\w)[^\s.,;]*|[xyz]{2}\b)"
)
_BOUND = re.compile(
    r"(?:(?:more|less|fewer|greater|larger|smaller) than (?:or equal to )?|超过|至少|至多|不到|[大小多少]于|"
    r"\b(?:over|under|at least|at most|up to) |[<>≤≥] ?"
    r"|(?:square |cube )?root of |\b(?:twice|half of|exceeds|in excess of|log|ln|sin|cos|tan) "
    r"|(?<=\b(?:is|be) )(?:above|below) )$",
    re.I,
)
_YEAR_BOUND = re.compile(r"\b(?:before|after|prior to|(?:earlier|later) than) $", re.I)
_ARITHMETIC = re.compile(r"[^A-Za-z=]*\d[^A-Za-z=]*=")
_RANGE_GAP = re.compile(
    r" ?(?:,|,? and|,? or|to|through|over|out of|plus|minus|times|divided by"
    r"|,? (?:or )?(?:maybe|perhaps|possibly)|~|或者?|到|至|和|、) ?"
)
_LABEL = re.compile(r"(?:step|case|figure|fig\.|table|option|image|no\.) ?$|<image ?$", re.I)
_IDIOM = re.compile(
    r"one (?:of|another)\b|(?:(?<=this |that |each )|(?<=the |any )|(?<=no ))one|一[张种些共定样般下起]", re.I
)
_LINK = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gives?(?: us)?|get|total of|leaves|leaving|so)|[=≈:是为有共])"
    r"[ :]*(?:(?:about|approximately|around|roughly|nearly|exactly|only|just|therefore|still|now|a total of) +)?$",
    re.I,
)


class MathSpan(NamedTuple):
    start: int
    end: int


def find_math_spans(text: str) -> list[MathSpan]:
    """Return each number or expression with its unit. A range, a list or a bound such as "over 5" is one span."""
    spans: list[MathSpan] = []
    for start, end in _find_expressions(text):
        if spans and start < spans[-1].end:
            continue  # the exponent of a unit
        end = _find_unit_end(text, end)
        if text.startswith(" below zero", end):
            end += len(" below zero")
        bound = _BOUND.search(text, max(0, start - 26), start)
        if not bound and end - start == 4 and text[start:end].isdecimal():
            bound = _YEAR_BOUND.search(text, max(0, start - 16), start)
        if bound:
            start = bound.start()
        if spans and text[spans[-1].end : start] == " " and _is_compound(text, spans[-1].end, start, end):
            start = spans.pop().start
        is_equation = "=" in text[start:end]
        if spans and _RANGE_GAP.fullmatch(text, spans[-1].end, start):
            previous = text[max(spans[-1].start, spans[-1].end - 200) : spans[-1].end]
            is_clause = text.startswith((" of ", " is ", " are "), end) or re.fullmatch(r"(?:19|20)\d\d", previous)
            is_comma = text[spans[-1].end] == ","
            is_next_step = is_equation and _ARITHMETIC.match(previous)
            if not (is_comma and (is_clause or is_next_step or is_equation != ("=" in previous))):
                start = spans.pop().start
        spans.append(MathSpan(start, end))
    return spans


def _is_compound(text: str, previous_end: int, start: int, end: int) -> bool:
    """Whether the span continues the quantity before it in a smaller unit, as in "2 hours 30 minutes"."""
    names = (re.search(r"[A-Za-z]*$", text[max(0, offset - 15) : offset]) for offset in (previous_end, end))
    major, minor = (parse_unit(name[0]) if name else None for name in names)
    if major == parse_unit("feet") and text[start:end].isdecimal():
        return True  # "5 feet 10"
    return bool(major and minor and major.dimension == minor.dimension and major.factor > minor.factor)


def _find_expressions(text: str) -> Iterator[tuple[int, int]]:
    for match in _MATH.finditer(text):
        start, end = match.span()
        if match["words"]:
            if not _IDIOM.match(text, start) and not re.match(r"-[a-z]", text[end : end + 2]):
                yield start, end
        elif match.lastgroup:
            start, end = match.span(match.lastgroup)
            if _NUMERIC.search(match[0]) or re.search(r"[-+^\\]", match[match.lastgroup]):
                yield start, end
        elif _NUMERIC.search(match[0]) and not _LABEL.search(text, max(0, start - 8), start):
            is_item_number = text[start - 1 : start] in ("", "\n") and re.match(r"\d+[.)] \S", text[start : start + 6])
            if not is_item_number:
                yield _balance_brackets(text, start, end)


def _balance_brackets(text: str, start: int, end: int) -> tuple[int, int]:
    """Leave out the brackets that belong to the prose, or extend the span to the end of a tuple."""
    opening = start - 1 if text[start - 1 : start] == "[" else start
    if text[opening] in "([" and (closing := re.match(r"(?:, ?-?[\d./]+)+[)\]]", text[end : end + 60])):
        return opening, end + closing.end()
    while text[start] == "(" and text.count("(", start, end) > text.count(")", start, end):
        start += 1
    while text[end - 1] in ")}" and sum(map(text[start:end].count, ")}")) > sum(map(text[start:end].count, "({")):
        end -= 1
    return start, end


def _find_unit_end(text: str, end: int) -> int:
    offset = unit_end = end + len(text[end : end + 2]) - len(text[end : end + 2].lstrip("$"))
    unit_start = offset - 1 if text[end - 1] == "°" else offset
    for _ in range(4):
        word = _UNIT_WORD.match(text, offset, offset + 30)
        if not word:
            break
        offset = word.end()
        unit_text = text[unit_start:offset].strip().replace("²", "^2").replace("³", "^3")
        is_preposition = unit_text == "in" and re.match(r" \S", text[offset : offset + 2])
        if not is_preposition and parse_unit(unit_text):
            end = offset
        elif end != offset and not re.search(r"(?:square|cubic|sq|per|degrees?)$", unit_text):
            break
    if end <= unit_end and (suffix := _SUFFIX.match(text, end, end + 30)):
        return suffix.end()
    return end


def select_math_span(text: str, spans: list[MathSpan], cues: QuestionCues) -> MathSpan | None:
    """Return the span that the sentence `text` gives as its answer, or None if several are equally likely."""

    def compute_rank(span: MathSpan) -> tuple[bool, ...]:
        before = text[max(0, span.start - 40) : span.start].rstrip("$\\([")
        content = text[span.start : span.end]
        noun = re.match(r"\$? +([a-z]+(?: [a-z]+)?)", text[span.end : span.end + 40])
        is_linked = bool(_LINK.search(before))
        is_new = not collect_word_keys(content[:100]) <= cues.given_keys
        is_result = "=" in content or before.rstrip().endswith(("=", "≈"))
        is_counted = bool(noun and cues.counted_keys & collect_word_keys(noun[1]))
        is_circumstance = bool(re.search(r"\b(?:in|on|at|from|since|[A-Z][a-z]+) $", before))
        is_candidate = is_linked or is_new or is_result
        return is_candidate, is_result and is_new, is_counted, is_linked, is_new, not is_circumstance

    ranks = [compute_rank(span) for span in spans]
    best_rank = max(ranks, default=None)
    if best_rank is None or not best_rank[0]:
        return None
    best = [span for span, rank in zip(spans, ranks, strict=True) if rank == best_rank]
    is_unique = len({text[span.start : span.end] for span in best}) == 1
    return best[-1] if is_unique or best_rank[1] else None
