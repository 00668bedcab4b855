"""Parse exact rational numbers: digits, fractions, scientific notation and number words."""

import re
from fractions import Fraction

from eyechart.scoring.values.names import NUMBER_VALUES, tokenize_words

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12, "千": 10**3, "万": 10**4, "亿": 10**8, "万亿": 10**12}
_DENOMINATORS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7}
_DENOMINATORS |= {"eighth": 8, "ninth": 9, "tenth": 10}
SCALE_PATTERN = rf"(?:{'|'.join(sorted(SCALES, key=len, reverse=True))})s?(?![a-z])"
_WORD = rf"(?:{'|'.join(word for word in NUMBER_VALUES if word.isascii() and word not in SCALES)})\b"
_DENOMINATOR = rf"(?:{'|'.join(_DENOMINATORS)})s?\b"
NUMBER_WORDS_PATTERN = (
    rf"(?:\b(?:minus |negative )?(?:{_WORD}|half\b|a(?= {SCALE_PATTERN}))"
    rf"(?:[ -](?:{_WORD}|{SCALE_PATTERN}|{_DENOMINATOR}|point(?= {_WORD})"
    rf"|and a half|(?<=[dn] )and(?= {_WORD}))){{0,20}}"
    r"|负?[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,15})"
)
_INTEGER = r"(?:[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)|[1-9]\d*|0)"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]|minus |negative |负)? ?(?:"
    rf"(?P<decimal>{_DECIMAL})(?:(?:e| ?(?:[×x*·]) ?10\^)(?P<exponent>[-+]?\d{{1,3}}|[{{(][-+]?\d{{1,3}}[)}}]))?"
    rf"|(?:(?P<whole>\d+)(?: (?:and )?| ?(?=\\)))?(?P<latex>\\frac\{{)?(?P<numerator>-?{_DECIMAL})"
    rf"(?(latex)\}}\{{| ?/ ?)(?P<denominator>{_DECIMAL})(?(latex)\}})"
    rf")(?: ?(?P<scale>{SCALE_PATTERN}))?",
    re.I,
)
_NUMBER_WORDS = re.compile(NUMBER_WORDS_PATTERN, re.I)
_MAX_LENGTH = 400


def parse_number(text: str) -> Fraction | None:
    """Return the value of `text`, which is in plain notation, or None. A code such as "007" is not a number."""
    if len(text) > _MAX_LENGTH:
        return None
    match = _NUMBER.fullmatch(text)
    if not match:
        return _parse_number_words(text.lower()) if _NUMBER_WORDS.fullmatch(text) else None
    if match["decimal"]:
        value = _parse_decimal(match["decimal"]) * Fraction(10) ** int((match["exponent"] or "0").strip("{}()"))
    elif denominator := _parse_decimal(match["denominator"]):
        value = int(match["whole"] or 0) + _parse_decimal(match["numerator"]) / denominator
    else:
        return None
    value *= SCALES[match["scale"].lower().removesuffix("s")] if match["scale"] else 1
    return value if match["sign"] in (None, "+") else -value


def _parse_decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace(" ", ""))


def _parse_number_words(text: str) -> Fraction | None:
    unsigned = re.sub("^(?:minus |negative |负)", "", text)
    sign = 1 if unsigned == text else -1
    if not unsigned.isascii():
        parts = re.findall("([^万亿]+)([万亿]?)", unsigned)
        return Fraction(sign * sum(int(tokenize_words(part)[0].key) * SCALES.get(scale, 1) for part, scale in parts))
    total = pending = Fraction(0)
    decimal_factor = None
    for word in re.split("[ -]", unsigned.replace("and a half", "+").replace(" and ", " ")):
        stem = word.removesuffix("s")
        if word == "+":
            pending += Fraction(1, 2)
        elif word == "point":
            decimal_factor = Fraction(1, 10)
        elif stem in _DENOMINATORS:
            if pending >= _DENOMINATORS[stem] and word == stem:
                return None  # an ordinal, such as "twenty-third"
            pending = (pending or Fraction(1)) / _DENOMINATORS[stem]
        elif stem in ("hundred", "dozen"):
            pending = (pending or Fraction(1)) * SCALES[stem]
        elif stem in SCALES:
            total += (pending or 1) * SCALES[stem]
            pending = Fraction(0)
        elif decimal_factor:
            pending += NUMBER_VALUES.get(word, 0) * decimal_factor
            decimal_factor /= 10
        elif pending % (10 if NUMBER_VALUES.get(word, 0) < 10 else 100) or pending == 10:
            return None  # a sequence, such as "one two" or "seven eleven"
        else:
            pending += NUMBER_VALUES.get(word, 0)
    return sign * (total + pending)
