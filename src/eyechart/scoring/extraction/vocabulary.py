"""Find the names of a vocabulary in a text."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from eyechart.scoring.values.names import HAN as HAN
from eyechart.scoring.values.names import MEASURE_WORDS as MEASURE_WORDS
from eyechart.scoring.values.names import Token, get_separator
from eyechart.scoring.values.names import normalize_characters as normalize_characters
from eyechart.scoring.values.names import normalize_name as normalize_name
from eyechart.scoring.values.names import tokenize_words as tokenize_words

_PUNCTUATION = re.compile(r"[.,;:!?、\n]")
_MID_WORD = re.compile(rf"(?:(?<=[^\W_{HAN}])|(?<=[^\W_{HAN}]-))[^{HAN}]")
_CONTINUATION = re.compile(rf"-?[^\W_{HAN}]|(?<=\d) ?(?:[mb]illion|thousand|[万亿千])")
_UNIT = re.compile(r"(?<=\d)(?:[kcm]?[mgl]|h|lbs?|ft|[ap]m)\b")
_IDIOM = re.compile(
    r"no (?!because)\w|none of (?!the above|the[ms])|one of\b|(?:(?<=this |that |each )|(?<=the |any )|(?<=no ))one"
    rf"|(?<=[这是])一[{MEASURE_WORDS}]|一[张种些]",
    re.I,
)
# Chinese has no word delimiters, so a one-character name needs a function word or no Han character on each side.
_SINGLE_HAN = re.compile(
    rf"(?:(?<![{HAN}])|(?<=[是为有的了在选像和或与非共约于即{MEASURE_WORDS}]))"
    rf"(?:[一二两三四五六七八九十](?=[{MEASURE_WORDS}人名次岁])|.(?![{HAN}])|.(?=[是的了在和或与而吧啊呢色代朝]))"
)


class NameMatch(NamedTuple):
    spellings: list[str]  # several if the text is ambiguous; empty if the name is truncated
    start: int
    end: int


class Vocabulary:
    """The names that can be an answer in one benchmark, indexed by normalized key."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self.by_key: dict[str, list[str]] = {}
        self.by_lowercase: dict[str, str] = {}
        for name in dict.fromkeys(spellings):
            self.by_lowercase.setdefault(name.lower(), name)
            # "colt's foot" is also written "coltsfoot".
            for key in {normalize_name(name), normalize_name(name.replace("'s ", "s"))} - {""}:
                self.by_key.setdefault(key, []).append(name)
        self._keys = sorted(self.by_key)

    def has_longer_key(self, prefix: str) -> bool:
        index = bisect_right(self._keys, prefix)
        return index < len(self._keys) and self._keys[index].startswith(prefix)


get_vocabulary = lru_cache(maxsize=1024)(Vocabulary)


def find_names(text: str, vocabularies: Sequence[Vocabulary], is_truncated: bool = False) -> Iterator[NameMatch]:
    """Yield the longest whole-word match at each position. The first vocabulary with a key gives its spellings."""
    tokens = tokenize_words(text)
    matched_end = 0
    for index, token in enumerate(tokens):
        is_article = token.kind == "article" and not text[token.end + 1].isdigit()  # "A-10" is a name
        if token.start < matched_end or is_article or _MID_WORD.match(text, token.start):
            continue
        if match := _match_longest_name(text, tokens, index, vocabularies, is_truncated):
            matched_end = match.end
            if match.end > token.end or not _IDIOM.match(text, token.start):
                yield match


def _match_longest_name(
    text: str, tokens: list[Token], first_index: int, vocabularies: Sequence[Vocabulary], is_truncated: bool
) -> NameMatch | None:
    start = tokens[first_index].start
    prefix = ""
    match = None
    has_punctuation = False
    for index in range(first_index, len(tokens)):
        token = tokens[index]
        key = prefix + get_separator(prefix, token.key) + token.key
        if prefix and _PUNCTUATION.search(text, tokens[index - 1].end, token.start):
            has_punctuation = True
        spellings = next((vocabulary.by_key[key] for vocabulary in vocabularies if key in vocabulary.by_key), [])
        if has_punctuation:  # "Rose, mallow" is two names, but "St. Bernard" is one
            spellings = [name for name in spellings if _PUNCTUATION.search(normalize_characters(name))]
        if spellings and _is_word_end(text, start, token.end):
            match = NameMatch(_select_spellings(spellings, text[max(0, start - 1) : token.end + 1]), start, token.end)
        if token.kind != "article" or not prefix:
            prefix = key
        if not any(vocabulary.has_longer_key(prefix) for vocabulary in vocabularies):
            return match
    if is_truncated and match and not has_punctuation and not text[tokens[-1].end :].strip(" -'"):
        return NameMatch([], start, len(text))  # the text ends with a prefix of a longer name
    return match


def _is_word_end(text: str, start: int, end: int) -> bool:
    if text[end - 1] >= HAN[0]:
        return end - start > 1 or bool(_SINGLE_HAN.match(text, start))
    return not _CONTINUATION.match(text, end) or bool(_UNIT.match(text, end))


def _select_spellings(spellings: list[str], excerpt: str) -> list[str]:
    """Return the longest `spellings` that occur in `excerpt`, preferring equal case, or all if none occurs."""
    if len(spellings) > 1:
        for convert in (str, str.lower):
            if matches := [name for name in spellings if convert(normalize_characters(name)) in convert(excerpt)]:
                return [name for name in matches if len(name) == max(map(len, matches))]
    return spellings
