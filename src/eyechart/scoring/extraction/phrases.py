"""Find the phrase that a sentence gives as its answer: what it adds to the words of the question."""

import re
from typing import NamedTuple

from eyechart.scoring.extraction.question_cues import FUNCTION_WORDS, QuestionCues, collect_word_keys, split_words
from eyechart.scoring.values.names import MEASURE_WORDS

COLORS = split_words("red orange yellow green blue purple pink brown black white gray grey beige")
_COPULAS = split_words(
    "is are was were be it's that's there's they're shows show depicts says reads means represents denotes"
)
# Words that introduce an answer.
_FRAME_WORDS = _COPULAS | split_words(
    "image picture photo photograph document figure chart graph shown seen see based according given provided answer "
    "appears appear seems looks look like think believe say guess called named known taken located made written stands "
    "most likely probably definitely actually clearly indeed specifically therefore thus hence approximately about "
    "around roughly nearly sure ok okay well yes no wait hmm either visible displayed mentioned listed because final "
    "type kind due looking he's she's"
)
# Words that an answer may have before or after its name.
_MODIFIERS = COLORS | split_words(
    "small large big little tiny young old adult male female cute fluffy beautiful dark light bright pale"
)
_CLASS_NOUNS = split_words("city puppy kitten brand logo flower plant bird species breed color colour aircraft")
_CLAUSE_WORDS = split_words(
    "which who that because since while whereas but although though however so as is are was were has have had will "
    "would can may specifically not rather"
)
_PREPOSITIONS = split_words("in on at from with by for near during according")
_PROGRESSIVE_AUXILIARIES = split_words("is are was were be he's she's they're")
_PERSONS = split_words("man men woman women person people boy boys girl girls child children kid kids player players")
_PARTICLES = split_words("up out down over around outside inside together near under behind no not")
_WORD = re.compile(r"(?P<opening>[\"'(\[`_]*+)(?P<word>\S+?)(?P<closing>[\"')\]`_.,;:!?]*+)(?!\S)")
_LINKING_VERB = re.compile(r"(?:[a-z]{3,}ed|(?:takes? |took )?place) (?:in|on|at|for|from|by|to|as) ")
_MODEL_CODE = re.compile(r"[A-Z]*\d+-\d+\w*|[A-Z]+-?\d+\w*")
_EAST_ASIAN = re.compile(
    rf"(?:[^,]{{0,20}}(?<![不还])(?:是|(?<=[れの花物え])は|(?<=것)은 |คือ)(?:一[{MEASURE_WORDS}])?)?[ \"]*"
    r"(?P<phrase>(?:[^,]{1,12}的)?(?P<head>[^,\"]+?))\"?(?:です|でした|だ|입니다|이에요|예요|이다|ครับ|ค่ะ)?(?:[.!,]|$)"
)
_ENGLISH_START = re.compile(r"\W*[A-Za-z']+ [a-z]+ ")
_MAX_WORDS = 60


class Phrase(NamedTuple):
    start: int
    end: int
    readings: tuple[str, ...]  # the phrase with and without its optional parts


class _Word(NamedTuple):
    text: str  # in lower case
    start: int
    end: int
    punctuation: str  # between this word and the next
    is_new: bool  # a content word that the question does not contain
    is_given: bool


def find_phrase(sentence: str, cues: QuestionCues) -> Phrase | None:
    """Return the answer phrase of `sentence`, or None if it adds nothing to the question."""
    if re.search("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]", sentence) and not _ENGLISH_START.match(
        sentence
    ):
        clauses = re.finditer(r"[^, ][^,]*", sentence[:200])
        clause = next((clause for clause in clauses if not re.search("不是|ではあ|ではな|아니", clause[0])), None)
        match = clause and _EAST_ASIAN.match(sentence, clause.start(), 200)
        return Phrase(*match.span("phrase"), (match["phrase"], match["head"])) if match else None
    words = _split_words(sentence, cues)
    first = _find_first_index(words)
    if first is None:
        return None
    verb_index, first = _find_object(words, first, cues) or (None, first)
    is_transcript = cues.answer_type == "transcript" or any(word.text in ("says", "reads") for word in words[:first])
    starts = [first] if is_transcript else _find_start_indices(sentence, words, first)
    ends = _find_end_indices(sentence, words, starts[-1], is_transcript)
    end = words[ends[-1]].end
    end += sentence.count("(", words[first].start, end) > sentence.count(")", words[first].start, end)
    # The name can begin with words of the question, as in "Route 66".
    while starts[0] and words[starts[0] - 1].is_given and not words[starts[0] - 1].punctuation and len(starts) < 6:
        starts.insert(0, starts[0] - 1)
    if verb_index is not None and verb_index < starts[0]:
        starts.insert(0, verb_index)
    preposition = re.search(
        r"\b(?:in|on|at|under|behind|near|by) (?:the |an? )?$", sentence[: words[starts[0]].start], re.I
    )
    readings = (sentence[words[start].start : words[last].end] for start in starts for last in (*ends[:7], ends[-1]))
    phrase = sentence[words[first].start : end]
    place_and_date = re.sub(r" (?:in|on) (?=[A-Z\d])", ", ", phrase)
    location = sentence[preposition.start() : end] if preposition else phrase
    return Phrase(words[first].start, end, (phrase, *readings, place_and_date, location))


def _split_words(sentence: str, cues: QuestionCues) -> list[_Word]:
    words: list[_Word] = []
    for match in _WORD.finditer(sentence, 0, 20 * _MAX_WORDS):
        text = match["word"].lower()
        if words and (text in ("-", "•") or "(" in match["opening"]):
            words[-1] = words[-1]._replace(punctuation=words[-1].punctuation + "(")
        elif words and text in ",.;:!?":  # set apart by the removal of emphasis
            words[-1] = words[-1]._replace(punctuation=words[-1].punctuation + text)
        if text.strip("-•>#*`,.;:!?") == "" or len(words) == _MAX_WORDS:
            continue
        is_abbreviation = re.fullmatch(r"(?:[a-z]\.)*[a-z]|st|dr|mrs?|ms|mt|no|sq", text) and match["closing"] == "."
        is_letter = match["word"] == "A" and (words or match["closing"] or match.end() == len(sentence))
        is_content = bool(is_letter) or (text not in FUNCTION_WORDS and bool(re.search(r"[^\W_]", text)))
        keys = collect_word_keys(text)
        is_given = is_content and bool(keys) and keys <= cues.given_keys
        is_verb = words and not words[-1].is_new and _LINKING_VERB.match(sentence, match.start())
        is_new = is_content and not is_given and text not in _FRAME_WORDS and not is_verb
        punctuation = (
            "" if is_abbreviation else match["closing"].strip("`_").replace("'", "" if text.endswith("s") else ")")
        )
        words.append(_Word(text, *match.span("word"), punctuation, is_new, is_given))
    return words


def _find_first_index(words: list[_Word]) -> int | None:
    """The answer is the predicate in "The bird is a tern", and the subject in "A tern is flying"."""
    new_indices = [index for index, word in enumerate(words) if word.is_new]
    if not new_indices:
        return None
    for index, word in enumerate(words[:-1]):
        is_label = word.punctuation == ":" and index < 3 and not (index and word.is_new and words[0].is_new)
        if word.text in _COPULAS or is_label:
            subject_start = max((i + 1 for i in range(index) if "," in words[i].punctuation), default=0)
            is_definite = words[subject_start].text in ("the", "this", "these", "it", "its", "it's", "that", "my")
            is_relative = index and words[index - 1].text in ("which", "who", "that") and index > new_indices[0]
            has_answered = words[0].is_new and subject_start > 0
            predicate = next((i for i in range(index + 1, len(words)) if words[i].is_new or words[i].is_given), None)
            if (
                predicate
                and words[predicate].is_new
                and (is_label or is_definite)
                and not (is_relative or has_answered)
            ):
                return predicate
            break
    return new_indices[0]


def _find_object(words: list[_Word], first: int, cues: QuestionCues) -> tuple[int, int] | None:
    """Return the indices of the verb and of its object in "They are playing tennis", if the object is the answer."""
    for index in range(1, len(words) - 1):
        previous, verb = words[index - 1 : index + 1]
        if previous.punctuation or previous.text in _CLAUSE_WORDS - _COPULAS or previous.text.endswith("n't"):
            break
        if verb.text not in cues.object_verbs or verb.punctuation:
            continue
        is_predicate = previous.text in _PROGRESSIVE_AUXILIARIES or not verb.text.endswith("ing")
        # Before a verb that the question lacks, a new subject may be the answer: "The dog is holding a stick".
        has_new_subject = any(
            word.text == "it" or (word.is_new and word.text not in _PERSONS) for word in words[:index]
        )
        is_answer = index > first if verb.is_given else index == first and not has_new_subject
        object_index = index + 1 + (words[index + 1].text in ("a", "an", "the", "some", "his", "her", "their"))
        if is_predicate and is_answer and object_index < len(words) and words[object_index].is_new:
            return None if words[object_index].text in _PARTICLES else (index, object_index)
    return None


def _find_start_indices(sentence: str, words: list[_Word], first: int) -> list[int]:
    indices = [first]
    for index in range(first + 1, len(words)):
        previous, word = words[index - 1 : index + 1]
        is_modifier = previous.text in _MODIFIERS and (not previous.punctuation or previous.text not in COLORS)
        is_maker = sentence[previous.start].isupper() and _MODEL_CODE.fullmatch(sentence, word.start, word.end)
        if not word.is_new or not (is_modifier or (is_maker and not previous.punctuation)):
            break
        indices.append(index)
    return indices


def _find_end_indices(sentence: str, words: list[_Word], first: int, is_transcript: bool) -> list[int]:
    """Return the words with which the answer can end. The last one ends the clause."""
    indices: list[int] = []
    for index in range(first, len(words) - 1):
        word, following = words[index : index + 2]
        content = next((later for later in words[index + 1 :] if later.text not in FUNCTION_WORDS), following)
        if word.text in FUNCTION_WORDS and not word.is_new and not word.punctuation:
            continue
        if re.search(r'[;.!?"]', word.punctuation) or (following.text in _CLAUSE_WORDS and not is_transcript):
            return [*indices, index]
        if not any(later.is_new for later in words[index + 1 :]) and following.text in FUNCTION_WORDS:
            return [*indices, index] if not is_transcript else [*indices, index, len(words) - 1]
        if following.text in ("and", "or", "&") and not content.is_given:
            continue
        if word.punctuation:
            is_title = word.punctuation == ":" and sentence[following.start].isupper()
            is_boundary = not is_title and (word.punctuation != "," or not _is_list(words[first:]))
        else:
            is_participle = (
                following.text.endswith("ing") and words[min(index + 2, len(words) - 1)].text in FUNCTION_WORDS
            )
            is_optional = following.text in _PREPOSITIONS or following.text in _CLASS_NOUNS or is_participle
            is_boundary = content.is_given or (is_optional and not is_transcript)
        if is_boundary:
            indices.append(index)
    return [*indices, len(words) - 1]


def _is_list(words: list[_Word]) -> bool:
    """Whether `words` enumerate, as "otter, beaver, mink" and "A, C" do and "Paris, France" does not."""
    items = " ".join(word.text + word.punctuation for word in words).split(", ")
    is_short = all(len(item.split()) <= 3 for item in items[:-1])
    has_conjunction = re.search(r"\b(?:and|or)\b", " ".join(items[1].split()[:3])) if len(items) > 1 else None
    return is_short and (len(items) > 2 or len(items[0]) == 1 or bool(has_conjunction))
