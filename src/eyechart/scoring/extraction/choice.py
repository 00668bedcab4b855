"""Parse the answer to a multiple-choice question."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from eyechart.scoring.extraction.formulas import match_option_value
from eyechart.scoring.extraction.mention_ranking import Mention, Priority, get_context, get_rule, select_mention
from eyechart.scoring.extraction.option_mentions import find_option_mentions, is_candidate
from eyechart.scoring.extraction.patterns import CLAUSE_END, REFUSAL, REVISION
from eyechart.scoring.extraction.preprocessing import (
    UNREADABLE,
    Extraction,
    find_answer_region,
    find_statements,
    remove_markup,
)
from eyechart.scoring.extraction.verdicts import find_verdict
from eyechart.scoring.extraction.vocabulary import Vocabulary, normalize_characters, normalize_name
from eyechart.scoring.extraction.yes_no import extract_yes_no, parse_yes_no

# The commonest replies, each with the option count that it needs.
_BARE_LETTERS = {
    prefix + letter + suffix: (index + 1, Extraction(letter, (len(prefix), len(prefix) + 1), "exact"))
    for index, letter in enumerate(ascii_uppercase)
    for prefix in ("", " ", "(", "**", "Answer: ", "The answer is ")
    for suffix in ("", ".", "\n", ")", "**")
}
_OPTION_WORD = re.compile(r"(?:option|choice|image|picture|that|think|believe|is|be|^|[(.,!?\n]) ?\Z", re.I)
_NO_MATCH = re.compile(
    r"\bnone of the (?:\w+ ){0,2}(?:options|choices)|\bnot (?:\w+ ){0,2}(?:in|among|one of) the (?:\w+ ){0,2}(?:options"
    r"|choices)",
    re.I,
)
_COMPUTED_VALUE = re.compile(r"⟦|.?[$-]{0,2}(?:[\d√π⟦]|sqrt|frac)", re.S)
_LIKEWISE = re.compile(r"[^.,;\n]*\b(?:also|too|either|as well)\b")  # "A is wrong. B is also off."
_RESULT = re.compile(r"(?:\b(?:is|are|be)|[=≈]) [*$]{0,3}-?\d")
_FIRST_SENTENCE = re.compile(r".{0,400}?(?:[.!?]\s|\n|\Z)")


def parse_choice(
    reply: str,
    options: Sequence[str],
    *,
    is_lettered: bool = True,
    prompt: str = "",
    vocabulary: Vocabulary | None = None,
    is_truncated: bool = False,
) -> Extraction:
    """Return the letter of the chosen option, or UNREADABLE if `reply` chooses no single option.

    Args:
        options: Empty strings if the options are images.
        is_lettered: Whether the prompt labels the options. If not, letters in `reply` are ignored.
        prompt: Used to remove echoes.
        vocabulary: The benchmark's names. A longer name hides an option that it contains.
        is_truncated: Whether `reply` reached the token limit.
    """
    bare_letter = _BARE_LETTERS.get(reply)
    if bare_letter and is_lettered and bare_letter[0] <= len(options) and (len(reply) <= 2 or not is_truncated):
        return bare_letter[1]
    # Fast paths for " b", "B. plum" and "plum".
    letters = ascii_uppercase[: len(options)]
    stripped = reply.strip().removesuffix(".")
    index = letters.find(stripped[0].upper()) if is_lettered and stripped else -1
    if index < 0 or not (len(stripped) == 1 or (not is_truncated and stripped[1:] == ". " + options[index])):
        lowercase_options = [option.lower() for option in options[: len(letters)]]
        lowercase_reply = stripped.lower()
        if not stripped or is_truncated or lowercase_options.count(lowercase_reply) != 1:
            return _parse_prose(reply, options[: len(letters)], is_lettered, prompt, vocabulary, is_truncated)
        index = lowercase_options.index(lowercase_reply)
    start = reply.find(stripped)
    return Extraction(letters[index], (start, start + len(stripped)), "exact")


def extract_choice(
    reply: str,
    options: Sequence[str],
    *,
    is_lettered: bool = True,
    prompt: str = "",
    vocabulary: Vocabulary | None = None,
    is_truncated: bool = False,
) -> str | None:
    """Return only the prediction of `parse_choice`."""
    return parse_choice(
        reply, options, is_lettered=is_lettered, prompt=prompt, vocabulary=vocabulary, is_truncated=is_truncated
    ).prediction


def _parse_prose(
    reply: str,
    options: Sequence[str],
    is_lettered: bool,
    prompt: str,
    vocabulary: Vocabulary | None,
    is_truncated: bool,
) -> Extraction:
    region = find_answer_region(reply, prompt, options, is_truncated)
    prose = remove_markup(region.content)
    is_truncated = region.is_truncated
    option_a = options[0] if options else ""
    if is_truncated and option_a and prose.text[2:].strip() == normalize_characters(option_a) and prose.text[:1] == "A":
        return UNREADABLE  # "A. pear" may be the start of a list of the options
    if prose.text.startswith("A: ") and not normalize_name(prose.text[3:200]).startswith(normalize_name(option_a)[:20]):
        prose = prose.slice(3)  # the "A:" of "Q: ... A: ..."
    text = prose.text
    mentions, is_known_language = find_option_mentions(text, options, is_lettered, prompt, vocabulary, is_truncated)
    mentions = _remove_superseded(text, mentions)
    has_list = any(mention.is_label and len(mention.values) > 1 for mention in mentions)
    verdict = None
    if is_known_language and _needs_verdict(text, mentions):
        subjects = [mention for mention in mentions if _can_be_subject(text, mention, options)]
        verdict = find_verdict(text, subjects, "\n".join([prompt, *options]), is_truncated)
    mentions = _remove_passing_mentions(
        text, [mention for mention in mentions if is_candidate(text, mention, is_truncated)]
    )
    if verdict:
        mention, rule = verdict
    elif selected := select_mention(text, mentions):
        mention, rule = selected, get_rule(text, selected)
    elif has_list or any(mention.priority > Priority.IGNORED for mention in mentions):
        return UNREADABLE
    else:
        extraction = UNREADABLE if mentions else match_option_value(region, options, prompt)
        return extraction if extraction.prediction else _parse_polarity(reply, options, prompt, is_truncated)
    (letter,) = mention.values
    if letter is None:
        return UNREADABLE
    return Extraction(letter, prose.get_source_span(mention.start, mention.end), region.rule or rule)


def _remove_superseded(text: str, mentions: list[Mention]) -> list[Mention]:
    """Remove the mentions before a result that is no option: a box, a computed number or "none of the options"."""
    if not mentions or (mentions[-1].is_label and mentions[-1].priority == Priority.DECLARED):
        return mentions
    cutoff = max((match.start() for match in _NO_MATCH.finditer(text)), default=0)
    last_end = mentions[-1].end
    remainder = text[last_end:]
    if any(_COMPUTED_VALUE.match(remainder, statement.start - 1) for statement in find_statements(remainder)):
        cutoff = max(cutoff, last_end)
    # A number in the working, between the first sentence and that of the last result, is intermediate.
    result_start = max((match.start() for match in _RESULT.finditer(text)), default=0)
    working_start = len(_get_first_sentence(text))
    working_end = max(text.rfind(". ", 0, result_start), text.rfind("\n", 0, result_start))
    remaining = []
    for mention in mentions:
        is_explicit = mention.priority in (Priority.DECLARED, Priority.FULL_LINE)
        if mention.is_label:
            is_superseded = mention.end <= cutoff and mention.priority <= Priority.ASSERTED
        else:
            is_in_working = working_start <= mention.start < working_end and text[mention.start].isdigit()
            is_superseded = mention.end <= cutoff or (is_in_working and not is_explicit)
        if not is_superseded:
            remaining.append(mention)
    return remaining


def _get_first_sentence(text: str) -> str:
    sentence = _FIRST_SENTENCE.match(text)
    return sentence[0] if sentence else ""


def _needs_verdict(text: str, mentions: list[Mention]) -> bool:
    """Whether the reply neither declares its answer, nor starts with it as a line, nor revises it."""
    if not mentions or any(mention.priority == Priority.DECLARED for mention in mentions):
        return False
    return not _is_opening_line(mentions[0]) and not REVISION.search(text)


def _is_opening_line(mention: Mention) -> bool:
    return mention.priority in (Priority.LINE_START, Priority.FULL_LINE) and mention.start < 12


def _can_be_subject(text: str, mention: Mention, options: Sequence[str]) -> bool:
    """A letter after a noun ("point B") is an option only if the options name their own letters, or are images."""
    if mention.values == {None}:
        return False
    if not mention.is_label or mention.end - mention.start > 1:
        return True
    letter = text[mention.start]
    option = options[ascii_uppercase.index(letter)] if letter in mention.values else None
    if option is not None and (not option or letter in option.split()):
        return True
    return bool(_OPTION_WORD.search(get_context(text, mention.start, mention.end)[0][-12:]))


def _remove_passing_mentions(text: str, mentions: list[Mention]) -> list[Mention]:
    """An option must be asserted if the reply negates it elsewhere, or opens with a refusal or with another letter."""
    has_opening_label = bool(mentions) and mentions[0].is_label and _is_opening_line(mentions[0])
    refusal = REFUSAL.search(_get_first_sentence(text))
    is_refused = refusal is not None and not any(mention.start < refusal.end() <= mention.end for mention in mentions)
    negated = {value for mention in mentions if mention.priority == Priority.NEGATED for value in mention.values}
    is_all_negated = all(mention.values <= negated for mention in mentions if mention.priority > Priority.IGNORED)
    remaining = []
    for mention in mentions:
        _, after = get_context(text, mention.start, mention.end)
        is_clause_end = CLAUSE_END.match(after)
        if has_opening_label and len(mentions[0].values) > 1 and not mention.is_label:
            is_passing = mention.priority != Priority.DECLARED  # it does not resolve "B. <text of A>"
        elif mention.priority == Priority.CONCLUDED:
            is_passing = has_opening_label and not (mention.is_label or is_clause_end)
        elif mention.priority == Priority.ASSERTED:
            is_passing = is_refused and not is_clause_end
        else:
            is_rejected = is_refused or is_all_negated or bool(negated and _LIKEWISE.match(after))
            is_passing = is_rejected and Priority.IGNORED < mention.priority < Priority.ASSERTED
        if not is_passing:
            remaining.append(mention)
    return remaining


def _parse_polarity(reply: str, options: Sequence[str], prompt: str, is_truncated: bool) -> Extraction:
    """Parse the reply as yes or no if one option means yes and one means no."""
    polarities = [extract_yes_no(option) for option in options] if len(options) <= 3 else []
    if polarities.count("yes") == polarities.count("no") == 1:
        extraction = parse_yes_no(reply, prompt=prompt, is_truncated=is_truncated)
        if extraction.prediction:
            return Extraction(
                ascii_uppercase[polarities.index(extraction.prediction)], extraction.span, extraction.rule
            )
    return UNREADABLE
