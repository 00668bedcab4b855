"""Locate the final answer in a free-form reply, without knowing the gold."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eyechart.scoring.extraction.known_names import ATTRIBUTES, rank_names, select_name
from eyechart.scoring.extraction.languages import is_negated, is_other_language, load_languages
from eyechart.scoring.extraction.math_spans import MathSpan, find_math_spans, select_math_span
from eyechart.scoring.extraction.mention_ranking import Mention, Priority, rank_mentions
from eyechart.scoring.extraction.patterns import CONCLUSION, REFUSAL, REVISION
from eyechart.scoring.extraction.phrases import COLORS, find_phrase
from eyechart.scoring.extraction.preprocessing import find_answer_region, find_statements
from eyechart.scoring.extraction.question_cues import QuestionCues, collect_word_keys, parse_question_cues
from eyechart.scoring.extraction.vocabulary import Vocabulary
from eyechart.scoring.extraction.yes_no import extract_yes_no
from eyechart.scoring.values import has_unit, is_same_value

# Emphasis (but not "x**2"), code fences, tags, headings, and the dashes around a page number.
_MARKUP = re.compile(
    r"(?<![A-Za-z\d)*])\*++(?<![\d)] \*)(?<!\b[b-z] \*)|(?<!\*)(?:\*\*++(?![A-Za-z\d(])|\*(?![\w( *]))"
    r"|(?<=[A-Za-z]{2})\*++(?= )|```[a-z]*|</?(?:[bipu]|br|em|strong)>|<\|\w+\|>|(?m:^#+ )"
    r"|(?<![^ ])-(?= ?\d+ ?-\W*$)|-(?<=\d-)\s*$"
)
_SENTENCE = re.compile(
    r"\S(?:[^.!?\n]|[.!?](?=[^\s\"')*])|(?<=\b[A-Z])(?<!° [CF])(?<!°[CF])\.(?<![=\d] .\.)"
    r"(?= +(?!(?:The|This|That|These|There|It|In|If|As|An|We|So|Thus|Therefore|But|However|Wait)\b)[A-Z][.\w])"
    r"|(?:(?<=\b(?:St|Dr|Mr|Ms|Mt|Rs|[Ss]q|vs))|(?<=\bMrs))\.|(?<=\bNo)\.(?= \d)){0,1000}+[.!?]*[\"')]?"
)
_ASIDE = re.compile(
    r"\W*(?:(?:good|great) question|i hope|hope (?:this|that)|let me know|let's|let me|please let|i understand|thank"
    r"|for example|sure, i|i can help|i see the image|here (?:is|are)|step \d"
    r"|to (?:find|solve|determine|calculate)|we (?:need|can use))"
    r"|.*:\W*$",
    re.I,
)
_MISSING_INFORMATION = re.compile(
    r"(?:\bnot|n't|cannot|\bno) (?:\w+ ){0,2}(?:provided?|find|contain|specif\w+|mention\w*|information|stated?)\b"
    r"|\bI (?:can't|cannot|couldn't|(?:am|was) (?:not able|unable))\b",
    re.I,
)
_GUESS = re.compile(
    r"\b(?:but|however|guess|estimate)\b.{0,100}\b(?:(?:appears|seems) to be|may be|likely|say|guess|looks)", re.I
)
_ITEM_NUMBER = re.compile(r"(?<=\n)\d+\. +\S|1\. .*\n+2\. ")
_NEGATIVE_PHRASE = re.compile(r"\b(?:not|no) [\w ]{1,40}", re.I)
_OPENING_YES_NO = re.compile(r"\W*(yes|no)(?:[,.!;]| -|$)", re.I)
_REFINEMENT = re.compile(r"\A\W*(?:\w+ ){0,3}\w+\. (?:more )?specifically,?", re.I)
# A reply of a few words without a verb is all answer.
_FRAGMENT = re.compile(
    r"(?!.*(?:\b(?:is|are|it's|says|reads|shows|not|contains|holds|wears|s?he's|they're)\b|[=!?]|[.:] ))"
    r"[ \"]*((?:\S+ ){0,4}\S+?)[ .\"]*",
    re.I,
)
_FURTHER_WORKING = re.compile(r"(?:, (?:and|then)(?= [-\d(]))?[^,;(]*=| of [\d.]+,? (?:which )?(?:is|equals) -?\d")
_COLOR_LIST = re.compile(rf"(?:(?:{'|'.join(sorted(COLORS))})(?:,? and |, |$)){{2,}}", re.I)
_CONTRAST = re.compile(r",? (?:while|whereas|and|but) (?=the )")
_MAX_SENTENCES = 40  # at each end of a reply
_MIN_VOCABULARY_SIZE = 10  # with fewer known names, finding one in passing would amount to searching for the gold


class ShortAnswer(NamedTuple):
    """The answer as the model wrote it. `prediction` is None if the reply is unreadable."""

    prediction: str | None = None
    span: tuple[int, int] | None = None  # offsets in the raw reply
    rule: str | None = None
    readings: tuple[str, ...] = ()  # what to compare with a gold: the answer with and without its optional parts
    is_count: bool = False  # a plural that is no known unit follows the number, so "5 stones" is not 5 kg

    def matches_any(self, golds: Sequence[str], prompt: str) -> bool:
        golds = [gold for gold in golds if not (self.is_count and has_unit(gold))]
        return any(is_same_value(reading, gold, prompt) for reading in self.readings for gold in golds)


class _Candidate(NamedTuple):
    start: int
    end: int
    rule: str
    readings: tuple[str, ...]
    is_math: bool = False
    is_count: bool = False


_AMBIGUOUS = _Candidate(0, 0, "", ())


def locate_short_answer(
    reply: str, *, prompt: str = "", vocabulary: Vocabulary | None = None, is_truncated: bool = False
) -> ShortAnswer:
    """Return the final answer of `reply`. `vocabulary` has the benchmark's known names."""
    region = find_answer_region(reply, prompt, (), is_truncated)
    text = _MARKUP.sub(lambda match: " " * len(match[0]), region.content.text)
    cues = parse_question_cues(prompt)
    if cues.answer_type == "yesno" and (yes_no := extract_yes_no(reply, prompt=prompt, is_truncated=is_truncated)):
        return ShortAnswer(yes_no, region.content.get_source_span(0, len(text)), "yes-no", (yes_no,))
    candidate = _Locator(text, prompt, cues, vocabulary, region.is_truncated).locate_answer()
    # A gold can itself be a sentence, a refusal or a negation.
    readings = [] if region.is_truncated or len(text) > 500 else [text.strip(' "')]
    if opening := _OPENING_YES_NO.match(text):
        if candidate is None and not REFUSAL.search(text):
            candidate = _Candidate(*opening.span(1), "yes-no", ())
        if not re.search(r"\b(?:wh[aioe]\w*|how|you)\b", prompt, re.I) and not REVISION.search(text):
            readings.append(opening[1])
    if not candidate or candidate is _AMBIGUOUS:
        if len(text) < 80 and not region.is_truncated:
            readings += _NEGATIVE_PHRASE.findall(text)
        return ShortAnswer(readings=tuple(readings))
    readings = [text[candidate.start : candidate.end], *candidate.readings, *readings]
    if candidate.rule in ("phrase", "number") and (fragment := _FRAGMENT.fullmatch(text)):
        candidate = candidate._replace(start=fragment.start(1), end=fragment.end(1))
        readings.insert(0, fragment[1])
    start, end = region.content.get_source_span(candidate.start, candidate.end)
    rule = region.rule or candidate.rule
    return ShortAnswer(reply[start:end], (start, end), rule, tuple(dict.fromkeys(readings)), candidate.is_count)


def extract_short_answer(
    reply: str,
    golds: Sequence[str],
    *,
    prompt: str = "",
    vocabulary: Vocabulary | None = None,
    is_truncated: bool = False,
) -> tuple[str | None, bool]:
    """Return the prediction of `locate_short_answer`, and whether it has the value of one of `golds`."""
    located = locate_short_answer(reply, prompt=prompt, vocabulary=vocabulary, is_truncated=is_truncated)
    return located.prediction, located.matches_any(golds, prompt)


class _Locator:
    """Applies the rules in order to one answer region. Offsets are in `text`."""

    def __init__(
        self, text: str, prompt: str, cues: QuestionCues, vocabulary: Vocabulary | None, is_truncated: bool
    ) -> None:
        self._text = text
        self._prompt = prompt
        self._cues = cues
        self._is_truncated = is_truncated
        self._vocabulary = ATTRIBUTES.get(cues.answer_type)
        if vocabulary and len(vocabulary.by_key) > 1 and cues.answer_type in ("category", "unknown", "yesno"):
            self._vocabulary = vocabulary

    def locate_answer(self) -> _Candidate | None:
        revisions = [*REVISION.finditer(self._text), *_REFINEMENT.finditer(self._text)]
        revision_end = max((match.end() for match in revisions), default=0)
        declared = self._read_statements()
        if declared and (declared is _AMBIGUOUS or declared.end > revision_end):
            return declared
        if not declared and (predicate := self._read_other_language()):
            return predicate
        candidate = self._read_prose(revision_end) if revision_end else None
        if candidate and (declared or _REFINEMENT.search(self._text)):
            return self._prefer_name(candidate, revision_end, len(self._text))
        return declared or self._prefer_name(candidate or self._read_prose(0), 0, len(self._text))

    def _read_other_language(self) -> _Candidate | None:
        """Read the predicate of a reply of one sentence, such as "C'est un chat", by the words of languages.toml."""
        text = self._text
        if len(text) > 200 or " " not in text or len(_SENTENCE.findall(text)) > 1:
            return None
        if not is_other_language(text, self._prompt, []):
            return None
        for language in load_languages():
            copula = language.copulas.search(text)
            if not copula or not re.match(r" +\w", text[copula.end() :]):
                continue
            if language.negations.search(text) or language.hedges.search(text) or language.alternatives.search(text):
                return _AMBIGUOUS
            start = copula.end()
            while filler := language.fillers.match(text, start + 1):
                start = filler.end()
            return self._prefer_name(self._read_sentence(start, len(text)), start, len(text))
        return None

    def _read_statements(self) -> _Candidate | None:
        """Read the last box, or the last "Answer: ..." that gives an answer."""
        statements = find_statements(self._text)[-_MAX_SENTENCES:]
        boxes = [statement for statement in statements if statement.rule == "boxed"]
        for start, end, rule in reversed(statements):
            content = self._text[start:end]
            if rule == "boxed":
                box = self._read_box(start, end, [(box.start, box.end) for box in boxes[:-1]])
                is_name = box is not _AMBIGUOUS and re.search(r"(?<![\\a-z])[A-Za-z]{3}", content)
                name = self._prefer_name(box, start, end) if is_name else None
                return _set_rule(name, rule) if name else box
            if "\\boxed" in content or re.match(r"(?:based|not|shown|in the|that|as follows)\b", content):
                continue
            if sentence := _SENTENCE.match(self._text, start):
                end = sentence.end()
            candidate = self._prefer_name(self._read_sentence(start, end, is_declared=True), start, end)
            if candidate and (candidate.is_math or not boxes):
                return _set_rule(candidate, rule)
        return None

    def _read_box(self, start: int, end: int, previous_spans: list[tuple[int, int]]) -> _Candidate:
        content = self._text[start:end]
        if previous_spans:
            previous_start, previous_end = previous_spans[-1]
            is_joined = re.fullmatch(r"\}[$, ]*(?:or|and|,)[$ ]*\\boxed\{", self._text[previous_end:start])
            if is_joined and self._text[previous_start:previous_end] != content:
                return _AMBIGUOUS
        if not content.strip():
            return _AMBIGUOUS
        # "\boxed{5 \text{ apples}}" is 5.
        count = re.fullmatch(r"([-\d.,]+)[\\ ,~]*(?:\\(?:text|mathrm)\{ ?)?([a-z ]{4,})\}?", content.strip())
        spans = find_math_spans(f"{count[1]} {count[2]}") if count else []
        readings = (count[1],) if count and spans and spans[0].end == len(count[1]) else ()
        return _Candidate(start, end, "boxed", readings)

    def _prefer_name(self, candidate: _Candidate | None, start: int, end: int) -> _Candidate | None:
        """Return the known name that `text[start:end]` gives as its answer, or else `candidate`."""
        text = self._text[start:end]
        if not self._vocabulary or (candidate and re.search(r"\b(?:says|reads)\b", text[: candidate.start - start])):
            return candidate
        is_truncated = self._is_truncated and end == len(self._text)
        mentions = rank_names(text, self._prompt, self._vocabulary, is_truncated)
        if not any(mention.priority > Priority.IGNORED for mention in mentions):
            return candidate
        mention = select_name(text, mentions)
        # The known names of other questions are no categories: "Star Wars" is not the answer in "Star Wars Rebels".
        is_open = self._cues.answer_type in ("unknown", "yesno")
        is_number = bool(candidate and candidate.is_math and not self._prompt)
        if mention is None and self._cues.answer_type == "color":
            return self._read_colors(candidate, start, end)
        if mention is None:
            return candidate if candidate and (is_number or is_open) else _AMBIGUOUS
        name = _Candidate(start + mention.start, start + mention.end, "known-name", ())
        if not candidate or candidate is _AMBIGUOUS:
            return name
        if is_open:
            return name if name.start <= candidate.start and candidate.end < name.end else candidate
        is_closed_set = len(self._vocabulary.by_key) >= _MIN_VOCABULARY_SIZE and not is_number and start == 0
        is_closed_set = is_closed_set and self._cues.answer_type == "category"
        if candidate.start <= name.start < candidate.end:
            if not is_closed_set and re.search(r"\w (?:an?|the|with) ", self._text[candidate.start : name.start]):
                return candidate
            written_name = text[mention.start : mention.end]
            continuation = r"[-+^]|[\u0300-\u036f]" + ("|,| and " if re.search(",| and ", written_name) else "")
            if not re.match(continuation, self._text[name.end : candidate.end]):
                return name._replace(readings=tuple(item for item in candidate.readings if written_name in item))
            return candidate
        return name if is_closed_set or mention.priority >= Priority.ASSERTED else candidate

    def _read_colors(self, candidate: _Candidate | None, start: int, end: int) -> _Candidate | None:
        """Read a sentence with several colors: "red and white", or one clause about the subject of the question."""
        if not candidate or len(_SENTENCE.findall(self._text, start, end)) > 1:
            return _AMBIGUOUS
        contrast = _CONTRAST.search(self._text, start, end)
        if contrast:
            subject_keys = self._cues.given_keys - collect_word_keys("color colour")
            clauses = [(start, contrast.start()), (contrast.end(), end)]
            clauses = [span for span in clauses if subject_keys <= collect_word_keys(self._text[slice(*span)])]
            if len(clauses) == 1 and not _CONTRAST.search(self._text, contrast.end(), end):
                return self._prefer_name(self._read_sentence(*clauses[0]), *clauses[0])
        elif _COLOR_LIST.fullmatch(self._text[candidate.start : end].rstrip(" .")):
            return candidate._replace(readings=())
        return _AMBIGUOUS

    def _read_prose(self, start: int) -> _Candidate | None:
        """Read the first sentence that answers or, for a number, the conclusion of the calculation."""
        sentences = list(self._find_sentences(start))
        first = next(filter(None, (self._read_sentence(*span) for span in sentences)), None)
        if (
            first
            and first.is_math
            and re.match(r"\.? *\n", self._text[first.end :])
            and not self._text[: first.start].strip()
        ):
            return first  # the rest explains the opening line
        has_calculation = "=" in self._text and self._cues.answer_type == "unknown"
        expects_number = self._cues.answer_type == "number" or has_calculation or (first and first.is_math)
        if len(sentences) > 1 and (conclusion := self._read_conclusion(sentences, bool(expects_number))):
            return conclusion
        if (
            self._is_truncated
            and first
            and (first.is_math and (first.end >= len(self._text) - 1 or len(sentences) > 1))
        ):
            return first if first.start == 0 else None  # the number or the calculation is incomplete
        return first

    def _read_conclusion(self, sentences: list[tuple[int, int]], expects_number: bool) -> _Candidate | None:
        """Return the last conclusion. Otherwise return the fullest restatement of the question, or the last result."""
        last_result = restatement = None
        given_keys = self._cues.given_keys
        max_overlap = max(0, min(4, (0.6 if expects_number else 0.5) * len(given_keys)) - 0.01)
        for start, end in reversed(sentences):
            sentence = self._text[start:end]
            is_conclusion = (
                CONCLUSION.search(sentence) or sentence.startswith("Total")
                if expects_number
                else CONCLUSION.match(sentence)
            )
            overlap = len(given_keys & collect_word_keys(sentence))
            is_result = expects_number and "=" in sentence and not (self._is_truncated or restatement or last_result)
            if not (is_conclusion or overlap > max_overlap or is_result):
                continue
            candidate = self._read_sentence(start, end, expects_number=expects_number)
            if not candidate or (self._is_truncated and end == len(self._text)):
                continue
            if is_conclusion:
                return restatement or last_result or _set_rule(candidate, "conclusion")
            if candidate is _AMBIGUOUS:
                continue
            if overlap <= max_overlap:
                last_result = _set_rule(candidate, "calculation")
            elif not last_result or start == sentences[0][0]:
                restatement = _set_rule(candidate, "restatement")
                max_overlap = (
                    overlap if expects_number else 0
                )  # a number follows its derivation, and a name precedes it
        return restatement or last_result

    def _find_sentences(self, start: int) -> Iterator[tuple[int, int]]:
        """Yield the statements that can answer. After a refusal, only a guess or a conclusion can."""
        matches = list(_SENTENCE.finditer(self._text, start))
        has_refused = False
        for match in matches[:_MAX_SENTENCES] + matches[_MAX_SENTENCES:][-_MAX_SENTENCES:]:
            sentence = match[0]
            if _ITEM_NUMBER.match(self._text, match.start()):
                continue
            if guess := _GUESS.search(sentence):
                yield match.start() + (guess.end() if has_refused or REFUSAL.search(sentence) else 0), match.end()
            elif REFUSAL.search(sentence) or _MISSING_INFORMATION.search(sentence):
                has_refused = True
            elif has_refused and not (CONCLUSION.match(sentence) or "=" in sentence):
                continue
            elif not sentence.endswith("?") and not (
                _ASIDE.match(sentence) and ("=" not in sentence or "example" in sentence)
            ):
                yield match.span()

    def _read_sentence(
        self, start: int, end: int, *, is_declared: bool = False, expects_number: bool = False
    ) -> _Candidate | None:
        sentence = self._text[start:end]
        expects_number = expects_number or self._cues.answer_type == "number"
        absence = re.search(r"\bno (\w+)", sentence, re.I)
        if absence and self._cues.counted_keys & collect_word_keys(absence[1]):
            return _Candidate(start + absence.start(), start + absence.end(), "number", ("0",), is_math=True)
        spans = find_math_spans(sentence)
        leading_span = spans[0] if spans and not re.search(r"[^\W_]", sentence[: spans[0].start]) else None
        cues = self._cues._replace(given_keys=frozenset()) if is_declared and leading_span else self._cues
        if leading_span and not re.search(r"[^\W_]", sentence[leading_span.end :]) and len(spans) == 1:
            return self._create_number(start, sentence, leading_span, ())
        phrase = find_phrase(sentence, cues)
        span = next((span for span in spans if phrase and span.start - 2 <= phrase.start < span.end), None)
        if is_declared and leading_span and not _FURTHER_WORKING.match(sentence, leading_span.end):
            span = leading_span
        elif (expects_number or span or "=" in sentence) and spans:
            conclusion_start = max((match.start() for match in CONCLUSION.finditer(sentence)), default=0)
            stated_spans = [span for span in spans if self._is_stated(start + span.start, start + span.end)]
            final_spans = [span for span in stated_spans if span.start >= conclusion_start] or stated_spans
            if expects_number or span not in final_spans or "=" in sentence:
                span = select_math_span(sentence, final_spans, cues)
            if span is None:
                return _AMBIGUOUS if len(final_spans) > 1 and conclusion_start else None
        elif expects_number and not is_declared and (len(sentence.split()) > 4 or len(self._text) > 100):
            return None
        if span:
            is_inside = phrase and phrase.start - 2 <= span.start < phrase.end
            readings = phrase.readings if phrase and is_inside else ()
            readings = tuple(item for item in readings if sentence[span.start : span.end] in item)
            is_name = re.match(r" [A-Z]\w", sentence[span.end :]) and not expects_number
            if not (is_name and phrase and is_inside):
                return self._create_number(start, sentence, span, readings)
        if not phrase:
            return None
        if re.search(r"\bor\b|或|还是", sentence[phrase.start : phrase.end]):
            return _AMBIGUOUS
        if re.match(r"(?:not?|never|neither)\b|\w+n't\b", sentence[phrase.start :], re.I):
            clause = re.search(r"[;,] | but ", sentence[phrase.start :])
            return self._read_sentence(start + phrase.start + clause.end(), end) if clause else None
        if not self._is_stated(start + phrase.start, start + phrase.end):
            return None
        return _Candidate(start + phrase.start, start + phrase.end, "phrase", phrase.readings)

    def _create_number(self, offset: int, sentence: str, span: MathSpan, readings: tuple[str, ...]) -> _Candidate:
        content = sentence[span.start : span.end]
        context = sentence[max(0, span.start - 5) : span.end + 11]
        if re.search(r"\bor (?!more|less|fewer|so\b)|或", context) and "=" not in content:
            return _AMBIGUOUS
        if re.search(r"\d,? (?:maybe|perhaps|possibly) \d", content) or is_negated(sentence, *span, self._prompt):
            return _AMBIGUOUS
        if re.search(r"(?:\bis|:) +- +$", self._text[max(0, offset + span.start - 8) : offset + span.start]):
            return _AMBIGUOUS  # a dash or a minus sign
        noun = re.match(r" +([a-z]{3,})", sentence[span.end :])
        is_count = bool(noun and content[0].isalnum() and content[-1].isdigit() and noun[1].endswith("s"))
        # The answer of worked arithmetic is its result.
        result = re.search(r"= *(?=[^=a-z,]*(?: [a-z]{2}[^=]*)?$)", content) if content.count("=") else None
        start = span.start + result.end() if result and not re.search(r",|\b(?:and|or)\b", content) else span.start
        return _Candidate(offset + start, offset + span.end, "number", (content, *readings), True, is_count)

    def _is_stated(self, start: int, end: int) -> bool:
        """Whether the span is neither negated, hypothetical nor part of a question."""
        return rank_mentions(self._text, [Mention({""}, start, end)])[0].priority > Priority.IGNORED


def _set_rule(candidate: _Candidate, rule: str) -> _Candidate:
    return candidate if candidate is _AMBIGUOUS else candidate._replace(rule=rule)
