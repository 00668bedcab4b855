"""Parse the answer to a yes/no question."""

import re

from eyechart.scoring.extraction.languages import find_yes_no_words, is_other_language
from eyechart.scoring.extraction.mention_ranking import Mention, Priority, get_rule, rank_mentions, select_mention
from eyechart.scoring.extraction.patterns import REFUSAL, REVISION
from eyechart.scoring.extraction.preprocessing import UNREADABLE, Extraction, find_answer_region, remove_markup
from eyechart.scoring.extraction.restatement import find_restatement
from eyechart.scoring.extraction.vocabulary import HAN

_EXACT_ANSWERS = {"yes": "yes", "no": "no", "true": "yes", "false": "no", "是的": "yes", "否": "no", "不是": "no"}
_BARE_ANSWERS = {
    spelling + suffix: Extraction(answer, (0, len(word)), "exact")
    for word, answer in _EXACT_ANSWERS.items()
    for spelling in (word, word.title())
    for suffix in ("", ".", "\n")
}
_CLAUSES = [
    f"{subject} {verb}" for subject in ("it", "there", "they", "he", "she") for verb in ("is", "are", "does", "do")
]
_BARE_ANSWERS |= {f"Yes, {clause}.": Extraction("yes", (0, 3), "line_start") for clause in _CLAUSES}
_BARE_ANSWERS |= {
    reply: Extraction("no", (0, len(reply) - 1), "full_line")
    for clause in _CLAUSES
    for reply in (f"No, {clause} not.", f"No, {clause}n't.")
}
_MAX_TERSE_LENGTH = 30
_SHORT_FORM = r"(?:it|there|they|he|she|this)(?: is| are| does| do| was| has|'s)"
_YES_NO = re.compile(
    rf"(?:(?<![a-z])(?<![a-z][-'])(?:(?P<no>no|nope|false|incorrect|(?:not|isn't) (?:true|correct)|not at all"
    rf"|{_SHORT_FORM}(?: not|n't)(?=[.!]?$)|(?:absolutely|definitely|certainly|of course) not)"
    rf"|yes|yeah|yep|yup|true|correct|^{_SHORT_FORM}(?=[.!]$))(?![a-z])"
    rf"|(?:(?<![{HAN}])|(?<=[案答法述][是为]|说法|陈述|描述|[是对]或|还是))(?:当然|确实|并)?"
    r"(?:(?P<han_no>不是|不对|不正确|不存在|不属于|没有|否定?|错误?|不)|是|对|正确|有|没错|存在|属于|肯定)的?[呢啊呀]?)"
    # The word must not be part of a phrase: "no dog", "false teeth" and "对不起" are not answers.
    r"(?=[ *_\"')\]⟧]*+(?:[^\w -]|-[ -]|$|或|还是)|\*{0,3} (?:or|and|because|since|but|as)\b"
    r"|(?<=no)\*{0,3} (?:it|its|this|that|there|they|the|he|she|i|no)\b|(?<=yes)\*{0,3} \w)",
    re.I,
)


def parse_yes_no(reply: str, *, prompt: str = "", is_truncated: bool = False) -> Extraction:
    """Return "yes", "no" or UNREADABLE. True and false count. The keywords are as for `parse_choice`."""
    if extraction := _BARE_ANSWERS.get(reply):
        return extraction
    stripped = reply.strip(" \n.。")
    if answer := _EXACT_ANSWERS.get(stripped.lower()):
        start = reply.find(stripped)
        return Extraction(answer, (start, start + len(stripped)), "exact")
    region = find_answer_region(reply, prompt, (), is_truncated)
    prose = remove_markup(region.content)
    text = prose.text
    mentions = [Mention({_get_polarity(match)}, *match.span()) for match in _YES_NO.finditer(text)]
    is_terse = len(text) < _MAX_TERSE_LENGTH and not (mentions and REFUSAL.search(text))
    mentions = [
        mention for mention in rank_mentions(text, mentions) if _is_candidate(text, mention, region.is_truncated)
    ]
    if ((is_terse and not mentions) or is_other_language(text, prompt, mentions)) and (
        words := list(find_yes_no_words(text))
    ):
        mentions = words + [mention for mention in mentions if mention.priority == Priority.DECLARED]
        mentions.sort(key=lambda mention: mention.start)
    for later_mention in mentions[1:]:
        if REVISION.match(text, later_mention.start - 2):  # "Yes. No, it's a dog."
            later_mention.priority = max(later_mention.priority, Priority.ASSERTED)
    if mentions:
        mention = select_mention(text, mentions)
        rule = get_rule(text, mention) if mention else None
    else:
        mention = find_restatement(text, prompt, region.is_truncated)
        rule = "restatement"
    if not mention or None in mention.values:
        return UNREADABLE
    return Extraction(
        next(iter(mention.values)), prose.get_source_span(mention.start, mention.end), region.rule or rule
    )


def extract_yes_no(reply: str, *, prompt: str = "", is_truncated: bool = False) -> str | None:
    """Return only the prediction of `parse_yes_no`."""
    return parse_yes_no(reply, prompt=prompt, is_truncated=is_truncated).prediction


def _get_polarity(match: re.Match[str]) -> str:
    return "no" if match["no"] or match["han_no"] else "yes"


def _is_candidate(text: str, mention: Mention, is_truncated: bool) -> bool:
    if mention.priority == Priority.DECLARED or len(mention.values) > 1:
        return True
    word = text[mention.start : mention.end].lower()
    after = text[mention.end : mention.end + 60]
    if re.match(r"\?|\. ?\d+\b(?! [a-z])", after) or (is_truncated and not after and word not in ("yes", "是", "对")):
        return False  # "No. 5", or the start of "there is no dog"
    if (
        word in ("no", "不")
        and re.match(", (?:sorry, )?(?:i|我)", after, re.I)
        and REFUSAL.search(after.partition(".")[0])
    ):
        return False
    is_after_word = text[max(0, mention.start - 2) : mention.start].strip().isalpha()
    return mention.priority not in (Priority.INCIDENTAL, Priority.NEUTRAL) or not is_after_word
