"""Find the sentence that selects an option, in prose that also discusses the other options.

An explanation states its verdict first or concludes with it. The verdict is in the main clause: an option in a reason,
a concession or the standard of a comparison ("than B") is background.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from eyechart.scoring.extraction.mention_ranking import Mention, Priority, get_context

_compile = partial(re.compile, flags=re.IGNORECASE)

_MAX_SENTENCE_LENGTH = 600
_SENTENCE_END = re.compile(r"(?<!^[A-Z\d])(?<!\*[A-Z])[.!?][*\")]{0,3} (?![a-z])|(?<!\bis:)(?<!\bis:\n)\n", re.M)
_SUBORDINATOR = (
    r"\b(?:while|whilst|whereas|although|though|because|since|despite"
    r"|(?<!\w )given|(?<=, )as|as(?= (?:it|they|both)\b))\b"
)
_BACKGROUND = _compile(
    rf"(?:^\W*|(?<=, )(?=while|although|though)|(?<=\bso )){_SUBORDINATOR}[^,]*,|{_SUBORDINATOR}.*"
    r"|(?:(?<=therefore, )|(?<=\bso ))if [^,]*,"
    r"|\b(?:than|unlike|instead of|(?:compared|relative|opposed|in comparison) (?:to|with))\b[^,;]*"
    r"|^\W*(?:\w+,? )?(?:between|among|comparing|(?:out )?of)\b[^,]*,|, (?:with|which|making|\w+ing that)\b.*"
)
_CONCLUSION = _compile(
    r"\W*(?:so|therefore|thus|hence|overall|consequently|ultimately|in (?:conclusion|summary|short)|to (?:sum|conclude)"
    r"|(?:given|considering|based on|from|after) (?:all )?(?:this|these|that|the (?:above|analysis|comparison))"
    r"|conclusion)\b"
)
_FIT = (
    r"(?:likely|plausibl|probabl|appropriate|suitable|accurate|closely|similar|consistent|fitting|precise|reasonable)"
)
_PREFERENCE = _compile(rf"\b(?:(?:more|most) {_FIT}|best|better|closest|correct\b|corresponds\b)")
_AGREEMENT = _compile(r"\b(?:match(?:es)?|fits?)\b")
_SELECTION = _compile(
    rf"{_PREFERENCE.pattern}|{_AGREEMENT.pattern}|\b(?:correspond|the same\b|(?:is|be) the (?!most|more|\w+est\b))"
)
_SIMILARITY = _compile(r"\bmost similar to [(*]*(?:the )?\Z")
_REJECTION = _compile(
    r"\b(?:not|no|never|neither|cannot|less|least|too|worse|worst|fails?|differ\w*|dissimilar|unlikely|incorrect|wrong"
    r"|also|might|could|may|possibly|perhaps|maybe|partial\w*|tempting|at first|initially|if|whether|let's|let me"
    r"|to determine|need to)\b|n't|\?"
)
_IDENTIFICATION = _compile(r"\W*(?:it|this|the (?:image|photo|picture))(?:'s| is| looks like| shows) an? ")
_CORRECTION = _compile(r"\b(?:but|however|actually|instead)\b")
_NEGATIVE_QUESTION = re.compile(r"\bwhich\b[^.?\n]{0,80}\b(?:not|except|least|odd|differ\w*|incorrect|false)\b", re.I)
# The stems of gradable adjectives, as pairs of opposites.
_SCALES = [
    [_compile(rf"\b(?:{stems})(?:er|est)\b") for stems in scale.split(":")]
    for scale in (
        "clos|near:farth|furth",
        "dark:light|bright",
        "larg|bigg|great|high|tall|long|wid:small|low|short|few|narrow",
        "heavi:light",
        "old|earli:young|new|lat",
        "fast|quick:slow",
        "deep:shallow",
        "thick:thinn",
        "strong:weak",
        "hott|warm:cold|cool",
    )
]
_SUBJECT_PREDICATE = _compile(r"[ )]*(?:is|appears|seems|looks|has)\b(?: \w+){0,4}")
_CONTENT_WORD = re.compile(r"[a-z]{4,}")
_QUESTION_WORDS = {"which", "what", "does", "this", "that", "these", "following", "image", "picture", "shown"}


class _Sentence(NamedTuple):
    index_in_reply: int
    text: str
    main_clause: str
    mentions: list[Mention]  # those of the main clause


def find_verdict(text: str, mentions: Sequence[Mention], prompt: str, is_truncated: bool) -> tuple[Mention, str] | None:
    """Return the mention that the conclusion or the opening sentence selects, and the name of the rule.

    Lowers the priority of the `mentions` that are background. They must be ranked and in order.
    """
    _negate_opposites(text, mentions, prompt)
    sentences = list(_split_sentences(text, mentions))
    decisive = [sentence for sentence in sentences if _has_one_candidate(sentence)]
    selecting = [sentence for sentence in decisive if _is_selecting(sentence, prompt, _SELECTION)]
    conclusions = [sentence for sentence in selecting if _CONCLUSION.match(sentence.text)]
    candidates = [(sentence, "opening_sentence") for sentence in selecting[:1] if sentence.index_in_reply == 0]
    if not is_truncated:
        candidates[:0] = [(sentence, "concluding_sentence") for sentence in conclusions[-1:]]
        if decisive and decisive[0].index_in_reply == 0 and decisive[0] is not sentences[-1] is decisive[-1]:
            first, last = decisive[0].mentions[0], decisive[-1].mentions[0]
            if first.values == last.values and min(first.priority, last.priority) >= Priority.ASSERTED:
                candidates.append((decisive[0], "opening_sentence"))
        preferences = [sentence for sentence in selecting if _is_selecting(sentence, prompt, _PREFERENCE)]
        if not preferences and len({value for sentence in selecting for value in sentence.mentions[0].values}) == 1:
            preferences = [sentence for sentence in selecting if _AGREEMENT.search(sentence.main_clause)]
        if preferences and all(rival.mentions[0].values == selecting[-1].mentions[0].values for rival in preferences):
            candidates.append((preferences[-1], "selecting_sentence"))
    for sentence, rule in candidates:
        verdict = sentence.mentions[0]
        if not any(
            _is_override(later, verdict) for later in sentences if later.index_in_reply > sentence.index_in_reply
        ):
            return verdict, rule
    # Without a verdict, a mere assertion must not outrank an option that a sentence selects or concludes with.
    contenders = selecting + [sentence for sentence in sentences if _CONCLUSION.match(sentence.text)]
    contested_values = {value for sentence in contenders for mention in sentence.mentions for value in mention.values}
    for mention in mentions:
        if mention.priority == Priority.ASSERTED and not contested_values <= mention.values:
            mention.priority = Priority.NEUTRAL
    return None


def _negate_opposites(text: str, mentions: Sequence[Mention], prompt: str) -> None:
    """Negate B in "B is farther" if the question asks which is closer."""
    opposites = [
        opposite
        for scale in _SCALES
        for pole, opposite in (scale, scale[::-1])
        if pole.search(prompt) and not opposite.search(prompt)
    ]
    for mention in mentions if opposites else ():
        predicate = _SUBJECT_PREDICATE.match(get_context(text, mention.start, mention.end)[1])
        if predicate and mention.priority < Priority.DECLARED and any(word.search(predicate[0]) for word in opposites):
            mention.priority = Priority.NEGATED


def _split_sentences(text: str, mentions: Sequence[Mention]) -> Iterator[_Sentence]:
    """Yield the sentences whose main clause has a mention that is neither negated nor hypothetical."""
    offsets = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    for index, group in groupby(mentions, lambda mention: bisect_right(offsets, mention.start) - 1):
        start, end = offsets[index : index + 2]
        if end - start > _MAX_SENTENCE_LENGTH:
            continue
        main_clause = _BACKGROUND.sub(lambda match: " " * len(match[0]), text[start:end])
        foreground: list[Mention] = []
        for mention in group:
            if (
                not foreground
                and _SIMILARITY.search(text, start, mention.start)
                and mention.priority == Priority.NEGATED
            ):
                mention.priority = Priority.NEUTRAL  # the subject is no option: "It is most similar to B"
            if main_clause[mention.start - start] == " " and mention.priority <= Priority.ASSERTED:
                mention.priority = min(mention.priority, Priority.NEUTRAL)
            elif mention.priority > Priority.IGNORED:
                foreground.append(mention)
        if foreground:
            yield _Sentence(index, text[start:end], main_clause, foreground)


def _has_one_candidate(sentence: _Sentence) -> bool:
    values = {value for mention in sentence.mentions for value in mention.values}
    return len(values) == 1 and not _REJECTION.search(sentence.main_clause)


def _is_selecting(sentence: _Sentence, prompt: str, predicate: re.Pattern[str]) -> bool:
    """Whether the main clause restates the question, has its comparative, or matches `predicate`."""
    clause = sentence.main_clause.lower()
    if _NEGATIVE_QUESTION.search(prompt):
        return False
    if any(pole.search(clause) and pole.search(prompt) for scale in _SCALES for pole in scale):
        return True
    question = re.split(r"[.?] |\n", prompt.rpartition("?")[0] or prompt.partition("\n")[0])[-1]
    question_words = set(_CONTENT_WORD.findall(question.lower())) - _QUESTION_WORDS
    shared_count = len(question_words.intersection(_CONTENT_WORD.findall(clause)))
    return bool(predicate.search(clause)) or shared_count >= max(2, 0.75 * len(question_words))


def _is_override(sentence: _Sentence, verdict: Mention) -> bool:
    """Whether a later sentence concludes with, or corrects the verdict to, another option."""
    rivals = [mention for mention in sentence.mentions if not mention.values <= verdict.values]
    if any(mention.priority in (Priority.FULL_LINE, Priority.CONCLUDED) for mention in rivals):
        return not sentence.text.rstrip(" *\n").endswith(":")
    if any(rival.priority == Priority.ASSERTED for rival in rivals) and _IDENTIFICATION.match(sentence.text):
        return True
    is_turn = _CONCLUSION.match(sentence.text) or _CORRECTION.search(sentence.main_clause)
    is_selected = _SELECTION.search(sentence.main_clause) or any(
        rival.priority >= Priority.ASSERTED for rival in rivals
    )
    is_preferred = _PREFERENCE.search(sentence.main_clause)
    return bool(rivals and (is_preferred or (is_turn and is_selected)) and _has_one_candidate(sentence))
