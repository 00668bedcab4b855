"""Find and rank the mentions of options: their letters, their texts and their positions."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from eyechart.scoring.extraction.formulas import find_formulas, is_formula, is_operand
from eyechart.scoring.extraction.languages import is_function_word, is_other_language, rank_in_other_languages
from eyechart.scoring.extraction.mention_ranking import Mention, Priority, get_context, rank_mentions
from eyechart.scoring.extraction.patterns import ANSWER_CUE, REFUSAL
from eyechart.scoring.extraction.preprocessing import convert_to_prose
from eyechart.scoring.extraction.vocabulary import HAN, Vocabulary, find_names, get_vocabulary, normalize_name

_UNSPACED = HAN + "\u0e00-\u0e7f\uac00-\ud7af"  # a word of these scripts may touch a letter
# A single letter that is not part of "B-2", "3D", "20°C", "U.S.A.", "N/A", "C++" or "A × h".
_LETTER = re.compile(
    rf"(?<![^\W_{_UNSPACED}])(?<![°&])(?<![a-zA-Z0-9][-'_])(?<!_\{{)(?<!\b[A-Za-z]\.)(?<!N/)(?!N/A)[A-Za-z]"
    rf"(?![^\W_{_UNSPACED}]|(?!'d[iıu]r)[-'&_][a-zA-Z0-9{{]|[+#]|\.[A-Za-z]\.| ?[×^]| times)"
)
# A word that follows the article "a" or the pronoun "I", but not an option label.
_NEXT_WORD = re.compile(
    r" (?!(?:is|and|or|nor|because|since|as|seems|looks|appears|fits|matches|shows|has|does|for|with|but|[A-H]"
    r"|best(?= \w+s\b)|(?:more|most)(?= \w+ly \w+s\b)|corresponds"
    r"|(?:would|must|should|can) be (?:the|my|correct|right|wrong))\b)[a-zA-Z0-9]"
)
_LABEL_PREFIX = re.compile(r"(?:option|choice|letter|answer|image|picture|but|选项|图|^|[(.,!?\n]) ?$", re.I)
_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_NUMERAL = "([0-9][0-9]?(?![0-9])|[一二三四五六七八九十])"
_POSITION = re.compile(
    rf"(?:\b(?:image|picture|photo|figure) ?#?|图[片像]? ?){_NUMERAL}|第 ?{_NUMERAL} ?[张幅个](?:图[片像]?)?"
    rf"|\b(?:(\d\d?)(?:st|nd|rd|th)|({'|'.join(_ORDINALS)})) (?:image|picture|photo(?:graph)?|painting|one|option)\b",
    re.I | re.A,
)
_NO_OPTION = re.compile(r"(?:none|neither|all) of (?:the|these|them|those)\b|以上(?:选项)?[都均]不|没有正确", re.I)
_POSITION_LABEL = re.compile(rf"\b({'|'.join(_ORDINALS)}) (?:image|picture|photo)\*{{0,2}} \(([A-J])\)", re.I)


def find_option_mentions(
    text: str, options: Sequence[str], is_lettered: bool, prompt: str, vocabulary: Vocabulary | None, is_truncated: bool
) -> tuple[list[Mention], bool]:
    """Return the ranked mentions in `text`, in order, and whether the text is English or Chinese."""
    options_by_letter = dict(zip(ascii_uppercase, options, strict=False))
    positions = [_POSITION.fullmatch(option.lower().removeprefix("the ")) for option in options]
    letters = {
        _parse_position(match): letter for letter, match in zip(ascii_uppercase, positions, strict=False) if match
    }
    if len(letters) == len(options):
        # "the third one" and "image 3" name the option "the third image". "The third option" does not.
        mentions = [
            mention
            for mention in _find_positions(text, letters)
            if mention.values != {None} and not text.endswith("option", 0, mention.end)
        ]
    else:
        mentions = _find_texts(text, options_by_letter, vocabulary, is_truncated)
    if is_lettered:
        mentions = _add_labels(text, options_by_letter, mentions)
    if not any(options):
        mentions += _find_positions(text, dict(enumerate(options_by_letter)))
    if mentions and is_other_language(text, prompt, mentions):
        mentions = [mention for mention in mentions if not is_function_word(text, mention)]
        return rank_in_other_languages(text, rank_mentions(text, mentions, is_truncated)), False
    mentions += _find_retractions(text, max((mention.end for mention in mentions), default=0))
    return rank_mentions(text, mentions, is_truncated), True


def _find_texts(text: str, options: dict[str, str], vocabulary: Vocabulary | None, is_truncated: bool) -> list[Mention]:
    formulas = {letter: option for letter, option in options.items() if is_formula(option)}
    mentions = list(find_formulas(text, formulas))
    formula_offsets = {offset for mention in mentions for offset in range(mention.start, mention.end)}
    options = {letter: convert_to_prose(option) if "\\" in option else option for letter, option in options.items()}
    names = get_vocabulary(tuple(option for letter, option in options.items() if letter not in formulas))
    for spellings, start, end in find_names(text, [names, vocabulary] if vocabulary else [names], is_truncated):
        if formula_offsets.isdisjoint(range(start, end)):
            mentions.append(
                Mention({letter for letter in options if options[letter] in spellings} or {None}, start, end)
            )
    return [mention for mention in mentions if not is_operand(text, mention)]


def _add_labels(text: str, options: dict[str, str], mentions: list[Mention]) -> list[Mention]:
    """Add the option letters. One that is also an option's text is a label, unless it follows that option's label."""
    long_mentions = [mention for mention in mentions if mention.end - mention.start > 1]
    covered_offsets = {offset for mention in long_mentions for offset in range(mention.start, mention.end)}
    short_mentions = {mention.start: mention for mention in mentions if mention.start not in covered_offsets}
    if any(options.values()):
        covered_offsets.update(_find_position_labels(text, options))
    labels: list[Mention] = []
    for match in _LETTER.finditer(text):
        letter = match[0].upper()
        start, end = match.span()
        if start in covered_offsets or not _is_label(match[0], *get_context(text, start, end)):
            continue
        if match[0].islower() and (letter not in options or "=" in text[max(0, start - 2) : end + 2]):
            continue  # a variable or a unit
        if mention := short_mentions.get(start):
            has_label = labels and start - labels[-1].end < 4 and labels[-1].values == mention.values
            if has_label or letter not in options:
                continue
            del short_mentions[start]
        labels.append(Mention({letter if letter in options else None}, start, end, is_label=True))
    return [*labels, *short_mentions.values(), *long_mentions]


def _find_position_labels(text: str, options: dict[str, str]) -> Iterator[int]:
    """Yield the offset of B in "the second image (B)" if another option has that text: B then only counts images."""
    has_positions = any(_POSITION.search(option) for option in options.values())
    for match in _POSITION_LABEL.finditer(text) if has_positions else ():
        ordinal = match[1].lower()
        is_position = ordinal in _ORDINALS and match[2] == ascii_uppercase[_ORDINALS.index(ordinal)]
        if is_position and ordinal not in options.get(match[2], "").lower():
            yield match.start(2)


def _is_label(letter: str, before: str, after: str) -> bool:
    if letter not in "AaIi" or not _NEXT_WORD.match(after):
        return True
    return before.lower().endswith("option ") or (letter == "A" and bool(re.search("[a-z] $", before)))


def _find_positions(text: str, letters_by_index: dict[int, str]) -> Iterator[Mention]:
    for match in _POSITION.finditer(text):
        yield Mention({letters_by_index.get(_parse_position(match))}, *match.span())


def _parse_position(match: re.Match[str]) -> int:
    word = match[match.lastindex or 0].lower()
    return _ORDINALS.index(word) if word in _ORDINALS else int(normalize_name(word)) - 1


def _find_retractions(text: str, start: int) -> Iterator[Mention]:
    """A final "Answer: none of these" overrides the earlier mentions."""
    for cue in ANSWER_CUE.finditer(text, start):
        after = text[cue.end() : cue.end() + 60].lstrip(" *")
        if _NO_OPTION.match(after) or REFUSAL.match(after.removeprefix("I ")):
            yield Mention({None}, cue.end(), min(len(text), cue.end() + 60))


def is_candidate(text: str, mention: Mention, is_truncated: bool) -> bool:
    """Names that are not options, and letters in prose ("vitamin C"), need a high priority."""
    if mention.values == {None}:
        return mention.priority >= Priority.FULL_LINE
    if not Priority.IGNORED < mention.priority < Priority.ASSERTED:
        return True
    before, _ = get_context(text, mention.start, mention.end)
    has_prefix = bool(_LABEL_PREFIX.search(before[-12:]))
    if is_truncated and has_prefix and _LETTER.match(text, mention.start):
        return False  # "Option A has sails, and" is a truncated review of the options
    return has_prefix or not mention.is_label or mention.end - mention.start > 1
