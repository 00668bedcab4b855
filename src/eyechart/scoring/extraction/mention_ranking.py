"""Rank the candidate answers that a reply mentions by their context, and select one."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from eyechart.scoring.extraction import patterns

_CONTEXT_LENGTH = 100  # characters on each side; the bound keeps the time linear
_STRIP_MARKUP = str.maketrans("", "", '*"_${}')


class Priority(IntEnum):
    NEGATED = 0  # "not a plum"
    IGNORED = 1  # "if it were a plum"
    INCIDENTAL = 2  # "next to a plum"
    NEUTRAL = 3  # "the plum has"
    OPENING = 4  # an out-of-vocabulary phrase that starts the reply
    ASSERTED = 5  # "it is a plum"
    LINE_START = 6  # "Plum, because"
    FULL_LINE = 7  # "Plum."
    CONCLUDED = 8  # "so it is a plum", "plum is correct"
    DECLARED = 9  # "Answer: plum"


@dataclass
class Mention:
    """A span with one candidate answer, or a list of them. The value None is an invalid answer."""

    values: set[str | None]
    start: int
    end: int
    is_label: bool = False  # the span contains an option's letter
    priority: Priority = Priority.DECLARED  # an upper bound until `rank_mentions` sets it


def get_context(text: str, start: int, end: int) -> tuple[str, str]:
    """Return the text before and after a span, without markup."""
    before = text[:start] if start <= _CONTEXT_LENGTH else "…" + text[start - _CONTEXT_LENGTH : start]
    return before.translate(_STRIP_MARKUP), text[end : end + _CONTEXT_LENGTH].translate(_STRIP_MARKUP)


def rank_mentions(text: str, mentions: Iterable[Mention], is_truncated: bool = False) -> list[Mention]:
    """Merge the adjacent mentions that belong together, and set each one's priority. Mutates `mentions`."""
    merged = _merge_mentions(text, sorted(mentions, key=lambda mention: mention.start), _is_label_pair)
    merged = _merge_mentions(text, merged, _is_list_pair)
    for mention in merged:
        before, after = get_context(text, mention.start, mention.end)
        priority = _compute_priority(before, after, is_truncated)
        if priority == Priority.NEUTRAL and text.endswith("**", 0, mention.start):
            priority = Priority.ASSERTED
        elif priority in (Priority.LINE_START, Priority.FULL_LINE):
            max_values = 1 if "\n" in text[mention.start : mention.end] else 2
            is_definition = mention.is_label and text.startswith(" is ", mention.start + 1)  # "A is a pear,"
            if len(mention.values) > max_values or is_definition:
                priority = Priority.NEUTRAL  # the reply repeats the options before it answers
        mention.priority = min(mention.priority, priority)
        if patterns.OR_AFTER.match(after) or patterns.OR_BEFORE.search(before[-30:]):
            mention.values.add(None)
    return merged


def _merge_mentions(
    text: str, mentions: list[Mention], can_merge: Callable[[str, Mention, Mention, str], bool]
) -> list[Mention]:
    merged = mentions[:1]
    for mention in mentions[1:]:
        previous = merged[-1]
        gap = text[previous.end : mention.start]
        if len(gap) <= 30 and can_merge(text, previous, mention, gap.translate(_STRIP_MARKUP)):
            label = previous if previous.is_label else mention
            is_ambiguous_text = can_merge is _is_label_pair and label.values <= previous.values & mention.values
            previous.values = label.values if is_ambiguous_text else previous.values | mention.values
            previous.end = mention.end
            previous.is_label |= mention.is_label
        else:
            merged.append(mention)
    return merged


def _is_label_pair(text: str, first: Mention, second: Mention, gap: str) -> bool:
    """Whether the mentions are a letter and an adjacent option text, even of different options."""
    gap_match = first.is_label != second.is_label and patterns.LABEL_GAP.fullmatch(gap)
    if not gap_match:
        return False
    if second.values <= first.values:
        return True
    _, after = get_context(text, second.start, second.end)
    is_complete = patterns.CLAUSE_END.match(after) or after.startswith(")") or patterns.ENDORSEMENT.match(after)
    return bool(is_complete and not gap_match["copula"] and (first.is_label or "." not in gap))


def _is_list_pair(text: str, first: Mention, second: Mention, gap: str) -> bool:
    _, after = get_context(text, second.start, second.end)
    is_repeat = second.values <= first.values
    if patterns.LINE_GAP.fullmatch(gap):
        before, _ = get_context(text, first.start, first.end)
        return bool(not is_repeat and patterns.LINE_START.search(before[-20:]) and patterns.CLAUSE_END.match(after))
    if not patterns.LIST_GAP.fullmatch(gap):
        return False
    if re.search("[,;]", gap) and "or" not in gap and patterns.VERB.match(after):
        return False  # "B, A is wrong" starts a new clause
    return second.is_label or is_repeat or bool(patterns.SEPARATOR.search(gap))


@lru_cache(maxsize=4096)
def _compute_priority(before: str, after: str, is_truncated: bool) -> Priority:
    clause = patterns.CLAUSE_BREAK.split(before)[-1]
    sentence = re.split(r"[.!?]\s|\n", before)[-1]
    if (patterns.QUESTION.match(sentence) and re.match(r"[^.!\n]*\?", after)) or re.match(r"[^.,\n]*吗", after):
        return Priority.IGNORED
    is_conditional = re.search("would|则|就", clause) or (sentence.startswith("If ") and "answer" not in clause)
    is_hypothetical = patterns.HYPOTHETICAL.search(sentence if is_conditional else clause)
    if is_hypothetical or patterns.CONDITION.match(after) or patterns.REFUSAL.search(clause):
        return Priority.IGNORED
    if patterns.NEGATION.search(clause):
        return Priority.NEGATED
    is_clause_end = patterns.CLAUSE_END.match(after)
    is_subject = not is_clause_end and patterns.VERB.match(after)
    cues = patterns.ANSWER_CUE.finditer(before)
    if not is_subject and any(patterns.FILLER.fullmatch(before, cue.end()) for cue in cues):
        return Priority.DECLARED
    if patterns.REJECTION.match(after):
        return Priority.NEGATED
    is_list_subject = is_subject and "\n" in before[-6:]
    is_asserted = not is_list_subject and patterns.ASSERTION.search(before[-40:])
    conclusion = not is_subject and patterns.CONCLUSION.search(sentence)
    is_concluded = conclusion and (is_asserted or patterns.FILLER.fullmatch(sentence, conclusion.end()))
    if is_concluded or patterns.ENDORSEMENT.match(after):
        return Priority.CONCLUDED
    if is_clause_end and patterns.LINE_START.search(before[-20:]):
        if is_truncated and patterns.LIST_HEADING.search(before):
            return Priority.IGNORED  # the first item of a truncated list
        return Priority.FULL_LINE if patterns.LINE_END.match(after) else Priority.LINE_START
    if is_asserted or (not sentence.strip() and patterns.LINE_END.match(after)):
        return Priority.ASSERTED
    if is_truncated and sentence != before:
        return Priority.IGNORED  # a weak mention after the first sentence of a truncated reply
    return Priority.INCIDENTAL if patterns.PREPOSITION.search(clause) else Priority.NEUTRAL


def apply_revision(text: str, mentions: list[Mention]) -> list[Mention]:
    """Remove the mentions that a correction such as "Wait, it is C" replaces or negates."""
    if revision_start := max((match.start() for match in patterns.REVISION.finditer(text)), default=0):
        revised = [mention for mention in mentions if mention.start > revision_start]
        negated = {value for mention in revised if mention.priority == Priority.NEGATED for value in mention.values}
        if any(mention.priority >= Priority.ASSERTED for mention in revised):
            mentions = revised
        mentions = [mention for mention in mentions if not mention.values <= negated]
    return mentions


def select_mention(text: str, mentions: list[Mention]) -> Mention | None:
    """Return the last declared mention, or else the first with the highest priority. A tie gives None."""
    mentions = apply_revision(text, mentions)
    max_priority = max((mention.priority for mention in mentions), default=Priority.IGNORED)
    if max_priority <= Priority.IGNORED:
        return None
    best = [mention for mention in mentions if mention.priority == max_priority]
    if max_priority == Priority.DECLARED:
        best = best[-1:]
    return best[0] if len({value for mention in best for value in mention.values}) == 1 else None


def select_answer(text: str, mentions: list[Mention]) -> str | None:
    """Return the value of `select_mention`."""
    mention = select_mention(text, mentions)
    return next(iter(mention.values)) if mention else None


def get_rule(text: str, mention: Mention) -> str:
    """Return the value of `Score.rule` for a mention that was selected by its priority."""
    is_boxed = "⟦" in text[max(0, mention.start - 3) : mention.start]
    return "boxed" if is_boxed else mention.priority.name.lower()
