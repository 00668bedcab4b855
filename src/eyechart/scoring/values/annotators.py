"""VQA accuracy, for references that are the answers of several people."""

import re
from collections.abc import Sequence
from functools import lru_cache

from eyechart.scoring.values.names import NUMBER_VALUES
from eyechart.scoring.values.notation import normalize_notation

_MIN_ANNOTATOR_COUNT = 5
_DIGITS = {word: str(value) for word, value in NUMBER_VALUES.items() if value <= 10} | {"none": "0"}
_DELETED = re.compile(r"\.(?!\d)|(?<=\d),(?=\d)|'")
_SEPARATORS = re.compile(r"""[;/\[\]"{}()=\\_><@,?!`]|(?<=\w)-|-(?![\d$.])|\+(?=\w)""")  # a minus sign stays


def is_annotator_list(references: Sequence[str]) -> bool:
    """Whether `references` are human answers and not alternatives: there are five or more, with an exact repeat."""
    return len(references) >= _MIN_ANNOTATOR_COUNT and len(set(references)) < len(references)


def count_matches(readings: Sequence[str], references: Sequence[str]) -> int:
    """Return the number of `references` that equal one of `readings` under the VQA normalization."""
    keys = set(map(_normalize_answer, readings))
    return sum(_normalize_answer(reference) in keys for reference in references)


def compute_vqa_accuracy(match_count: int, reference_count: int) -> float:
    """Return the mean of min(1, matches / 3) over the ways to leave one reference out."""
    total = match_count * min(3, match_count - 1) + (reference_count - match_count) * min(3, match_count)
    return total / (3 * reference_count)


@lru_cache(maxsize=1 << 16)
def _normalize_answer(text: str) -> str:
    words = _SEPARATORS.sub(" ", _DELETED.sub("", normalize_notation(text).lower())).split()
    content_words = [word for word in words if word not in ("a", "an", "the")] or words
    return " ".join(_DIGITS.get(word, word) for word in content_words) or text
