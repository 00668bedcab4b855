"""Replies and their expected answers, from answer-cases*.jsonl. The cases are model-labeled."""

import json
from pathlib import Path

import pytest

from eyechart.scoring.extraction import Vocabulary
from eyechart.scoring.scorers.base import ScoringContext
from eyechart.scoring.scorers.default import DEFAULT_SCORER
from eyechart.types import Answer

CASES = [
    json.loads(line)
    for path in sorted(Path(__file__).parent.glob("answer-cases*.jsonl"))
    for line in path.read_text(encoding="utf-8").splitlines()
]


def extract_answer(case):
    """Return the extracted answer, or for a short answer whether it is correct."""
    answer = Answer(
        id="1",
        images=(),
        prompt=case.get("prompt") or case.get("question", ""),
        kind=case["kind"],
        gold=case.get("gold"),
        options=tuple(case.get("options", ())),
        option_style="lettered" if case.get("lettered", True) else "named",
        reply=case["response"],
        finish_reason="length" if case.get("cut") else "stop",
    )
    vocabularies = {answer.vocabulary: Vocabulary(case["names"])} if "names" in case else {}
    (score,) = DEFAULT_SCORER.score_answers([answer], ScoringContext(vocabularies))
    return score.value == 1 if case["kind"] == "short" else score.prediction


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kind']}-{case['response'][:40]}")
def test_extracted_answer_matches_label(case):
    assert extract_answer(case) == case["expect"]
