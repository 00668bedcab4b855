"""What a prompt says about the form of its short answer."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from eyechart.scoring.values.names import normalize_characters, tokenize_words

AnswerType = Literal["number", "color", "side", "yesno", "transcript", "category", "unknown"]


def split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FUNCTION_WORDS = split_words(
    "a an the this that these those it its it's i i'd i'm we you he she they there there's here my our your his her "
    "their is are was were be been being am has have had do does did will would can could should may might must to of "
    "in on at by for from with as into about and or but so than then also what which who whom whose when where why "
    "how that's they're"
)
_OBJECT_VERBS = split_words("playing wearing holding eating drinking riding carrying using contains holds wears")
_QUANTITIES = (
    "value|sum|difference|total|average|mean|median|mode|range|ratio|percentage|percent|proportion|probability|area|"
    "volume|length|width|height|perimeter|radius|diameter|angle|measure|distance|speed|cost|price|rate|number of|"
    "count|age|weight|mass|limit|slope|product of|amount|degree|size of|fraction|year"
)
_TYPE_PATTERNS: dict[AnswerType, re.Pattern[str]] = {
    "color": re.compile(r"\b(?:what|which)(?: is| are|'s)?(?: the)?(?: \w+)? colou?rs?\b|颜色"),
    "side": re.compile(r"\b(?:left|right|top|bottom)\b.{0,20}\bor\b.{0,20}\b(?:left|right|top|bottom)\b|wh\w+ side\b"),
    "number": re.compile(
        r"\bhow ?(?:many|much|long|far|old|tall|high|large|big|wide)\b|多少|几[个只条朵]|\(_\)"
        rf"|\b(?:what(?:'s| is| was| are| will be)?|find|calculate|compute|determine)(?: the| its| an?)?"
        rf"(?: (?!of |in |on )[\w'-]+){{0,3}} (?:{_QUANTITIES})\b|\b(?:calculate|compute)\b|\bwhich (?:number|year)\b"
    ),
    "yesno": re.compile(r"^(?:is|are|was|were|does|do|did|has|have|can|will)(?:n't)?\b(?! you)(?!.*\bor\b(?! no))|吗"),
    "transcript": re.compile(r"\b(?:says?|reads?|written|spell\w*|transcribe|what (?:word|text)s?)\b"),
    "category": re.compile(
        r"^$|\b(?:identif\w+|recogni[sz]e|classif\w+|categor\w+|species|breed|genus|family|order|class|phylum|kingdom"
        r"|variety|variant|model|manufacturer|animal|plant|flower|bird|dish|food|object|landmark|kind|type)\b"
        r"|^what(?:'s| is) (?:this|it|shown|in)\b|^(?!.*\b(?:wh[aioey]\w*|how|the|is|are)\b)"
    ),
}
_SENTENCE_BREAK = re.compile(r"(?<=\w{4}[.!]) (?=[A-Z])|(?<=\?)|\n")
_ALTERNATIVES = re.compile(r"(?:[\w-]+,? ){1,2}or(?: the| an?)?(?: [\w-]+){1,2}")
_COUNTED_NOUN = re.compile(r"how many ((?:\w+ )?\w+)")
_OBJECT_QUESTION = re.compile(r"\bwh(?:at|ich)\b.*\b(?:is|are) (?:they|he|she|(?:the|this|these) \w+) (\w+ing)\b")
_ACTION_QUESTION = re.compile(r"\b(?:do|doing|activity|action|happening|going on|why|how|who|where)\b")


class QuestionCues(NamedTuple):
    answer_type: AnswerType
    given_keys: frozenset[str]  # the question's words, except the alternatives that it offers; they are no answer
    counted_keys: frozenset[str]  # "dogs" in "How many dogs"
    object_verbs: frozenset[str]  # the verbs whose object is the answer: "playing" in "They are playing tennis"


@lru_cache(maxsize=1024)
def parse_question_cues(prompt: str) -> QuestionCues:
    """Return the cues of the last question in `prompt`, or of its end if it has no question mark."""
    text = normalize_characters(prompt[-1500:])
    questions = [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence.endswith("?")]
    question = (questions[-1] if questions else text)[-400:].strip().lower()
    answer_types = (name for name, pattern in _TYPE_PATTERNS.items() if pattern.search(question))
    counted_noun = _COUNTED_NOUN.search(question)
    object_verbs = frozenset(_OBJECT_QUESTION.findall(question)) - {"doing"}
    if not _ACTION_QUESTION.search(question):
        # In "What animal is eating?", the answer is the subject.
        object_verbs |= {verb for verb in _OBJECT_VERBS if verb.removesuffix("s") not in question}
    return QuestionCues(
        next(answer_types, "unknown"),
        collect_word_keys(_ALTERNATIVES.sub(" ", question)),
        collect_word_keys(counted_noun[1]) if counted_noun else frozenset(),
        object_verbs,
    )


def collect_word_keys(text: str) -> frozenset[str]:
    """Return the stems of the content words and numbers in `text`."""
    tokens = (token for token in tokenize_words(text) if text[token.start : token.end].lower() not in FUNCTION_WORDS)
    return frozenset(re.sub(r"(?<=[a-z]{3})(?:(?<=r)r|(?<=t)t)?(?:e|ed|ing)$", "", token.key) for token in tokens)
