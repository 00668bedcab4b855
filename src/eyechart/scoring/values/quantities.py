"""Parse a number or an expression with its unit, and compare two of them."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from eyechart.scoring.values.expressions import (
    FUNCTION_PATTERN,
    Samples,
    approximate_value,
    are_values_equal,
    evaluate_expression,
)
from eyechart.scoring.values.numbers import SCALE_PATTERN, SCALES, parse_number
from eyechart.scoring.values.units import CURRENCY_PATTERN, Unit, parse_unit

_CURRENCY_PREFIX = re.compile(rf"([-+]?) ?({CURRENCY_PATTERN}) ?(.+)")
_UNIT_START = re.compile(r"(?<=[\d})π一-龥])(?=[^\d\s])| ")
_TIME = re.compile(r"(\d{1,2}):([0-5]\d)")
_OPERATOR = re.compile(rf"[-+*/^×·÷√∛π|!\\]|\d ?[a-zα-ω(]|\b(?:pi|{FUNCTION_PATTERN})\b")
_KNOWN_WORD = re.compile(rf"\\frac|pi|{FUNCTION_PATTERN}")
# Words, model names, ranges, dates, dimensions, ordinals and codes, which have no value as expressions.
_NOT_MATHEMATICS = re.compile(
    r"[A-Za-z]{4}|[A-Za-z]{2} [A-Za-z]|[A-Za-z] [A-Za-z]{2}|[A-Za-z]\d|(?<![\d.])0\d|\d(?:st|nd|rd|th)\b"
    r"|^[\d.]+(?: ?[-×x] ?[\d.]+)+$|^\d+/\d+/\d+$|^[A-Z/]+ ?- ?\d+[A-Z/]*$"
    r"|^[A-Za-z]-[A-Za-z]{2,}|^[A-Z]+(?:[-/][A-Z]+)+$"
    r"|^[A-Za-z]{2,}[-/!]|^\d+[A-Z]+$"
)
_PROMPT_UNIT = re.compile(r"(?:\bin |\bhow many |\bunit: ?)((?:square |cubic )?[^\s,.?()]+(?: per \w+)?)", re.I)
_MAX_LENGTH = 400


class Quantity(NamedTuple):
    magnitude: Fraction | Samples
    unit: Unit | None = None
    is_time: bool = False  # the magnitude is a clock time, in minutes
    has_scale: bool = False  # as in "3 million"


@lru_cache(maxsize=1 << 14)
def parse_quantity(text: str) -> Quantity | None:
    """Return the quantity that all of `text`, which is in plain notation, denotes, or None."""
    if len(text) > _MAX_LENGTH:
        return None
    if (number := parse_number(text)) is not None:
        return Quantity(number, has_scale=bool(re.search(SCALE_PATTERN, text)))
    if currency := _CURRENCY_PREFIX.fullmatch(text):
        amount = parse_quantity(currency[1] + currency[3])
        unit = parse_unit(currency[2])
        return amount._replace(unit=unit) if amount and amount.unit in (None, unit) else None
    for boundary in _UNIT_START.finditer(text, max(1, len(text) - 40)):
        unit_text = text[boundary.end() :]
        unit = parse_unit(unit_text[1:-1] if unit_text.startswith("{") else unit_text)
        if unit and (quantity := _parse_magnitude(text[: boundary.start()].rstrip())):
            return quantity._replace(unit=unit)
    return _parse_magnitude(text)


def _parse_magnitude(text: str) -> Quantity | None:
    if (number := parse_number(text)) is not None:
        return Quantity(number, has_scale=bool(re.search(SCALE_PATTERN, text)))
    if time := _TIME.fullmatch(text):
        return Quantity(Fraction(60 * int(time[1]) + int(time[2])), is_time=True)
    if not _OPERATOR.search(text) or _NOT_MATHEMATICS.search(_KNOWN_WORD.sub("§", text)):
        return None
    samples = evaluate_expression(text)
    return Quantity(samples) if samples else None


def are_quantities_equal(answer: Quantity, gold: Quantity, prompt: str = "") -> bool:
    """Whether the values are equal. A missing unit is the one that `prompt` asks for, or else the other value's."""
    if answer.is_time != gold.is_time:
        return False
    factors = [Fraction(1)]
    if answer.unit and gold.unit:
        if answer.unit.dimension != gold.unit.dimension:
            is_temperature = {answer.unit.dimension, gold.unit.dimension} - {"celsius", "fahrenheit"} == {"angle"}
            return is_temperature and answer.magnitude == gold.magnitude  # "20 degrees" for 20 °C
        factors = [answer.unit.factor / gold.unit.factor]
    elif unit := answer.unit or gold.unit:
        if unit.dimension == "ratio":
            is_proportion = re.search(r"\b(?:probability|fraction|decimal)\b", prompt) and not re.search(
                "percent|%", prompt
            )
            factors = [unit.factor] if is_proportion else [Fraction(1), unit.factor]
        elif requested_factor := _find_requested_factor(prompt, unit.dimension):
            factors = [unit.factor / requested_factor]
        factors = factors if answer.unit else [1 / factor for factor in factors]
    if answer.has_scale and (scale := re.search(rf"\b(?:in|how many) ({SCALE_PATTERN})", prompt, re.I)):
        factors.append(factors[0] / SCALES[scale[1].lower().removesuffix("s")])
    if isinstance(answer.magnitude, Fraction) and isinstance(gold.magnitude, Fraction):
        return any(answer.magnitude * factor == gold.magnitude for factor in factors)
    return any(are_values_equal(answer.magnitude, gold.magnitude, factor) for factor in factors)


def _find_requested_factor(prompt: str, dimension: str) -> Fraction | None:
    units = map(parse_unit, _PROMPT_UNIT.findall(prompt))
    factors = {unit.factor for unit in units if unit and unit.dimension == dimension}
    return factors.pop() if len(factors) == 1 else None


def is_rounded_value(decimal: str, exact: str) -> bool:
    """Whether `decimal`, such as "0.33", is `exact`, such as "1/3", rounded. Both are in plain notation."""
    match = re.match(r"-?\d*\.(\d{1,15})(?!\d)", decimal)
    quantity = parse_quantity(exact) if match else None
    if not match or not quantity:
        return False
    magnitude = quantity.magnitude
    value = magnitude if isinstance(magnitude, Fraction) else approximate_value(magnitude)
    return value is not None and abs(Fraction(value) - Fraction(match[0])) <= Fraction(1, 2 * 10 ** len(match[1]))
