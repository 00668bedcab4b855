"""Parse the answer to a question whose gold is a set of options."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from eyechart.scoring.extraction.mention_ranking import Mention, Priority, apply_revision
from eyechart.scoring.extraction.option_mentions import find_option_mentions, is_candidate
from eyechart.scoring.extraction.preprocessing import UNREADABLE, Extraction, find_answer_region, remove_markup
from eyechart.scoring.extraction.vocabulary import Vocabulary

_LETTER_LIST = re.compile(r"\s*+([A-Z](?:(?:, ?| )?[A-Z]){0,25})\.?\s*+")
_LETTER_RUN = re.compile(r"(?<![A-Za-z\d])[A-Z]{2,26}(?![A-Za-z\d])")
_OPEN_END = re.compile(r"\W{0,9}(?:and?|&)?\W{0,9}\Z")
_SENTENCE_END = re.compile(r"[.!?]\s|\n|\b(?:because|since|while|whereas)\b")
_ADDITION = re.compile(r"\b(?:also|too|as well|addition\w*|so (?:is|are|does))\b|也|还有", re.I)
_QUALIFIER = re.compile(r"\b(?:or|maybe|perhaps|possibly|might|except|through|to [A-Z])\b|或|可能|除", re.I)


def parse_multiselect(
    reply: str,
    options: Sequence[str],
    *,
    is_lettered: bool = True,
    prompt: str = "",
    vocabulary: Vocabulary | None = None,
    is_truncated: bool = False,
) -> Extraction:
    """Return the sorted letters of the selected options, such as "AC". The arguments are as for `parse_choice`."""
    letters = set(ascii_uppercase[: len(options)])
    if is_lettered and not is_truncated and (terse := _LETTER_LIST.fullmatch(reply)) and terse[1] not in options:
        selected = re.findall("[A-Z]", terse[1])
        if letters.issuperset(selected) and len(set(selected)) == len(selected):
            return Extraction("".join(sorted(selected)), terse.span(1), "exact")
    region = find_answer_region(reply, prompt, options, is_truncated)
    prose = remove_markup(region.content)
    if is_lettered:
        prose = prose.substitute(_LETTER_RUN, lambda run: _split_letter_run(run[0], letters, options))
    text = prose.text
    mentions, is_known_language = find_option_mentions(
        text, options, is_lettered, prompt, vocabulary, region.is_truncated
    )
    mentions = [mention for mention in apply_revision(text, mentions) if mention.priority > Priority.IGNORED]
    declarations = {frozenset(mention.values) for mention in mentions if mention.priority == Priority.DECLARED}
    if len(declarations) > 1 and not is_known_language:
        return UNREADABLE  # a later statement may add to an earlier one or replace it
    group = _select_group(text, mentions, region.is_truncated)
    values = {value for mention in group for value in mention.values}
    if not group or None in values:
        return UNREADABLE
    start, end = group[0].start, group[-1].end
    if region.is_truncated and (_OPEN_END.match(text, end) or group[-1].priority < Priority.DECLARED):
        return UNREADABLE  # the list may continue
    if values == letters and group[0].priority < Priority.CONCLUDED and "\n" in text[start:end]:
        return UNREADABLE  # a copy of the options
    prediction = "".join(sorted(filter(None, values)))
    return Extraction(prediction, prose.get_source_span(start, end), region.rule or group[0].priority.name.lower())


def _split_letter_run(run: str, letters: set[str], options: Sequence[str]) -> str:
    """Rewrite "AC" as "A,C", unless it is a word of an option."""
    is_list = letters.issuperset(run) and len(set(run)) == len(run) and not any(run in option for option in options)
    return ",".join(run) if is_list else run


def _select_group(text: str, mentions: list[Mention], is_truncated: bool) -> list[Mention]:
    """Return the mentions that form the answer, or none if it is unclear whether another mention belongs to it."""
    candidates = [mention for mention in mentions if is_candidate(text, mention, is_truncated)]
    if not candidates:
        return []
    max_priority = max(mention.priority for mention in candidates)
    group = [mention for mention in candidates if mention.priority == max_priority]
    if max_priority == Priority.DECLARED:
        group = _extend_declaration(text, group, mentions)
    is_explicit = max_priority == Priority.DECLARED or (max_priority == Priority.FULL_LINE and len(group) == 1)
    values = {value for mention in group for value in mention.values}
    others = [mention for mention in mentions if not mention.values <= values]
    if not is_explicit:
        is_review = len(group) > 1 and max_priority < Priority.FULL_LINE
        return [] if others or is_review or _QUALIFIER.search(text) else group
    end = group[-1].end
    boundary = _SENTENCE_END.search(text, end)
    sentence_end = boundary.start() if boundary else len(text)
    for mention in others:
        is_addition = _ADDITION.search(text[max(0, mention.start - 20) : mention.end + 30])
        if mention.start >= end and (mention.start < sentence_end or is_addition):
            return []
    return [] if _QUALIFIER.search(text, group[0].start, sentence_end) else group


def _extend_declaration(text: str, declarations: list[Mention], mentions: list[Mention]) -> list[Mention]:
    """Return the last declaration with the list items that continue it, one on each line."""
    group = declarations[-1:]
    if not re.search(r"\n[ *•(-]*(?:\d\. )?\Z", text[max(0, group[0].start - 12) : group[0].start]):
        return group
    for mention in mentions:
        if mention.start > group[-1].start and mention.priority >= Priority.LINE_START:
            gap = text[group[-1].end : mention.start]
            if any(line.strip() for line in gap.split("\n")[1:-1]):
                break
            group.append(mention)
    return group
