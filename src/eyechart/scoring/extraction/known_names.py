"""Select the known name that a reply gives as its answer."""

import re
from collections.abc import Iterator
from functools import lru_cache

from eyechart.scoring.extraction.mention_ranking import Mention, Priority, rank_mentions, select_answer
from eyechart.scoring.extraction.patterns import REFUSAL, REVISION
from eyechart.scoring.extraction.phrases import COLORS
from eyechart.scoring.extraction.question_cues import AnswerType
from eyechart.scoring.extraction.vocabulary import Vocabulary, find_names
from eyechart.scoring.values.names import HAN, MEASURE_WORDS, normalize_characters, normalize_name, tokenize_words
from eyechart.scoring.values.notation import normalize_notation
from eyechart.scoring.values.quantities import parse_quantity

# A question about a color or a side has these answers, and no other question has them in "a red dog on the left".
ATTRIBUTES: dict[AnswerType, Vocabulary] = {
    "color": Vocabulary([*COLORS, *(color + suffix for color in "红橙黄绿蓝紫粉棕黑白灰" for suffix in ("", "色"))]),
    "side": Vocabulary(["left", "right", "top", "bottom", "左", "右", "左边", "右边", "左侧", "右侧"]),
}
_PREFIX = re.compile(
    r"[\s*\":]{0,20}(?:[\w ]{0,40}?(?:\b(?:is|are|be|shows|looks like)|'s) |\w{0,12}?是)?"
    rf"(?:(?:actually|probably|likely) )?(?:an? |the |一[{MEASURE_WORDS}])?[*\"]{{0,4}}",
    re.I,
)
_RESTATEMENT = re.compile(rf"\b(?:it's|it is|this is)(?: actually)? an? |是一[{MEASURE_WORDS}]", re.I)
_OPENING = re.compile(r"(?:(?:it's|it is|this is) an? )?(?=(?!the )[^\W\d]+(?: \w+)?[.\n])", re.I)
_PHRASE = re.compile(r"(?:[^.,;!?\n(*\"]|[.,](?=\d)){1,200}")
_PROSE = re.compile(
    r"\b(?:i|it|its|this|that|is|are|not|no|yes|on|in|to|of|for|with|from|sure|ok|okay|well|hmm+|let|here|based|clear"
    r"|obvious|correct|right|wrong|same|question|answer|analysis|step|wait|hello|hi|thanks|[a-z]{3,}(?:ly|ing))\b"
    r"|[:好我这的是看]",
    re.I,
)
_SEPARATOR = re.compile(r",? (?:and|&) |(?:[;/、和\n]|,(?!\d{3})) ?")


def rank_names(text: str, prompt: str, vocabulary: Vocabulary, is_truncated: bool) -> list[Mention]:
    """Return the ranked mentions of `vocabulary` in `text`. Numbers and expressions are not names."""
    mentions = [
        Mention({spellings[0] if spellings else None}, start, end)
        for spellings, start, end in find_names(text, [vocabulary], is_truncated)
        if not spellings or not _is_mathematics(spellings[0])
    ]
    mentions = [mention for mention in mentions if not _is_attribute(text[mention.start : mention.end])] or mentions
    if not mentions:
        return []
    if _is_list(text, mentions):
        return [Mention({None}, 0, len(text))]
    prompt_names = _find_prompt_names(prompt, vocabulary)
    mentions = rank_mentions(text, [*mentions, *_find_unknown_names(text, mentions)], is_truncated)
    for mention in mentions:
        if mention.values <= prompt_names and Priority.IGNORED < mention.priority < Priority.LINE_START:
            mention.priority = Priority.INCIDENTAL if mention.priority == Priority.ASSERTED else Priority.IGNORED
    return mentions


def select_name(text: str, mentions: list[Mention]) -> Mention | None:
    """Return the best mention of the selected name, or None if the reply gives several names or none."""
    name = select_answer(text, mentions)
    candidates = [mention for mention in mentions if name is not None and mention.values == {name}]
    return max(candidates, key=lambda mention: mention.priority, default=None)


@lru_cache(maxsize=1 << 14)
def _is_mathematics(name: str) -> bool:
    return bool(re.search(r"[=\\^<>]|^[A-Za-z](?:, ?[A-Z])*$", name) or parse_quantity(normalize_notation(name)))


def _is_attribute(name: str) -> bool:
    return any(normalize_name(name) in vocabulary.by_key for vocabulary in ATTRIBUTES.values())


@lru_cache(maxsize=1024)
def _find_prompt_names(prompt: str, vocabulary: Vocabulary) -> frozenset[str | None]:
    """Return the names in `prompt`, except those that it lists as alternatives."""
    text = normalize_characters(prompt)
    mentions = [Mention({spellings[0]}, start, end) for spellings, start, end in find_names(text, [vocabulary])]
    mentions = rank_mentions(text, mentions)
    alternatives = {value for mention in mentions if len(mention.values) > 1 for value in mention.values}
    return frozenset({value for mention in mentions for value in mention.values} - alternatives)


def _is_name_like(phrase: str) -> bool:
    is_short = len(phrase) < 50 and 0 < len(tokenize_words(phrase)) <= 6
    return is_short and not (_PROSE.search(phrase) or REFUSAL.search(phrase))


def _find_unknown_names(text: str, mentions: list[Mention]) -> Iterator[Mention]:
    """Yield the other names that open the reply or revise it, such as "beaver" in "Otter. Wait, it's a beaver"."""
    covered_offsets = {offset for mention in mentions for offset in range(mention.start, mention.end)}
    priorities = {}
    for revision in REVISION.finditer(text):
        if restatement := _RESTATEMENT.search(text, revision.start(), revision.end() + 80):
            priorities[restatement.end()] = Priority.DECLARED
    if opening := _OPENING.match(text):
        priorities[opening.end()] = Priority.OPENING
    for start, priority in priorities.items():
        phrase = _PHRASE.match(text, start)
        if phrase and _is_name_like(phrase[0]) and covered_offsets.isdisjoint(range(*phrase.span())):
            yield Mention({phrase[0].strip()}, *phrase.span(), priority=priority)


def _is_list(text: str, mentions: list[Mention]) -> bool:
    """Whether `text` is a list such as "Otter, beaver, mink" with only some of its items in the vocabulary."""
    if len(text) > 300 or any(_SEPARATOR.search(text, mention.start, mention.end) for mention in mentions):
        return False
    prefix = _PREFIX.match(text)
    start = prefix.end() if prefix else 0
    if text[:start].lower().endswith("a ") and not re.search(r"\b(?:an?|and)\b", text[start:]):
        return False  # "a small, fluffy, white dog"
    items = [item for item in _SEPARATOR.split(text[start:]) if item.strip()]
    is_pair = len(items) == 2 and re.search(rf" and |[/、]|[{HAN}]和", text) and not re.search(r"\d", text)
    return bool(len(items) > 2 or is_pair) and 0 < len(mentions) < len(items) and all(map(_is_name_like, items))
