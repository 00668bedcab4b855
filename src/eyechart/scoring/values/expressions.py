"""Evaluate an expression numerically at fixed points, with lark's LALR parser and mpmath.

No text is executed, and nothing is simplified symbolically. The limits on length and magnitude bound time and memory.
"""

import re
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

Samples = tuple[Any, ...]  # an expression's mpmath value at each point

FUNCTION_PATTERN = r"(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|exp|ln|log|sqrt|abs"
_GRAMMAR = rf"""
?sum: product | sum "+" product -> add | sum "-" product -> subtract
?product: signed | product ("*" | "×" | "·") signed -> multiply | product ("/" | "÷") signed -> divide
    | product factor -> multiply
?signed: power | "-" signed -> negate | "+" signed
?power: factor | NUMBER -> number | NUMBER "^" exponent -> number_power | NUMBER "!" -> number_factorial
?factor: atom | atom "^" exponent -> power | atom "!" -> factorial
    | FUNCTION argument -> call | FUNCTION "^" exponent argument -> call_power | LOG_BASE argument -> logarithm
?argument: atom | NUMBER -> number
?exponent: argument | "-" argument -> negate
?atom: SYMBOL -> symbol | "(" sum ")" | "{{" sum "}}" | "[" sum "]" | "⟨" sum "⟩" -> absolute
    | "\\frac" "{{" sum "}}" "{{" sum "}}" -> divide | "√" argument -> square_root | ROOT argument -> root
FUNCTION.2: /\\?(?:{FUNCTION_PATTERN})/
LOG_BASE.3: /\\?log_(?:\d|\{{\d+\}})/
ROOT.3: /√\[\d\]/
NUMBER: /\d+(?:\.\d+)?|\.\d+/
SYMBOL: /[A-Za-zα-ωΔ](?:_(?:\w|\{{\w+\}}))?/
%ignore " "
"""
_MAX_LENGTH = 200
_MAX_MAGNITUDE_BITS = 1024  # of every intermediate value
_PRECISION_BITS = 4 * _MAX_MAGNITUDE_BITS
_POINT_SIGNS = ((1, 1), (-1, 1), (1, -1), (-1, -1))  # of the variables with even and odd code points
_LOCK = threading.Lock()  # mpmath changes its context's precision during a call
# "sin 2x" and "1/2x" have two readings.
_AMBIGUOUS = re.compile(rf"(?:{FUNCTION_PATTERN}) ?(?:[\d.]+ ?[a-zα-ω]|[a-zα-ω]{{2}})|/ ?[\d.]+[a-zα-ω]")


@cache
def _load_libraries() -> tuple[Any, Any]:
    import lark
    import mpmath

    context = mpmath.MPContext()
    context.prec = _PRECISION_BITS
    return lark.Lark(_GRAMMAR, start="sum", parser="lalr"), context


@lru_cache(maxsize=4096)
def evaluate_expression(text: str) -> Samples | None:
    """Return the values of `text`, which is in plain notation, or None if it is invalid or exceeds a limit."""
    if len(text) > _MAX_LENGTH or _AMBIGUOUS.search(text):
        return None
    from lark import LarkError

    text = re.sub(r"\|([^|]+)\|", r"⟨\1⟩", text.replace("**", "^").replace("pi", "π").replace("∛", "√[3]"))
    text = re.sub(r"(?<![\d.^])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", text)  # a mixed number
    text = re.sub(r"(?<![\d.])([\d.]+) ?°", r"(\1π/180)", text)
    with _LOCK:
        parser, context = _load_libraries()
        try:
            tree = parser.parse(text)
            return tuple(_Evaluator(context, index).evaluate_tree(tree) for index in range(len(_POINT_SIGNS)))
        except LarkError, ArithmeticError, ValueError, RecursionError:
            return None


def are_values_equal(left: Samples | Fraction, right: Samples | Fraction, factor: Fraction) -> bool:
    """Whether `left` times `factor` equals `right` at every point."""
    with _LOCK:
        _, context = _load_libraries()

        def convert_samples(value: Samples | Fraction) -> Sequence[Any]:
            if isinstance(value, Fraction):
                return [context.mpf(value.numerator) / value.denominator] * len(_POINT_SIGNS)
            return value

        columns = zip(convert_samples(left), convert_samples(right), convert_samples(factor), strict=True)
        differences = [first * scale - second for first, second, scale in columns]
        return all(context.mag(difference) < -2 * _MAX_MAGNITUDE_BITS for difference in differences)


def approximate_value(samples: Samples) -> float | None:
    """Return the value of a real constant, or None."""
    value = complex(samples[0])
    return value.real if not value.imag and len(set(samples)) == 1 else None


class _Evaluator:
    """Evaluates a parse tree at one point."""

    def __init__(self, context: Any, point_index: int) -> None:
        self._context = context
        self._point_index = point_index
        self._operations: dict[str, Callable[..., Any]] = {
            "add": context.fadd,
            "subtract": context.fsub,
            "multiply": context.fmul,
            "divide": context.fdiv,
            "negate": context.fneg,
            "absolute": abs,
            "square_root": context.sqrt,
            "number": context.mpf,
            "symbol": self._get_symbol_value,
            "power": self._compute_power,
            "number_power": lambda base, exponent: self._compute_power(context.mpf(base), exponent),
            "factorial": self._compute_factorial,
            "number_factorial": lambda value: self._compute_factorial(context.mpf(value)),
            "root": lambda token, value: context.root(value, int(token[2])),
            "logarithm": lambda token, value: context.log(value, int(token.partition("_")[2].strip("{}"))),
            "call": self._call_function,
            "call_power": self._call_function_power,
        }

    def evaluate_tree(self, tree: Any) -> Any:
        arguments = [str(child) if isinstance(child, str) else self.evaluate_tree(child) for child in tree.children]
        return self._validate_magnitude(self._operations[tree.data](*arguments))

    def _validate_magnitude(self, value: Any) -> Any:
        magnitude = self._context.mag(value)
        if not value or -_PRECISION_BITS - 64 < magnitude < -3 * _MAX_MAGNITUDE_BITS:
            return self._context.zero  # a rounding error, as in sin(π)
        if not abs(magnitude) < _MAX_MAGNITUDE_BITS:
            raise OverflowError
        return value

    def _get_symbol_value(self, name: str) -> Any:
        constants = {"π": self._context.pi, "e": self._context.e, "i": self._context.j}
        if name in constants:
            return +constants[name]
        code = int.from_bytes(re.sub("[{}]", "", name).encode()[:8])
        sign = _POINT_SIGNS[self._point_index][code % 2]
        # Pseudo-random, so that no simple relation holds between the variables.
        return sign * (1 + self._context.mpf(pow(code + 977 * self._point_index, 65537, 2**61 - 1)) / 2**59)

    def _compute_power(self, base: Any, exponent: Any) -> Any:
        if abs(exponent) > _MAX_MAGNITUDE_BITS:
            raise OverflowError
        power = self._context.power(base, exponent)
        if power and not abs(self._context.mag(power)) < _MAX_MAGNITUDE_BITS:
            raise OverflowError
        return power

    def _compute_factorial(self, value: Any) -> Any:
        if not self._context.isint(value) or abs(value) > 170:
            raise OverflowError
        return self._context.factorial(value)

    def _call_function(self, name: str, value: Any) -> Any:
        name = name.removeprefix("\\").replace("arc", "a")
        if name not in ("sqrt", "abs", "ln", "log") and abs(value) > _MAX_MAGNITUDE_BITS / 2:
            raise OverflowError
        return getattr(self._context, {"abs": "fabs", "log": "log10"}.get(name, name))(value)

    def _call_function_power(self, name: str, exponent: Any, value: Any) -> Any:
        if exponent == -1 and name.endswith(("sin", "cos", "tan")) and "arc" not in name:
            return self._call_function("arc" + name[-3:], value)
        return self._compute_power(self._call_function(name, value), exponent)
