"""Decide whether an answer has the value of a gold."""

import re
import unicodedata
from functools import lru_cache

from eyechart.scoring.values.dates import parse_date_or_time
from eyechart.scoring.values.names import normalize_name
from eyechart.scoring.values.notation import normalize_notation
from eyechart.scoring.values.quantities import are_quantities_equal, is_rounded_value, parse_quantity

_MAX_LENGTH = 2000  # a longer answer must equal the gold character by character
_MAX_RANGE_LENGTH = 60
_PLAIN_NAME = re.compile(r"[A-Za-z0-9]+(?:[ _'./-][A-Za-z0-9]+)*")
_LIST_SEPARATOR = re.compile(r",? (?:and|&|or(?= \w ?=)) |(?:[;、]|,(?!\d{3}\b)) ?(?![^()]*\))|(?<=[A-Z一-龥])和")
_ORDER_REQUEST = re.compile(
    r"\b(?:order|sort|rank|sequence|respectively|arrange|first|from \w+ to)|顺序|排序|依次", re.I
)
_RANGE = re.compile(r"(?:(?P<between>between )|from )?(\S*\d%?)(?(between) and |(?: to | ?- ?))(\S*\d[^\d=]*)", re.I)
_VARIABLE = re.compile(r"∠? ?[A-Za-zα-ω]{1,3}(?:_\S+|\([a-z]\))?")
# Signs and symbols that `normalize_name` drops. A hyphen counts as a sign or a suffix, not between two words.
_SYMBOL = re.compile(r"(?<![\w)] )(?<![\w).])-(?=[\w\\√(.$])|(?<=\b\w)-(?!\S)|(?<=\d)!|[$^%|‰°′]|[^\w\s\x00-\x7f]")
_LATIN_ACCENT = re.compile("(?<=[a-z])[\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327\u0328](?![\u0300-\u036f])")
_ACCENTED_WORD = re.compile("[a-z\u0300-\u036f]*[\u0300-\u036f][a-z\u0300-\u036f]*")


def is_same_value(answer: str, gold: str, prompt: str = "") -> bool:
    """Whether `answer` and `gold` denote the same number, expression, list or text.

    `prompt` supplies the unit of a bare number, whether a list is ordered, and whether accents are optional.
    """
    if len(answer) > _MAX_LENGTH or len(gold) > _MAX_LENGTH:
        return answer == gold
    if answer.isdecimal() and gold.isdecimal() and answer.isascii() and gold.isascii():
        return answer == gold
    if (answer_keys := _get_plain_keys(answer)) and (gold_keys := _get_plain_keys(gold)):
        return not answer_keys.isdisjoint(gold_keys)
    answer = normalize_notation(answer)
    gold = normalize_notation(gold)
    if not answer or answer == gold:
        return bool(answer)
    if (date_or_time := parse_date_or_time(gold)) and date_or_time == parse_date_or_time(answer):
        return True
    return any(is_same(answer, gold, prompt) for is_same in (_is_same_item, _is_same_list, _is_same_range))


def has_unit(text: str) -> bool:
    """Whether `text` is a quantity with a known unit or currency."""
    quantity = parse_quantity(normalize_notation(text))
    return bool(quantity and quantity.unit)


@lru_cache(maxsize=1 << 16)
def _get_plain_keys(text: str) -> frozenset[str] | None:
    """Return the keys of a name that has no symbol or accent, and is no list, quantity, date or range, or None."""
    is_plain = _PLAIN_NAME.fullmatch(text) and " and " not in text and not parse_quantity(text)
    if not is_plain or parse_date_or_time(text) or _match_range(text):
        return None
    return _compute_text_key(text)[0]


def _match_range(text: str) -> re.Match[str] | None:
    return _RANGE.fullmatch(text) if len(text) <= _MAX_RANGE_LENGTH else None


def _is_same_range(answer: str, gold: str, prompt: str) -> bool:
    """Whether both are ranges with equal bounds, as "40-50%" and "between 40% and 50%" are."""
    answer_range = _match_range(answer)
    gold_range = _match_range(gold)
    if not answer_range or not gold_range or not re.search(" (?:to|and) ", answer + gold):
        return False  # without a word, the hyphen may be a minus sign or part of a code
    return all(_is_same_item(answer_range[group], gold_range[group], prompt) for group in (2, 3))


def _is_same_item(answer: str, gold: str, prompt: str) -> bool:
    if re.search("[=≈]", answer + gold) and not _LIST_SEPARATOR.search(f"{answer}\n{gold}"):
        return _is_same_equation(re.split(" ?[=≈] ?", answer), re.split(" ?[=≈] ?", gold), prompt)
    answer_quantity = parse_quantity(answer)
    gold_quantity = parse_quantity(gold)
    if answer_quantity and gold_quantity:
        if are_quantities_equal(answer_quantity, gold_quantity, prompt):
            return True
        is_symbolic = not (answer_quantity.unit or gold_quantity.unit)
        return is_symbolic and answer.lower() == gold.lower()
    if _split_brackets(answer)[0] and _split_brackets(gold)[0] and re.search(r"\d", gold):
        return False  # `_is_same_list` tells (0, 1) from [0, 1]
    return _is_same_text(answer, gold, prompt)


def _is_same_equation(answer_sides: list[str], gold_sides: list[str], prompt: str) -> bool:
    """Compare the results of two chains such as "x = 30 + 15 = 45", or two equations as a whole."""
    if len(gold_sides) == len(answer_sides) == 2:
        if all(_is_same_item(left, right, prompt) for left, right in zip(answer_sides, gold_sides, strict=True)):
            return True
        residual = parse_quantity("({})-({})".format(*answer_sides))
        if not residual or not isinstance(residual.magnitude, tuple) or len(set(residual.magnitude)) == 1:
            return False  # no variable
        gold_residuals = (parse_quantity("({})-({})".format(*sides)) for sides in (gold_sides, gold_sides[::-1]))
        return any(other and are_quantities_equal(residual, other) for other in gold_residuals)
    if len(gold_sides) > 1 and gold_sides[0]:
        is_same_subject = len(answer_sides) == 1 or _is_same_item(answer_sides[0], gold_sides[0], prompt)
        if not is_same_subject or not (len(answer_sides) > 1 or _VARIABLE.fullmatch(gold_sides[0])):
            return False
    results = answer_sides[-1:]
    if len(answer_sides) > 1 and is_rounded_value(answer_sides[-1], answer_sides[-2]):
        results.append(answer_sides[-2])
    return any(result and _is_same_item(result, gold_sides[-1], prompt) for result in results)


def _split_brackets(text: str) -> tuple[str, str]:
    """Return the brackets around a list, and its content."""
    if re.fullmatch(r"[(\[{][^()\[\]]*,.*[)\]}]", text):
        return text[0] + text[-1], text[1:-1].strip()
    return "", text


def _is_same_list(answer: str, gold: str, prompt: str) -> bool:
    answer_brackets, answer = _split_brackets(answer)
    gold_brackets, gold = _split_brackets(gold)
    answer_items = _split_items(answer, bool(answer_brackets))
    gold_items = _split_items(gold, bool(gold_brackets))
    if len(answer_items) > 1 and re.fullmatch("[A-Z]{2,}", gold):
        gold_items = list(gold)
    elif len(gold_items) > 1 and re.fullmatch("[A-Z]{2,}", answer):
        answer_items = list(answer)
    if len(answer_items) != len(gold_items) or not 1 < len(gold_items) <= 30:
        return False
    has_numbers = bool(re.search(r"\d", gold))
    if has_numbers and answer_brackets and gold_brackets and answer_brackets != gold_brackets:
        return False
    is_set = gold_brackets == "{}" or " and " in gold or "=" in gold or not (has_numbers or gold_brackets == "()")
    if not is_set or _ORDER_REQUEST.search(prompt):
        return all(_is_same_item(left, right, prompt) for left, right in zip(answer_items, gold_items, strict=True))
    for gold_item in gold_items:
        match = next((item for item in answer_items if _is_same_item(item, gold_item, prompt)), None)
        if match is None:
            return False
        answer_items.remove(match)
    return True


def _split_items(text: str, is_bracketed: bool) -> list[str]:
    items = text.split(",") if is_bracketed and ", " not in text else _LIST_SEPARATOR.split(text)
    return [item.strip(" '\"") for item in items]


def _is_same_text(answer: str, gold: str, prompt: str) -> bool:
    answer_keys, answer_symbols, answer_accents = _compute_text_key(answer)
    gold_keys, gold_symbols, gold_accents = _compute_text_key(gold)
    if answer_keys.isdisjoint(gold_keys) or answer_symbols != gold_symbols:
        return False
    if answer_accents == gold_accents:
        return True
    # English borrows "crème brûlée" with or without its accents. Elsewhere, and in a short word, they tell words apart.
    if (answer_accents and gold_accents) or _ACCENTED_WORD.search(unicodedata.normalize("NFD", prompt[:2000].lower())):
        return False
    words = [_LATIN_ACCENT.sub("", word) for word in answer_accents or gold_accents]
    return all(word.isascii() and len(word) > 3 for word in words)


@lru_cache(maxsize=1 << 16)
def _compute_text_key(text: str) -> tuple[frozenset[str], str, tuple[str, ...]]:
    """Return the keys of `text`, its symbols, and its Latin words with accents."""
    if re.search(r"[\\^√=<>≤≥]", text):  # mathematics without a value, in which every character counts
        return frozenset([text.replace(" ", "").lower()]), "", ()
    keys = frozenset({normalize_name(text), normalize_name(text.replace("'s ", "s"))})  # "coltsfoot" for "colt's foot"
    symbols = (symbol for symbol in _SYMBOL.findall(text) if symbol.isascii() or _is_significant(symbol))
    words = [] if text.isascii() else _ACCENTED_WORD.findall(unicodedata.normalize("NFD", text.lower()))
    return keys, "".join(symbols), tuple(word.removesuffix("s") for word in words)


def _is_significant(character: str) -> bool:
    return unicodedata.category(character)[0] in "SM" and character not in "®©" and character < "\U0001f300"
