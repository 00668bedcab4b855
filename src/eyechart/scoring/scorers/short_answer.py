"""The default scorer's rule for short answers: locate the answer, then compare it with the references."""

import re
from functools import lru_cache

from eyechart.scoring.extraction.patterns import REFUSAL
from eyechart.scoring.extraction.short_answer import ShortAnswer, locate_short_answer
from eyechart.scoring.extraction.vocabulary import Vocabulary
from eyechart.scoring.values import is_same_value
from eyechart.scoring.values.annotators import compute_vqa_accuracy, count_matches, is_annotator_list
from eyechart.types import Answer, Score

_SINGLE_TOKEN = re.compile(r"-?[0-9]+(?:\.[0-9]+)?%?|([A-Za-z]+)")
_MAX_CACHED_LENGTH = 400
_locate_cached = lru_cache(maxsize=2**14)(locate_short_answer)  # replies repeat in a large benchmark


def score_short_answer(answer: Answer, vocabulary: Vocabulary | None) -> Score:
    """Return 1 if the reply's answer has the value of a reference, or its VQA accuracy if those are human answers."""
    reply = answer.reply or ""
    text = reply.strip().removesuffix(".")
    is_truncated = answer.finish_reason == "length"
    if not is_truncated and ((vocabulary and text.lower() in vocabulary.by_lowercase) or _is_single_token(text)):
        start = reply.find(text)
        span = (start, start + len(text))
        if answer.gold is not None and not answer.accepted:
            is_correct = text == answer.gold or is_same_value(text, answer.gold, answer.prompt)
            return Score(1.0 if is_correct else 0.0, text, None, None, False, span, "verbatim")
        located = ShortAnswer(text, span, "verbatim", (text,))
    else:
        locate = _locate_cached if len(reply) + len(answer.prompt) <= _MAX_CACHED_LENGTH else locate_short_answer
        located = locate(reply, prompt=answer.prompt, vocabulary=vocabulary, is_truncated=is_truncated)
    score = Score(None, located.prediction, span=located.span, rule=located.rule)
    references = () if answer.gold is None else (answer.gold, *answer.accepted)
    if is_annotator_list(references):
        match_count = count_matches(located.readings[: 1 if located.prediction else None], references)
        if not match_count and located.rule == "phrase" and located.span and located.span[0] > reply.find(text) + 4:
            # Inside a sentence, the phrase also matches without its optional parts.
            match_count = max(count_matches([reading], references) for reading in located.readings)
        score.value = compute_vqa_accuracy(match_count, len(references))
        score.explanation = f"VQA accuracy: {match_count} of {len(references)} human answers match"
    elif references:
        score.value = float(located.matches_any(references, answer.prompt))
    if score.value and score.prediction is None:  # the reference is itself a refusal or a negation
        score.prediction = located.readings[0]
        score.rule = "verbatim"
    score.is_unreadable = score.prediction is None
    return score


def _is_single_token(text: str) -> bool:
    match = _SINGLE_TOKEN.fullmatch(text)
    return bool(match and not (match[1] and REFUSAL.search(text)))
