"""The text that a spreadsheet shows for a number under a number format (ECMA-376, 18.8.31), in English."""

import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

GENERAL = "General"
# The formats that a workbook names by id. Those that depend on the viewer's locale are written in ISO 8601 order.
BUILTIN_FORMATS = {
    **dict(enumerate(("0", "0.00", "#,##0", "#,##0.00", "$#,##0", "$#,##0", "$#,##0.00", "$#,##0.00"), start=1)),
    **dict(enumerate(("0%", "0.00%", "0.00E+00", "# ?/?", "# ??/??", "yyyy-mm-dd", "d-mmm-yy", "d-mmm"), start=9)),
    **dict(enumerate(("mmm-yy", "h:mm AM/PM", "h:mm:ss AM/PM", "h:mm", "h:mm:ss", "yyyy-mm-dd hh:mm"), start=17)),
    **dict.fromkeys((27, 28, 29, 30, 31, 36, 50, 51, 52, 53, 54, 57, 58), "yyyy-mm-dd"),
    **dict.fromkeys((32, 34, 55), "h:mm"),
    **dict.fromkeys((33, 35, 56), "h:mm:ss"),
    **dict(enumerate(("#,##0", "#,##0", "#,##0.00", "#,##0.00", "#,##0", "$#,##0", "#,##0.00", "$#,##0.00"), start=37)),
    **dict(enumerate(("mm:ss", "[h]:mm:ss", "mm:ss.0", "##0.0E+0"), start=45)),
}

_CONTEXT = Context(prec=1000, rounding=ROUND_HALF_UP)
_TOKEN_PATTERN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|(?<=[s\]])\.0+|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL
)
_DATE_TOKEN_PATTERN = re.compile(r"y+|m+|d+|h+|s+|\[(?:h+|m+|s+)\]", re.IGNORECASE)
_CONDITION_PATTERN = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_OPERATORS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_SECONDS_BY_UNIT = {"h": 3600, "m": 60, "s": 1}
_DIGIT_TOKENS = ("0", "#", "?")
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905


def format_number(value: str, code: str, epoch: datetime) -> str | None:
    """Return the text for a cell's stored `value` under the format `code`, or None to keep the parser's text.

    `epoch` is the date of the number 0.
    """
    try:
        if code == GENERAL:
            is_rounded_off = 0 < abs(float(value)) < 1e-3 and round(float(value), 9) != float(value)
            return f"{float(value):.6G}" if is_rounded_off else None
        number = Decimal(f"{float(value):.15g}")  # a spreadsheet's precision
        tokens, has_sign = _select_section(code, number)
        if any(map(_DATE_TOKEN_PATTERN.fullmatch, tokens)):
            return _format_date(number, tokens, epoch).strip() if number >= 0 else None
        text = " ".join(_format_magnitude(abs(number), tokens).split())
    except ValueError, ArithmeticError:
        return None
    if has_sign and re.search("[1-9]", text):
        return f"-{text}"
    return text or None  # a format that hides the value must not delete it


@lru_cache(maxsize=1024)
def _split_sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN_PATTERN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tokens for tokens in sections[:3] if "@" not in tokens] or [[GENERAL]]


def _select_section(code: str, number: Decimal) -> tuple[list[str], bool]:
    """Return the tokens of the section that applies to `number`, and whether a minus sign must be added."""
    sections = _split_sections(code)
    if _CONDITION_PATTERN.search(code):
        for tokens in sections:
            condition = _CONDITION_PATTERN.search("".join(tokens))
            if not condition or getattr(operator, _OPERATORS[condition[1]])(number, Decimal(condition[2])):
                return tokens, number < 0 and "-" not in map(_get_literal, tokens)
        return [GENERAL], number < 0
    if number < 0 and len(sections) > 1:
        # Without colors, a section such as `[Red]0` would lose the sign.
        return sections[1], not re.search("[-−(▲△]", "".join(map(_get_literal, sections[1])))
    return sections[2 if number == 0 and len(sections) > 2 else 0], number < 0


def _get_literal(token: str) -> str:
    if token.startswith("[$"):  # a currency symbol and a locale
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a color, a condition or padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _round_number(number: Decimal, decimal_count: int) -> Decimal:
    return number.quantize(Decimal(10) ** -decimal_count, context=_CONTEXT)


def _format_magnitude(number: Decimal, tokens: list[str]) -> str:
    number *= 100 ** tokens.count("%")
    digit_indices = [index for index, token in enumerate(tokens) if token in _DIGIT_TOKENS]
    if not digit_indices:
        return "".join(f"{number:.10G}" if token.lower() == "general" else _get_literal(token) for token in tokens)
    if "/" in tokens[digit_indices[0] : digit_indices[-1] + 2]:
        return _format_fraction(number, tokens, digit_indices[0])
    for index, token in enumerate(tokens):
        if token.upper() in ("E+", "E-"):
            return _format_scientific(number, tokens[:index], token, tokens[index + 1 :])
    for token in tokens[digit_indices[-1] + 1 :]:
        if token != ",":
            break
        number /= 1000
    return _format_decimal(number, tokens)


def _format_decimal(number: Decimal, tokens: list[str]) -> str:
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    integer_tokens, decimal_tokens = tokens[:point_index], tokens[point_index + 1 :]
    placeholders = "".join(token for token in decimal_tokens if token in _DIGIT_TOKENS)
    integer, _, decimals = f"{_round_number(number, len(placeholders)):f}".partition(".")
    decimals = decimals.rstrip("0").ljust(placeholders.rfind("0") + 1, "0")
    digits = iter(decimals)
    suffix = "".join(
        next(digits, "") if token in _DIGIT_TOKENS else _get_literal(token) for token in decimal_tokens if token != ","
    )
    return _format_integer(integer, integer_tokens) + ("." if decimals else "") + suffix


def _format_integer(digits: str, tokens: list[str]) -> str:
    """Fill the placeholders from the right. The first one takes all remaining digits."""
    indices = [index for index, token in enumerate(tokens) if token in _DIGIT_TOKENS]
    parts = ["" if token in (*_DIGIT_TOKENS, ",") else _get_literal(token) for token in tokens]
    digits = digits.lstrip("0").zfill(tokens.count("0"))
    if not indices:
        return "".join(parts) + digits
    if "," in tokens[indices[0] : indices[-1]]:
        digits = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", digits)
    else:
        for index in reversed(indices[1:]):
            digits, parts[index] = digits[:-1], digits[-1:]
    parts[indices[0]] = digits
    return "".join(parts)


def _format_scientific(number: Decimal, mantissa_tokens: list[str], marker: str, exponent_tokens: list[str]) -> str:
    integer_pattern, _, decimal_pattern = "".join(mantissa_tokens).partition(".")
    step = max(sum(map(integer_pattern.count, _DIGIT_TOKENS)), 1)
    exponent = number.adjusted() // step * step if number else 0
    if _round_number(number.scaleb(-exponent), len(decimal_pattern)) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].strip("-")
    mantissa = _format_decimal(number.scaleb(-exponent), mantissa_tokens)
    return mantissa + marker[0] + sign + _format_integer(str(abs(exponent)), exponent_tokens)


def _format_fraction(number: Decimal, tokens: list[str], start_index: int) -> str:
    pattern = "".join(map(_get_literal, tokens[start_index:]))
    match = re.fullmatch(r"([0#?,]+[ -]+)?[0#?]+ */ *(?:([1-9]\d*)|([0#?]+))(.*)", pattern, re.DOTALL)
    if not match:
        raise ValueError(f"unsupported fraction format {pattern!r}")
    denominator = int(match[2] or Fraction(number).limit_denominator(10 ** len(match[3]) - 1).denominator)
    numerator = int(_round_number(number * denominator, 0))
    integer_part, numerator = divmod(numerator, denominator) if match[1] else (0, numerator)
    text = f"{integer_part or ''} {numerator}/{denominator}".strip() if numerator else str(integer_part)
    return "".join(map(_get_literal, tokens[:start_index])) + text + match[4]


def _format_date(days: Decimal, tokens: list[str], epoch: datetime) -> str:
    keys = [token.lower() for token in tokens]
    decimal_count = max((len(key) - 1 for key in keys if key.startswith(".0")), default=0)
    seconds = _round_number(days * 86400, decimal_count)
    # The 1900 date system contains a 29 February 1900.
    time = epoch + timedelta(days=epoch.year == 1899 and days < 60, seconds=int(seconds))
    hour = (time.hour - 1) % 12 + 1 if "am/pm" in keys or "a/p" in keys else time.hour
    month, weekday = _MONTHS[time.month - 1], _WEEKDAYS[time.weekday()]
    texts = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": weekday[:3], "dddd": weekday}
    texts |= dict.fromkeys(("y", "yy"), f"{time.year % 100:02}") | dict.fromkeys(("yyy", "yyyy"), str(time.year))
    texts |= {"am/pm": "AM" if time.hour < 12 else "PM", "a/p": "A" if time.hour < 12 else "P"}
    texts["." + "0" * decimal_count] = "." + f"{seconds:f}".partition(".")[2]
    units = {index: key.lstrip("[")[0] for index, key in enumerate(keys) if _DATE_TOKEN_PATTERN.fullmatch(key)}
    sequence = f" {''.join(units.values())} "
    parts = [texts.get(key) or _get_literal(token) for key, token in zip(keys, tokens, strict=True)]
    for position, (index, unit) in enumerate(units.items(), start=1):
        if keys[index].startswith("["):  # elapsed time
            parts[index] = str(int(seconds) // _SECONDS_BY_UNIT[unit]).zfill(len(keys[index]) - 2)
        elif keys[index] not in texts:
            is_minute = sequence[position - 1] == "h" or sequence[position + 1] == "s"
            numbers = {"y": time.year, "m": time.minute if is_minute else time.month, "d": time.day, "h": hour}
            parts[index] = str(numbers.get(unit, time.second)).zfill(min(len(keys[index]), 2))
    return "".join(parts)
