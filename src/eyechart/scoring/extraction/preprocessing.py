"""The stages that all question kinds share: from a raw reply to the text that answers. None of them knows the gold."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from eyechart.scoring.extraction.mapped_text import MappedText
from eyechart.scoring.extraction.patterns import ANSWER_CUE
from eyechart.scoring.extraction.vocabulary import normalize_characters
from eyechart.text import find_answer_span

_WIDE_PUNCTUATION = "\u2000-\u206f\u3000-\u303f\ufe0f\ufeff\uff01-\uff0f\uff1a-\uff20"
_NUMERIC_FORMS = "²³¹¼-¾\u2070-\u209f\u2150-\u215f"  # NFKC would turn 2⁵ into 25
_TYPOGRAPHY = re.compile(
    rf"&#?\w{{2,7}};|[\r{_WIDE_PUNCTUATION}]|[a-zA-Z]?[^\x00-\x7f{_WIDE_PUNCTUATION}{_NUMERIC_FORMS}]{{1,200}}"
)
_NUMERIC_FORM = re.compile(f"([²³¹\u2070-\u207f]+)|([¼-¾\u2150-\u215f])|[{_NUMERIC_FORMS}]")
_ROLE_PREFIX = re.compile(r"\A\s*+(?:(?:system|user)[:\n].*?\s)?(?:assistant|助手) ?[:\n]", re.I | re.S)
_NEXT_TURN = re.compile(
    r"\n *+(?P<markup>[#*]{1,4} ?\*{0,2})?(?:user|human|用户|(?P<question>question|q|问题|问))\*{0,2} ?:"
    r"|<\|(?:im_end|im_start|endoftext|eot_id|user)\|>|<turn\|>|<end_of_(?:turn|utterance)>|</s>|\[INST\]"
    r"|\n(?:user|human)\n|(?-i: (?:User|USER|Human):)",
    re.I,
)
_INTRODUCTION = re.compile(
    r":\W{0,9}\Z|^\W{0,9}(?:sure|okay|ok|certainly|of course|好的)\b|\A#|\b(?:let's|let (?:me|us)|step"
    r"|to (?:solve|answer|determine|find)|(?:we|i) (?:need|will)|we'll|i'll|here(?: is|'s))\b|让我|分析",
    re.I,
)
_TERSE_ANSWER = re.compile(r"\W{0,9}(?:[A-Z][.):,\n]|(?i:yes|no)\b|(?:\S{1,30} ){0,3}\S{1,30}\Z)")
_STRIKETHROUGH = re.compile(r"(?<![\w~}])~~[^\s~](?:[^~\n]{0,200}[^\s~])?~~(?![\w~\\])")
_ANSWER_TAG = re.compile(r"<(?:final_)?(?:answer|conclusion)>", re.I)
_CLOSING_TAG = re.compile("</")
_JSON_VALUE = r"""["']\s{0,9}:\s{0,9}("(?:[^"\\]|\\.){0,2000}"|'[^']{0,2000}'|\[[^]]{0,200}\]|[\w.-]+)"""
_JSON_FIELD_PATTERNS = [
    re.compile(f"[\"'](?:{keys}){_JSON_VALUE}", re.I)
    for keys in (
        "(?:final|correct)[_ ]?answers?",
        "answers?|答案",
        "choice|option|letter|prediction|label|result|response",
    )
]
_JSON_ESCAPE = re.compile(r'\\(?:u([0-9a-ce-f][0-9a-f]{3})|(["\\/]))', re.I)
_BOX_TOKEN = re.compile(r"\\(?:boxed|fbox) ?\{|<\|(?:begin|end)_of_box\|>|\\[{}]|[{}]")
_STATEMENT_VALUE = re.compile(r"[\s:*]{0,20}((?:[^\n.!?]|[.!?](?=[^\s*])){1,300})")
_LATEX_TEXT = re.compile(r"\\(?:text|math)[a-z]{0,4} ?\{([^{}]*)\}")
_FRACTION = re.compile(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}")
_LATEX_ESCAPE = re.compile(r"\\(?=[ %$])|(?<=\\)[dt](?=frac)")
_LATEX_SPACE = re.compile(r"(?<=\w)\\[(\[]|~")
_DEGREE = re.compile(r"\^ ?(?:\{\\circ\}|\\circ)")
_MARKUP = re.compile(
    r"```[a-z]*\n|</?(?:[bipu]|br|em|strong|div|span|code)>|<\|\w+\|>|\\[][(),]|[`\\]|(?<![\w#])#+ |\$(?!\d)"
)
_SPACES = re.compile(r"[ \t]{2,}|\t")
_SENTENCE_END = re.compile(r"(?<=[.!])\s|(?<=\?)|\n")
_CONTENT = re.compile(r"[^\s\"'*`]")
_MIN_ECHO_LENGTH = 8  # characters that an echo must share with the prompt


class Extraction(Struct, frozen=True, gc=False):
    """The answer that a reply gives. `prediction` is None if it is unreadable."""

    prediction: str | None = None
    span: tuple[int, int] | None = None  # offsets in the raw reply
    rule: str | None = None


UNREADABLE = Extraction()


class AnswerRegion(NamedTuple):
    """The part of a reply that answers. Punctuation is ASCII; markup, LaTeX, exponents and fractions are as written."""

    content: MappedText
    is_truncated: bool  # the token limit ended the region itself
    rule: str | None = None  # "tag" or "json" if the reply delimits the region so


class Statement(NamedTuple):
    """The value of an explicit answer, as offsets in the searched text."""

    start: int
    end: int
    rule: str  # "boxed" or "declared"


def find_answer_region(reply: str, prompt: str, answers: Sequence[str], is_truncated: bool) -> AnswerRegion:
    """Remove reasoning, echoes of `prompt` and hallucinated turns, and narrow to an answer tag or a JSON field.

    `answers` are the options, which a reply may copy from `prompt` without being an echo.
    """
    content = MappedText(reply)
    stripped = reply.strip()
    min_length = _MIN_ECHO_LENGTH // 2 if is_truncated else _MIN_ECHO_LENGTH
    if len(stripped) >= min_length and prompt.startswith(stripped) and stripped not in answers:
        return AnswerRegion(content.slice(0, 0), False)
    content = _normalize_typography(content)
    if role_prefix := _ROLE_PREFIX.match(content.text):
        content = content.slice(role_prefix.end())
    start, end = find_answer_span(content.text)
    is_truncated = is_truncated and end == len(content.text)
    content = content.slice(start, end)
    if "~~" in content.text:
        content = content.substitute(_STRIKETHROUGH, "")
    original_text = content.text
    content = MappedText(_remove_echoes(original_text, prompt, answers, is_truncated), content)
    content = content.slice(0, _find_turn_end(content.text, original_text))
    is_truncated = is_truncated and original_text.endswith(content.text[-_MIN_ECHO_LENGTH:])
    rule = None
    if start := max((tag.end() for tag in _ANSWER_TAG.finditer(content.text)), default=0):
        closing_tag = _CLOSING_TAG.search(content.text, start)
        content = content.slice(start, closing_tag.start() if closing_tag else None)
        is_truncated = is_truncated and not closing_tag
        rule = "tag"
    if (value := _find_json_value(content)) is not None:
        return AnswerRegion(value, False, "json")
    if is_truncated and re.match(r'\s*+(?:```json\s*)?{\s*"', content.text):
        return AnswerRegion(content.slice(0, 0), False)  # a JSON object truncated before its answer field
    return AnswerRegion(content.strip(), is_truncated, rule)


def find_statements(text: str) -> list[Statement]:
    """Return the contents of the boxes and the rest of each sentence after a cue such as "Answer:", in order."""
    statements = list(_find_boxes(text))
    for cue in ANSWER_CUE.finditer(text):
        if value := _STATEMENT_VALUE.match(text, cue.end()):
            statements.append(Statement(*value.span(1), "declared"))
    return sorted(statements)


def remove_markup(content: MappedText) -> MappedText:
    """Return `content` as plain prose, with boxes as ⟦...⟧."""
    if not content.text.isascii():
        content = content.substitute(_NUMERIC_FORM, _format_numeric_form)
    if "\\" in content.text or "<|" in content.text:
        content = content.substitute(_LATEX_TEXT, r"\1").substitute(_LATEX_TEXT, r"\1")  # two levels of nesting
        content = content.substitute(_FRACTION, _format_fraction).substitute(_LATEX_ESCAPE, "")
        content = _mark_boxes(content.substitute(_LATEX_SPACE, " ").substitute(_DEGREE, "°"))
    return content.substitute(_MARKUP, "").substitute(_SPACES, " ").strip()


@lru_cache(maxsize=4096)
def convert_to_prose(text: str) -> str:
    """Normalize `text`, such as an option, as a reply is normalized."""
    return remove_markup(_normalize_typography(MappedText(text))).text


def _format_numeric_form(match: re.Match[str]) -> str:
    prefix = "^" if match[1] else " " if match[2] else ""
    return prefix + normalize_characters(normalize_characters(match[0]))  # NFKC yields a typographic slash and minus


def _format_fraction(match: re.Match[str]) -> str:
    is_mixed_number = match.string[match.start() - 1 : match.start()].isdigit()
    return f" {match[1]}/{match[2]}" if is_mixed_number else f"{match[1]}/{match[2]}"


def _mark_boxes(content: MappedText) -> MappedText:
    closing_offsets = {box.end for box in _find_boxes(content.text)}

    def replace_token(token: re.Match[str]) -> str:
        if token.start() in closing_offsets:
            return "⟧"
        return "⟦" if token[0].startswith(("\\boxed", "\\fbox", "<|begin")) else token[0]

    return content.substitute(_BOX_TOKEN, replace_token)


def _normalize_typography(content: MappedText) -> MappedText:
    if normalize_characters(content.text) == content.text:
        return content
    return content.substitute(_TYPOGRAPHY, lambda match: normalize_characters(match[0]))


def _find_turn_end(text: str, original_text: str) -> int:
    """Return the offset of the first hallucinated turn. `original_text` is `text` before its echoes were removed."""
    section_start = len(text) - len(text.lstrip())
    for marker in _NEXT_TURN.finditer(text, section_start + 1):
        if not marker["question"]:
            return marker.start()
        # "Question:" starts a new turn only after an answer. Otherwise it is a heading of this one.
        section = text[section_start : marker.start()].strip()
        is_introduction = bool(_INTRODUCTION.search(section))
        has_answer = find_statements(section) or (_TERSE_ANSWER.match(section) and not is_introduction)
        question = slice(marker.end(), marker.end() + 30)
        is_echo = text[question] != original_text[question]
        if has_answer or not (is_introduction or is_echo or marker["markup"]):
            return marker.start()
        section_start = marker.start()
    return len(text)


def _find_json_value(content: MappedText) -> MappedText | None:
    if '"' not in content.text and "'" not in content.text:
        return None
    for pattern in _JSON_FIELD_PATTERNS:
        if fields := list(pattern.finditer(content.text)):
            start, end = fields[-1].span(1)
            if fields[-1][1] == "null":
                return content.slice(0, 0)
            value = content.slice(start, end).strip("\"'")
            value = value.substitute(_JSON_ESCAPE, lambda escape: escape[2] or chr(int(escape[1], 16)))
            return _normalize_typography(value).strip()
    return None


def _find_boxes(text: str) -> Iterator[Statement]:
    """Yield the content of each innermost box that is closed."""
    open_groups: list[re.Match[str]] = []
    last_start = -1
    for token in _BOX_TOKEN.finditer(text):
        if token[0] in ("}", "<|end_of_box|>"):
            opening = open_groups.pop() if open_groups else None
            if opening and opening[0] != "{" and opening.end() > last_start:
                last_start = opening.end()
                yield Statement(opening.end(), token.start(), "boxed")
        elif token[0] not in ("\\{", "\\}"):
            open_groups.append(token)


def _compact_text(text: str) -> str:
    return "".join(_CONTENT.findall(text)).replace("İ", "i").lower()  # only "İ".lower() changes the length


@lru_cache(maxsize=1024)
def _split_sentences(text: str) -> list[str]:
    normalized = _normalize_typography(MappedText(text)).text
    return list(filter(None, map(_compact_text, _SENTENCE_END.split(normalized))))


def _remove_echoes(text: str, prompt: str, answers: Sequence[str], is_truncated: bool) -> str:
    """Blank out the sentences of `prompt`, keeping the offsets. One in `answers` is an echo only after another."""
    if not prompt or len(text) < _MIN_ECHO_LENGTH // 2:
        return text
    compact_text = _compact_text(text)
    compact_answers = " ".join(sentence for answer in answers for sentence in _split_sentences(answer))
    spans: list[tuple[int, int]] = []
    starts: set[int] = set()
    for sentence in _split_sentences(prompt):
        unlabeled = re.sub(r"^[-(]?(?:[a-z][).:])?|\W*(?:[a-z]\.)?$", "", sentence[:200])
        if len(sentence.encode(errors="replace")) >= _MIN_ECHO_LENGTH and unlabeled not in compact_answers:
            start = compact_text.find(sentence[:_MIN_ECHO_LENGTH])
            while start >= 0:
                starts.add(start)
                start = compact_text.find(sentence[:_MIN_ECHO_LENGTH], start + _MIN_ECHO_LENGTH)
        # A final "A" is an answer, even if the prompt continues with "Answer with...".
        min_length = min(len(sentence), 1 if is_truncated else 4)
        ends = set()
        for start in starts:
            excerpt = compact_text[start : start + len(sentence)]
            if len(excerpt) >= min_length and sentence.startswith(excerpt):
                spans.append((start, start + len(excerpt)))
                ends.add(start + len(excerpt))
        starts = ends
    if not spans:
        return text
    offsets = [match.start() for match in _CONTENT.finditer(text)]
    characters = list(text)
    for start, end in spans:
        text_start, text_end = offsets[start], offsets[end - 1] + 1
        characters[text_start:text_end] = "\n".ljust(text_end - text_start)
    return "".join(characters)
