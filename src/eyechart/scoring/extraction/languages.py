"""Find the answer in a reply that is neither English nor Chinese, with the words of languages.toml."""

import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import islice
from typing import NamedTuple

from eyechart.scoring.extraction.mention_ranking import Mention, Priority, get_context
from eyechart.scoring.extraction.vocabulary import normalize_characters

_LETTER = r"[^\W\d_a-z]|[a-z\u0300-\u036f\u0900-\u0963]"  # `\w` omits combining marks
_WORD = re.compile(r"[^\W\d_]{2,}")
# Common words that no major language shares with English.
_ENGLISH = re.compile(
    r"\b(?:the|and|or|this|that|these|there|it|its|they|you|with|from|because|since|which|not|but|than|are|would"
    r"|could|should|must|can|cannot|does|have|one|only|maybe|perhaps|[a-z]{3,}(?:ably|ally|ely|tly|rly|ously)|think"
    r"|believe|guess|say|sure|seems?|looks?|appears?|shows?|shown|fits?|matches|describes"
    r"|right|wrong|answers?|choices?|choose|pick|picture|wait|sorry|selected|prefer|good|yes"
    r"|closer|better|result|verdict|output|response|based|here|what|rather|instead|both|either|neither|let)\b"
    r"|: (?:in)?correct\b|\b(?:is|be) (?:an?|(?:in)?correct|best|more|most|my|[a-z]+(?:ed|ing|ble|er))\b",
    re.I,
)
_CHINESE = re.compile("[\u4e00-\u9fff]")
_KANA_OR_HANGUL = re.compile("[\u3040-\u30ff\uac00-\ud7af]")
_CLAUSE_BREAK = re.compile(r"[.,;!?،؟।、\n]")
_SENTENCE_BREAK = re.compile(r"[.!?؟।\n]")
_CLAUSE = re.compile(r"[^.,;!?،؟।、\n]+")
_LABEL_WITH_PHRASE = re.compile(r"\W{0,4}(?:[Oo]ption )?[A-Z]\**(?:[:,]| [(-]) ?\w+ \w")
_PADDING = " *_\"'()[]⟦⟧¡«»:-"


class Language(NamedTuple):
    """A table of languages.toml, which describes the fields."""

    yes: re.Pattern[str]
    no: re.Pattern[str]
    cues: re.Pattern[str]
    copulas: re.Pattern[str]
    fillers: re.Pattern[str]
    conjunctions: re.Pattern[str]
    alternatives: re.Pattern[str]
    negations: re.Pattern[str]
    hedges: re.Pattern[str]


@cache
def load_languages() -> list[Language]:
    tables = tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8")).values()
    return [
        Language(*(_compile_words(table[field], table.get("is_spaced", True)) for field in Language._fields))
        for table in tables
    ]


def _compile_words(words: str, is_spaced: bool) -> re.Pattern[str]:
    patterns = []
    for word in sorted(normalize_characters(words).split("|"), key=len, reverse=True):
        start = f"(?<!{_LETTER})" if is_spaced and not word.startswith("'") else ""
        end = f"(?!{_LETTER})" if is_spaced and not word.endswith("'") else ""
        patterns.append(start + re.escape(word).replace(r"\*", f"(?:{_LETTER}){{0,9}}") + end)
    return re.compile("|".join(patterns), re.I)


def is_other_language(text: str, prompt: str, mentions: Sequence[Mention]) -> bool:
    """Whether the words of `text` outside `mentions` may be neither English nor Chinese."""
    if _KANA_OR_HANGUL.search(text):
        return True
    if _CHINESE.search(text):
        return False
    prose = _blank_mentions(text, mentions)
    words = [word for word in _WORD.findall(prose) if word.lower() not in ("option", "image")]
    min_english_count = math.ceil(len(words) / 12)
    if len(list(islice(_ENGLISH.finditer(prose), min_english_count))) == min_english_count:
        return False
    # An English noun phrase has no function word either, but an option letter can only be its label.
    if not prose.isascii() or (prompt and not _ENGLISH.search(prompt.partition("\n")[0])):
        return True
    prose = re.sub(r", no [a-z]+\W?\Z", "", prose)
    if any(language.negations.search(prose) or language.cues.search(prose) for language in load_languages()):
        return True
    labels = [mention for mention in mentions if mention.is_label]
    return len(labels) > 1 or bool(labels and not _LABEL_WITH_PHRASE.match(text))


def is_negated(text: str, start: int, end: int, prompt: str) -> bool:
    """Whether the clause around `text[start:end]` is in another language and has one of its negations."""
    before, after = get_context(text, start, end)
    clause = f"{_CLAUSE_BREAK.split(before)[-1]} {_CLAUSE_BREAK.split(after)[0]}"
    if clause.isascii() and len(_WORD.findall(clause)) < 3:
        return False  # "No 5"
    return is_other_language(clause, prompt, []) and any(
        language.negations.search(clause) for language in load_languages()
    )


def _blank_mentions(text: str, mentions: Sequence[Mention]) -> str:
    characters = list(text)
    for mention in mentions:
        characters[mention.start : mention.end] = " " * (mention.end - mention.start)
    return "".join(characters)


def rank_in_other_languages(text: str, mentions: list[Mention]) -> list[Mention]:
    """Set the priorities again, after `rank_mentions`. A mention among unknown words is ignored. Mutates `mentions`."""
    prose = _blank_mentions(text, mentions)
    mentions = _merge_lists(text, mentions)
    for mention in mentions:
        before, after = get_context(prose, mention.start, mention.end)
        priorities = _compute_priorities(before, after)
        # "B. ..." and "Vastaus: B" need no knowledge of the language.
        is_label_line = mention.priority >= Priority.LINE_START and not before.strip(_PADDING)
        is_sole_label = len(mentions) == 1 and after.startswith((".", ")"))
        is_label_line = is_label_line and (mention.end - mention.start > 2 or is_sole_label)
        is_field = len(mentions) == 1 and re.fullmatch(r"\w+ ?:[ (\n]*", before) and not after.strip(" .)")
        if Priority.NEGATED in priorities:
            mention.priority = Priority.NEGATED
        elif Priority.DECLARED in priorities:
            mention.priority = Priority.DECLARED
        elif mention.priority in (Priority.DECLARED, Priority.FULL_LINE) or is_label_line:
            continue
        elif is_field or Priority.ASSERTED in priorities:
            mention.priority = Priority.ASSERTED
        else:
            mention.priority = Priority.IGNORED
    return mentions


def is_function_word(text: str, mention: Mention) -> bool:
    """Whether the mention is a one-letter word, such as the Portuguese article in "A resposta é a B"."""
    word = text[mention.start : mention.end]
    if not mention.is_label or len(word) > 1:
        return False
    before, after = get_context(text, mention.start, mention.end)
    if word.islower():
        return after[:1] in (" ", "'")
    is_sentence_start = not _SENTENCE_BREAK.split(before)[-1].strip()
    return is_sentence_start and word in "AEIOY" and bool(re.match(r" (?![eoy] )[a-zà-ÿ]{4}", after))


def _merge_lists(text: str, mentions: list[Mention]) -> list[Mention]:
    merged = mentions[:1]
    for mention in mentions[1:]:
        previous = merged[-1]
        gap = text[previous.end : mention.start]
        if len(gap) <= 30 and (list_kind := _classify_gap(gap)):
            previous.values |= mention.values
            previous.end = mention.end
            if list_kind == "alternatives":
                previous.values.add(None)
        else:
            merged.append(mention)
    return merged


@lru_cache(maxsize=1024)
def _classify_gap(gap: str) -> str | None:
    """Return the kind of word that joins two mentions, or None if `gap` has other words too."""
    for language in load_languages():
        for kind, words in (("alternatives", language.alternatives), ("conjunctions", language.conjunctions)):
            if words.search(gap) and not language.fillers.sub("", words.sub("", gap)).strip(_PADDING + ","):
                return kind
    return None


@lru_cache(maxsize=1024)
def _compute_priorities(before: str, after: str) -> set[Priority]:
    return {_compute_priority(language, before, after) for language in load_languages()}


def _compute_priority(language: Language, before: str, after: str) -> Priority:
    left = _CLAUSE_BREAK.split(before.rstrip() if before.rstrip().endswith(":") else before)[-1]
    right = _CLAUSE_BREAK.split(after)[0]
    if language.negations.search(f"{left} {right}"):
        return Priority.NEGATED
    is_question = after[len(right) :].startswith(("?", "؟"))
    is_hedged = language.hedges.search(f"{_SENTENCE_BREAK.split(before)[-1]} {right}")
    if is_question or is_hedged or language.alternatives.match(after.lstrip(" ,")):
        return Priority.IGNORED
    if _has_only_known_words(language, f"{left} {right}"):
        if language.cues.search(f"{left} {right}"):
            return Priority.DECLARED
        return Priority.ASSERTED if language.copulas.search(f"{left} {right}") else Priority.IGNORED
    # Unknown words may precede the copula and follow the answer: "La respuesta a la pregunta es B porque".
    link_end = max((copula.end() for copula in language.copulas.finditer(left)), default=0)
    if link_end and language.cues.search(left) and _has_only_known_words(language, left[link_end:]):
        return Priority.DECLARED
    return Priority.IGNORED


def _has_only_known_words(language: Language, text: str) -> bool:
    for words in (language.cues, language.copulas, language.fillers):
        text = words.sub(" ", text)
    return not text.strip(_PADDING)


def find_yes_no_words(text: str) -> Iterator[Mention]:
    """Yield each clause that is a word for yes or no, alone or after a cue such as "Antwort:"."""
    languages = load_languages()
    for clause in _CLAUSE.finditer(text):
        content = clause[0].strip(_PADDING)
        if not 0 < len(content) <= 60 or text.startswith(("?", "؟"), clause.end()):
            continue
        offset = clause.start() + clause[0].index(content)
        rest = _SENTENCE_BREAK.split(text[clause.end() : clause.end() + 100])[0]
        for language in languages:
            if mention := _match_yes_no(language, content, offset):
                if mention.values == {"no"} and any(other.hedges.search(rest) for other in languages):
                    mention.priority = Priority.IGNORED  # "No, no puedo decirlo"
                yield mention
                break


def _match_yes_no(language: Language, clause: str, offset: int) -> Mention | None:
    for value, words in (("no", language.no), ("yes", language.yes)):
        if words.fullmatch(clause):
            return Mention({value}, offset, offset + len(clause), priority=Priority.LINE_START)
        if language.cues.search(clause) and (word := words.search(clause, 1)):
            prefix = clause[: word.start()]
            if language.cues.search(prefix) and _has_only_known_words(language, f"{prefix} {clause[word.end() :]}"):
                return Mention({value}, offset + word.start(), offset + word.end())
    return None
