"""Split text into words, and give all spellings of a name one key."""

import html
import re
import unicodedata
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

HAN = "\u3040-\u30ff\u3400-\u9fff"  # scripts written without spaces
MEASURE_WORDS = "只个条朵辆头匹张种座棵架把本件位块颗"
_ASCII_PUNCTUATION = str.maketrans(
    dict(zip("‘’“”「」《》【】−–‐‑⁄\r", '\'\'""""""[]----/ ', strict=True))
    | {"。": ". ", "，": ", ", "：": ": ", "—": " - ", "\u200b": "", "\ufeff": "", "\ufe0f": ""}
)
_ONES = "zero|one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
NUMBER_VALUES = (
    {word: value for value, word in enumerate(f"{_ONES}|{_TEENS}".split("|"))}
    | {word: 10 * value for value, word in enumerate(_TENS.split("|"), 2)}
    | {word: value for value, word in enumerate("零一二三四五六七八九十")}
    | {"两": 2, "hundred": 100, "百": 100, "thousand": 1000, "千": 1000}
)
_BELOW_100 = rf"(?:(?:{_TENS})[ -](?:{_ONES})|{_TENS}|{_TEENS}|{_ONES})(?![a-z])"
_MINUS = "(?:minus |negative |负)"
_LETTER = rf"[^\W\d_{HAN}]"
# The vowel signs and tone marks of South and Southeast Asian scripts, which `\w` does not match.
_MARKS = "".join(filter(lambda character: unicodedata.category(character)[0] == "M", map(chr, range(0x900, 0x1800))))
_TOKEN = re.compile(
    rf"(?P<digits>(?:(?<![^\W{HAN}])(?<![-.)])(?<!\d )(?:-|{_MINUS})?\.?)?"
    r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d+)(?:[.:/]\d+)*)"
    rf"|(?P<spelled>{_MINUS}?(?:{_BELOW_100}(?: (?:hundred|thousand)\b(?:(?: and)? {_BELOW_100})?){{0,3}}"
    r"|[零一二两三四五六七八九十百千]{1,8}))"
    rf"|(?P<article>(?<!/)(?:the|an?)(?= [\"*]*\w|-{_LETTER})(?! (?:and|or|is)\b))"
    rf"|{_LETTER}+(?:'{_LETTER}+)?[{_MARKS}]*(?:[+#]{{1,2}}(?![\w+#]))?|[{HAN}&+<>=≤≥≠×÷]",
    re.I,
)
_IRREGULAR_KEYS = {"&": "and", "grey": "gray", "men": "man", "women": "woman", "children": "child", "mice": "mouse"}
_IRREGULAR_KEYS |= {"geese": "goose", "leaves": "leaf", "wolves": "wolf", "knives": "knife", "irises": "iri"}
_IRREGULAR_KEYS |= {"cacti": "cactus", "glasses": "glasses", "shorts": "shorts", "news": "news"}
# Singular and plural reduce to one stem: "peaches" and "peach", but also "quiches" and "quiche".
_SUFFIX = re.compile(r"'s$|(?<=[^ao]us)es?$|(?:(?<=ss|sh|ch)|(?<=..[xo]))es?$|(?<=..[^su])s$|'")


class Token(NamedTuple):
    key: str  # the normalized form
    start: int
    end: int
    kind: str | None  # "digits", "spelled" (a number in words), "article" or None


def normalize_characters(text: str) -> str:
    """Unescape HTML entities, and convert full-width forms and typographic punctuation to ASCII."""
    if "&" in text:
        text = re.sub(r"&#?\w{2,7};", lambda entity: html.unescape(entity[0]), text)
    if text.isascii() and "\r" not in text:
        return text
    return unicodedata.normalize("NFKC", text.translate(_ASCII_PUNCTUATION))


def remove_marks(text: str) -> str:
    """Drop the marks that `normalize_name` keeps, so that words which differ only in them share a key."""
    if text.isascii():
        return text
    text = re.sub(
        f"[\u0300-\u036f{_MARKS}]", "\0", normalize_characters(text)
    )  # a delimiter, as any character outside `\w` is

    def remove_accents(letters: re.Match[str]) -> str:
        return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", letters[0]))

    return re.sub(r"(?:(?=\w)[\u0370-\u052f\u1f00-\u1fff])+", remove_accents, text)


def tokenize_words(text: str) -> list[Token]:
    """Split into words, numbers and Han characters."""
    return [
        Token(_normalize_word(match[0], match.lastgroup), *match.span(), match.lastgroup)
        for match in _TOKEN.finditer(text)
    ]


@lru_cache(maxsize=1 << 16)
def _normalize_word(word: str, kind: str | None) -> str:
    word = re.sub("(?<=[a-z\u00e0-\u024f])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", word.casefold()))
    if kind not in ("digits", "spelled"):
        return _IRREGULAR_KEYS.get(word) or re.sub("ie$", "y", _SUFFIX.sub("", word))
    word = re.sub(_MINUS, "-", word)
    if kind == "digits":
        word = re.sub(r"^(-?)\.", r"\g<1>0.", word.replace(",", ""))
        return word.rstrip("0").rstrip(".") if word.count(".") == 1 else word
    total = pending = 0
    for part in re.findall(r"[a-z]+|\w", word):
        value = NUMBER_VALUES.get(part, 0)
        if value >= 100 or (value == 10 and not word.isascii()):
            total += (pending or 1) * value
            pending = 0
        else:
            pending = pending + value if word.isascii() else pending * 10 + value
    return f"-{total + pending}" if word.startswith("-") else str(total + pending)


def get_separator(left: str, right: str) -> str:
    """Keys are joined without spaces, except between two numbers."""
    return " " if left[-1:].isdigit() and right[:1].isdigit() else ""


@lru_cache(maxsize=1 << 16)
def normalize_name(text: str) -> str:
    """Return a comparison key that all spellings of a name share. It is not for display."""
    text = normalize_characters(text)
    keys = [token.key for token in tokenize_words(text) if token.kind != "article"]
    return "".join(get_separator(previous, key) + key for previous, key in pairwise(["", *keys])) or text.strip()
