"""Detection of equivalent options. Words are compared, since "737-300" and "737-400" differ in one character."""

import html
import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from eyechart.scoring.values.names import normalize_characters, normalize_name, remove_marks, tokenize_words

HTML_ENTITY = r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,30});"
STOP_WORDS = (
    *("the", "an", "of", "for", "to", "as", "by", "and", "is", "was", "are", "were", "it", "its", "that", "which"),
    *"的了之是和与及",
)
_STOP_WORD_KEYS = frozenset(token.key for token in tokenize_words(" ".join(STOP_WORDS)))
_FREE_TEXT_STOP_WORDS = "in on at with from into or used place site 在于为用以所地被由"
_FREE_TEXT_STOP_KEYS = frozenset(token.key for token in tokenize_words(_FREE_TEXT_STOP_WORDS))
_NEGATIONS = frozenset(("no", "not", "non", "never", "without", "cannot", *"不无非没未"))
_BRITISH_SUFFIX = re.compile(r"(?<=...)(?:our|(?<=[tb])re)$")
_MIN_JACCARD_SIMILARITY = 0.8
_MIN_TYPO_WORD_LENGTH = 7
_STEM_LENGTH = 5
_MAX_DOCUMENT_FREQUENCY = 0.6


class TextSignature(NamedTuple):
    key: str
    markers: tuple[str, ...]  # numbers, single letters and negations, any of which changes the meaning
    words: frozenset[str]

    @property
    def blocking_keys(self) -> set[str]:
        """Texts without a common blocking key match under no rule of this module."""
        return {self.key, *(word[:3] for word in self.words)}


@lru_cache(maxsize=2**16)
def compute_signature(text: str) -> TextSignature:
    text = remove_marks(text)
    markers = []
    words = set()
    for token in tokenize_words(normalize_characters(text)):
        if token.kind != "article" and token.key not in _STOP_WORD_KEYS:
            words.add(_BRITISH_SUFFIX.sub(lambda match: "or" if match[0] == "our" else "er", token.key))
            if token.kind or token.key in _NEGATIONS or (len(token.key) == 1 and token.key.isascii()):
                markers.append(token.key)
    return TextSignature(normalize_name(text), tuple(markers), frozenset(words))


def is_equivalent(left: TextSignature, right: TextSignature) -> bool:
    """Whether the texts differ only in spelling, word order, stop words, or one word of many."""
    if left.key == right.key:
        return True
    if left.markers != right.markers or not left.words or not right.words:
        return False
    shared_count = len(left.words & right.words)
    if shared_count + 1 == len(left.words) == len(right.words):
        short, long = sorted(left.words ^ right.words, key=len)
        if len(short) >= _MIN_TYPO_WORD_LENGTH and short[:3] == long[:3] and Levenshtein.distance(short, long) == 1:
            shared_count += 1
    return shared_count >= _MIN_JACCARD_SIMILARITY * (len(left.words) + len(right.words) - shared_count)


def is_subset(left: TextSignature, right: TextSignature) -> bool:
    return bool(left.words) and left.words <= right.words


def is_confusable(left: TextSignature, right: TextSignature) -> bool:
    """Whether both could be correct. A text that only adds words counts, since "Han" may be "Western Han"."""
    only_adds_words = left.markers == right.markers and (is_subset(left, right) or is_subset(right, left))
    return only_adds_words or is_equivalent(left, right)


class FreeTextMatcher:
    """The stricter rule for a free-text field, where paraphrases are common."""

    def __init__(self, texts: Collection[TextSignature]) -> None:
        counts = Counter(stem for text in texts for stem in _get_stems(text))
        self._boilerplate = {stem for stem, count in counts.items() if count > _MAX_DOCUMENT_FREQUENCY * len(texts)}

    def is_paraphrase(self, left: TextSignature, right: TextSignature) -> bool:
        """Whether most of the shorter text's words, and at least two, are in the other."""
        if left.markers and right.markers and left.markers != right.markers:
            return False
        left_stems = _get_stems(left) - self._boilerplate
        right_stems = _get_stems(right) - self._boilerplate
        shared_stems = left_stems & right_stems
        word_count = sum(0.5 if len(stem) == 1 else 1 for stem in shared_stems)  # most Chinese words have 2 characters
        return word_count >= 2 and 2 * len(shared_stems) > min(len(left_stems), len(right_stems))


@lru_cache(maxsize=2**16)
def _get_stems(text: TextSignature) -> frozenset[str]:
    return frozenset(word[:_STEM_LENGTH] for word in text.words - _FREE_TEXT_STOP_KEYS)


def unescape_html(text: str) -> str:
    """Decode HTML entities. `html.unescape` alone would also change "R&D&copy", which lacks the semicolon."""
    return re.sub(HTML_ENTITY, lambda match: html.unescape(match[0]), text) if "&" in text else text
