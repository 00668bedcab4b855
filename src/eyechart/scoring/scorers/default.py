"""The default scorer: rule-based extraction, then comparison with the gold. It needs no model."""

from collections.abc import Mapping, Sequence
from typing import Any

from eyechart.scoring.extraction import Extraction, parse_choice, parse_multiselect, parse_yes_no
from eyechart.scoring.scorers.base import ScoringContext
from eyechart.scoring.scorers.short_answer import score_short_answer
from eyechart.types import LETTERS, Answer, Score

MIN_CHOICE_MASS = 1e-3  # with less probability on the choices, their order is noise


class DefaultScorer:
    """Gives 1 to a correct answer and 0 to a wrong or unreadable one."""

    name = "default"
    version = 4  # increment it when a reply can score differently, so that stored scores are computed again

    def get_identity(self) -> Mapping[str, Any]:
        return {"version": self.version}

    def score_answers(self, answers: Sequence[Answer], context: ScoringContext) -> Sequence[Score]:
        scores = []
        for answer in answers:
            kind = answer.kind
            if kind == "short":
                scores.append(score_short_answer(answer, context.vocabularies.get(answer.vocabulary)))
                continue
            reply = answer.reply or ""
            is_truncated = answer.finish_reason == "length"
            if kind == "label":
                extraction = Extraction(reply, (0, len(reply)), "exact")
            elif answer.probabilities and kind != "multiselect":
                extraction = _select_likeliest(answer, answer.probabilities)
            elif kind == "yesno":
                extraction = parse_yes_no(reply, prompt=answer.prompt, is_truncated=is_truncated)
            else:
                extraction = (parse_choice if kind == "choice" else parse_multiselect)(
                    reply,
                    answer.options,
                    is_lettered=answer.option_style != "named",
                    prompt=answer.prompt,
                    vocabulary=context.vocabularies.get(answer.vocabulary),
                    is_truncated=is_truncated,
                )
            prediction = extraction.prediction
            is_correct = prediction == answer.gold or (kind == "label" and prediction in answer.accepted)
            value = None if answer.gold is None else float(is_correct)
            scores.append(
                Score(value, prediction, is_unreadable=prediction is None, span=extraction.span, rule=extraction.rule)
            )
        return scores


DEFAULT_SCORER = DefaultScorer()


def _select_likeliest(answer: Answer, probabilities: Sequence[float]) -> Extraction:
    """The prediction has no span, because it is not read from the reply's text."""
    if answer.choice_mass is not None and answer.choice_mass < MIN_CHOICE_MASS:
        return Extraction(rule="low_choice_mass")
    max_probability = max(probabilities)
    if probabilities.count(max_probability) != 1:
        return Extraction(rule="likelihood")
    labels = ("yes", "no") if answer.kind == "yesno" else LETTERS
    return Extraction(labels[probabilities.index(max_probability)], None, "likelihood")
