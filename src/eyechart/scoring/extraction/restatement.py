"""Answer a yes/no question from a clause that affirms or denies it, such as "There is no vase"."""

import re
from functools import lru_cache
from typing import NamedTuple

from eyechart.scoring.extraction.mention_ranking import Mention
from eyechart.scoring.extraction.vocabulary import MEASURE_WORDS, normalize_characters

_IMAGE = r"(?:(?:the|this|that) (?:(?:given|provided) )?(?:image|photo|photograph|picture|scene|frame))"
_FRAME = re.compile(
    rf"\b(?:(?:(?:based|looking) (?:on|at)|according to|in|of|on|from|within|anywhere in) )?{_IMAGE}\b"
    r"|\b(?:appears?|seems?) to\b|\b(?:signs?|evidence) of\b|(?<=a )single\b",
    re.I,
)
_CLAUSE = re.compile(r"(?:(?! but | however\b| because | so )[^.,;:!?\n])+", re.I)
_WORD = re.compile(r"n't|[^\W_]+?(?=n't)|'s\b|-?\d+(?:\.\d+)?|[^\W_]+|[<>=+%$€£-]")
_ARTICLES = {"a", "an", "the", "any", "some", "this", "that", "these"}
_PRONOUNS = {"it", "this", "that", "they", "these", "he", "she"}
_NEGATIONS = {"not", "n't", "no", "cannot", "never", "absent", "lacks", "zero"}
# Words that a restatement may add or omit.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\S+",
        "is are was were be 's do does did has have there here can ca i you we see seen notice spot find visible"
        " present shown show shows depict depicts depicted contain contains include includes feature features appear"
        " appears indeed clearly definitely actually also therefore thus so as but think believe",
    )
).union(_ARTICLES, _PRONOUNS)
# Adjectives that do not change what a noun denotes, unlike "toy" or "hot" in "hot dog".
_MODIFIERS = frozenset(
    re.findall(
        r"\w+",
        "red orange yellow green blue purple pink brown black white gray grey small large big little tall tiny"
        " young old wooden single one two three four five several many",
    )
)
_ACCOMPANIMENTS = {"with", "holding", "wearing", "carrying", "near", "beside"}
_ADJUNCT = re.compile(
    r"(?:on|in|at|by|near|next|beside|behind|under|with|and|to|against|inside|above|below|over|which|who|left|right"
    r"|(?:s|l|h|r|st|w|fl|p)[a-z]+ing|parked|placed|located|perched|seated)"
)
_COMPLEX_QUESTION = re.compile(r"\b(?:not|no|or|never|if|whether)\b|n't|还是|或|(?<!是)不|(?<!有)没", re.I)
_AUXILIARY = re.compile(r"(?:^|, |: )\W*((?:is|are|was|were|do|does|did|has|have|can)\b.*)", re.I)
_CONTRAST = re.compile(r"\b(?:but|however|although|if|wait|unless|maybe|or|actually)\b|但|可能", re.I)
_UNCERTAINTY = re.compile(r"\b(?:if|unless|maybe|might|may|could|wait|blurry|unclear|sure|tell|determine)\b|可能", re.I)
_CHINESE_FILLER = re.compile(rf"[吗这\s*]|是否|一[{MEASURE_WORDS}]|图片?[中里]的?")


class _Claim(NamedTuple):
    stems: tuple[str, ...]  # of the question's content words
    predicate_index: int  # where the predicate starts if a pronoun replaces the subject; 0 if that is unknown
    is_existential: bool


def find_restatement(text: str, prompt: str, is_truncated: bool) -> Mention | None:
    """Return the clause of `text` that restates the question in `prompt`, with the value "yes" or "no"."""
    question = re.split(r"\. |\n", normalize_characters(prompt).rpartition("?")[0])[-1][-300:]
    if not question or _COMPLEX_QUESTION.search(question):
        return None
    claim = _parse_question(question)
    mentions = []
    for clause in _CLAUSE.finditer(text):
        is_open = text.startswith("?", clause.end()) or (is_truncated and clause.end() == len(text))
        if is_open or len(clause[0]) > 300:
            continue
        if value := _match_english(claim, clause[0]) if claim else _match_chinese(question, clause[0]):
            mentions.append(Mention({value}, clause.end() - len(clause[0].lstrip()), clause.end()))
    if not mentions or any(mention.values != mentions[0].values for mention in mentions):
        return None
    # "It is a collie, but ..." may be withdrawn, whereas "There is no dog, but a cat" is not.
    qualifier = _CONTRAST if mentions[0].values == {"yes"} else _UNCERTAINTY
    return None if qualifier.search(text) else mentions[0]


def _split_words(text: str) -> list[str]:
    return _WORD.findall(re.sub(r"(?<=[a-z])-(?=[a-z])", " ", _FRAME.sub(" ", text).lower()))


def _get_stem(word: str) -> str:
    word = {"people": "person", "men": "man", "women": "woman", "children": "child"}.get(word, word)
    return re.sub(r"(?<=..[^s])s$|(?<=..(?:ch|sh|ss))es$|(?<=....)ing$", "", word)


@lru_cache(maxsize=1024)
def _parse_question(question: str) -> _Claim | None:
    inverted = _AUXILIARY.search(question)
    if not inverted:
        return None
    words = _split_words(inverted[1])
    stems = tuple(_get_stem(word) for word in words if word not in _FUNCTION_WORDS)
    if not stems:
        return None
    is_existential = "there" in words[:2] or bool(re.match(rf"\w+ (?:you see|{_IMAGE})\b", inverted[1], re.I))
    predicate_index = 0
    if not is_existential and words[1:2] and words[1] in ("the", "this", "that", "these"):
        # The predicate of "Is this dog a collie" follows the article, and that of "Is the car red" is the last word.
        article_index = next((index for index, word in enumerate(words[2:], 2) if word in ("a", "an", "as")), 0)
        if article_index and not any(_ADJUNCT.fullmatch(word) for word in words[2:article_index]):
            predicate_index = sum(word not in _FUNCTION_WORDS for word in words[:article_index])
        elif len(stems) == 2 and not article_index:
            predicate_index = 1
    return _Claim(stems, predicate_index, is_existential)


def _match_english(claim: _Claim, clause: str) -> str | None:
    words = _split_words(clause)
    negation_count = sum(word in _NEGATIONS for word in words)
    if negation_count > 1 or (not (_FUNCTION_WORDS - _ARTICLES).intersection(words) and not negation_count):
        return None
    content = [word for word in words if word not in _FUNCTION_WORDS and word not in _NEGATIONS]
    stems = tuple(map(_get_stem, content))
    if stems == claim.stems or (words[0] in _PRONOUNS and stems == claim.stems[claim.predicate_index :]):
        return "no" if negation_count else "yes"
    if negation_count or not claim.is_existential:
        return None  # "no dog on the sofa" does not deny "a dog"
    # "a brown dog on the sofa" and "a sofa with a dog" affirm "a dog".
    is_phrase_start = True
    for index, word in enumerate(content):
        end = index + len(claim.stems)
        is_match = is_phrase_start and stems[index:end] == claim.stems
        if is_match and (end == len(content) or _ADJUNCT.fullmatch(content[end])):
            return "yes"
        is_phrase_start = word in _ACCOMPANIMENTS or (is_phrase_start and word in _MODIFIERS)
    return None


def _match_chinese(question: str, clause: str) -> str | None:
    question = _CHINESE_FILLER.sub("", question.replace("是不是", "是").replace("有没有", "有"))
    statement, negation_count = re.subn("并?[不没](?=[是有])", "", _CHINESE_FILLER.sub("", clause))
    verb = re.search("[是有]", statement)
    if not verb or negation_count > 1:
        return None
    # The statement may omit the subject.
    if statement == question or (verb.start() == 0 and question.endswith(statement) and len(statement) > 1):
        return "no" if negation_count else "yes"
    return None
