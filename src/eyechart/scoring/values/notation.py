"""Convert LaTeX and Unicode mathematics to one plain notation."""

import re
import unicodedata
from functools import lru_cache

from eyechart.scoring.values.names import normalize_characters

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿˣ"
VULGAR_FRACTIONS = "¼-¾⅐-⅞"
_GREEK_NAMES = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|pi|rho|sigma|tau|phi|omega"
_COMMANDS = dict(zip(_GREEK_NAMES.split("|"), "αβγδεθλμπρστφω", strict=True))
_COMMANDS |= {"times": "×", "cdot": "·", "div": "÷", "pm": "±", "mp": "∓", "infty": "∞", "approx": "≈", "sqrt": "√"}
_COMMANDS |= {"le": "≤", "leq": "≤", "ge": "≥", "geq": "≥", "ne": "≠", "neq": "≠", "lt": "<", "gt": ">", "cup": "∪"}
_COMMANDS |= {"circ": "°", "degree": "°", "angle": "∠", "Omega": "Ω", "Delta": "Δ", "euro": "€", "pounds": "£"}
_COMMANDS |= {"dfrac": r"\frac", "tfrac": r"\frac", "left": "", "right": "", "displaystyle": "", "rm": "", "quad": " "}
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_ARGUMENT = r" ?(\{[^{}]*+\}|[^\s{}\\])"
_LATEX_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\[][()]|\\!", ""),
        (r"\\[,;: ]|(?<=[\d{}])~", " "),
        (r"\\([%$#&])", r"\1"),
        (r"\{,\}", ","),
        (rf"\\(?:boxed|fbox|mathbf|textbf|mathit|operatorname) ?{_BRACED}", r"\1"),
        (rf"\\(?:text(?:rm|it|normal)?|mathrm|mbox) ?{_BRACED}", r" \1"),
        (r"\^ ?(?:\{ ?° ?\}|°)", "°"),
        (rf"\\frac{_ARGUMENT}{_ARGUMENT}", r"\\frac{\1}{\2}"),
        (r"\{\{([^{}]*+)\}\}", r"{\1}"),
        (r"\\\{", "{"),
        (r"\\\}", "}"),
    ]
]


def _expand_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("⁄")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


@lru_cache(maxsize=1 << 14)
def normalize_notation(text: str) -> str:
    """Return `text` with ASCII digits, `^{...}` for superscripts, symbols for LaTeX commands and no math delimiters."""
    if not text.isascii():
        text = re.sub(f"[{SUPERSCRIPTS}]+", r"^{\g<0>}", text.replace("º", "°"))
        text = re.sub(f"[{VULGAR_FRACTIONS}]", _expand_fraction, text).replace("٫", ".").replace("٬", ",")
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
        text = unicodedata.normalize("NFKC", text).replace("⋅", "·")
    text = normalize_characters(text).strip()
    if text.count("$") - text.count(r"\$") > 1 and not re.fullmatch(r"[^$]*(?:\$ ?\d[^$]*)+", text):
        text = re.sub(r"(?<!\\)\$", "", text)
    if "\\" in text:
        text = re.sub(r"\\([A-Za-z]+)", lambda command: _COMMANDS.get(command[1], command[0]), text)
        for pattern, replacement in _LATEX_SUBSTITUTIONS * 2:  # twice, for nested commands
            text = pattern.sub(replacement, text)
    text = text.replace("{,}", ",").replace("<=", "≤").replace(">=", "≥").replace("!=", "≠")
    return " ".join(text.split()).removesuffix(".").rstrip()
