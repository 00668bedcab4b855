"""The Scorer protocol, and scorers made from functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from eyechart.errors import InputError, SettingError, format_exception
from eyechart.files import compute_digest
from eyechart.registry import Registry
from eyechart.scoring.extraction import Vocabulary
from eyechart.scoring.user_code import translate_errors
from eyechart.types import Answer, Score

SCORERS = Registry("scorer", {"default": "eyechart.scoring.scorers.default:DEFAULT_SCORER"})
ScoreFunction = Callable[[Answer], float | Score]


@dataclass(frozen=True)
class ScoringContext:
    """What a scorer may know beyond the answers."""

    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)  # the known names, by `Answer.vocabulary`


@runtime_checkable
class Scorer(Protocol):
    @property
    def name(self) -> str: ...

    def get_identity(self) -> Mapping[str, Any]:
        """Return the version and the arguments, as JSON data. run.json stores them with the name."""

    def score_answers(self, answers: Sequence[Answer], context: ScoringContext) -> Sequence[Score]:
        """Return one Score for each answer, in order. Each answer has a reply."""


class FunctionScorer:
    """Calls a function on each answer that has a gold. An exception makes that answer an `error` row."""

    def __init__(self, function: ScoreFunction) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function = function

    def get_identity(self) -> Mapping[str, Any]:
        with suppress(OSError, TypeError):
            return {"version": compute_digest(inspect.getsource(self._function))[:12]}
        return {}

    def score_answers(self, answers: Sequence[Answer], context: ScoringContext) -> Sequence[Score]:
        return [Score(None) if answer.gold is None else self._score_answer(answer) for answer in answers]

    def _score_answer(self, answer: Answer) -> Score:
        try:
            result = self._function(answer)
            return result if isinstance(result, Score) else Score(float(result))
        except Exception as error:
            return Score(None, error=format_exception(error))


def make_scorer(scorer: object) -> Scorer:
    """Return a Scorer, given one, its class, a function or a name in `SCORERS`."""
    if isinstance(scorer, str):
        scorer = SCORERS.load_object(scorer)
    if isinstance(scorer, type):
        try:
            scorer = scorer()
        except Exception as error:
            raise SettingError(f"cannot create the scorer ({format_exception(error)})") from error
    if isinstance(scorer, Scorer):
        return scorer
    if callable(scorer):
        return FunctionScorer(scorer)
    raise SettingError(f"a scorer is a function or has `name`, `get_identity` and `score_answers`; got {scorer!r:.80}")


def apply_scorer(scorer: Scorer, answers: Sequence[Answer], context: ScoringContext) -> None:
    """Set the score, status, prediction and explanation of each answer. Raises InputError if the scorer is faulty."""
    replied_answers = []
    for answer in answers:
        if answer.reply is None:
            answer.status = "error"
            answer.score = answer.prediction = answer.explanation = answer.span = answer.rule = None
        else:
            replied_answers.append(answer)
    if not replied_answers:
        return
    with translate_errors(f"the scorer {scorer.name}"):
        for answer, score in zip(replied_answers, scorer.score_answers(replied_answers, context), strict=True):
            _set_score(answer, score, scorer.name)


def _set_score(answer: Answer, score: Score, scorer_name: str) -> None:
    value = answer.score = None if score.value is None or score.error else float(score.value)
    answer.prediction = None if score.prediction is None else str(score.prediction)
    answer.explanation = None if score.explanation is None else str(score.explanation)
    answer.span = None if score.span is None else (int(score.span[0]), int(score.span[1]))
    answer.rule = None if score.rule is None else str(score.rule)
    answer.error = f"the scorer {scorer_name} failed ({score.error})" if score.error else None
    if value is None:
        answer.status = "error" if score.error else "ungraded"
    elif value == 1:
        answer.status = "correct"
    elif 0 <= value < 1:
        answer.status = "unreadable" if score.is_unreadable else "wrong"
    else:
        raise InputError(f"the scorer {scorer_name} gave {value} for {answer.id!r}; a score must be from 0 to 1")
