import json
import math
from pathlib import Path

import pytest
from helpers import OracleModel, StubModel, read_rows, run_cli, write_color_benchmark, write_rows

import eyechart
from eyechart import InputError, Score
from eyechart.scoring.scorers.default import DefaultScorer


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path)


class ConstantScorer:
    name = "constant"

    def __init__(self, value=0.25):
        self.value = value

    def get_identity(self):
        return {"version": 1, "value": self.value}

    def score_answers(self, answers, context):
        return [Score(self.value) for _ in answers]


@pytest.mark.slow
def test_score_replaces_the_scorer_and_later_commands_keep_it(benchmark):
    eyechart.run(benchmark, model=OracleModel(), out="run")
    Path("half_scorer.py").write_text("def give_half(answer):\n    return 0.5\n")
    for arguments in (("--scorer", "half_scorer:give_half"), ()):
        assert json.loads(run_cli("score", "run", "--json", *arguments).stdout)["accuracy"] == 50
    assert eyechart.score("run", scorer="default").summary.accuracy == 100
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1


def test_compare_reads_stored_scores_and_names_different_scorers(benchmark):
    eyechart.run(benchmark, model=OracleModel(), out="default")
    eyechart.run(benchmark, model=OracleModel(), out="constant", scorer=ConstantScorer())
    result = eyechart.compare("default", "constant")
    assert [row.score for row in result.leaderboard] == [100, 25]
    assert any("The scorers differ" in note and '"value":0.25' in note for note in result.comparison.notes)
    with pytest.raises(InputError, match="scored by constant; pass --scorer"):
        eyechart.score("constant")
    assert {row["score"] for row in read_rows("constant/answers.jsonl")} == {0.25}


def test_scores_of_an_older_default_scorer_are_computed_again(benchmark, monkeypatch):
    for name in ("first", "second"):
        eyechart.run(benchmark, model=OracleModel(name), out=name)
    write_rows("first/answers.jsonl", [row | {"reply": "maybe"} for row in read_rows("first/answers.jsonl")])
    assert [row.score for row in eyechart.compare("first", "second").leaderboard] == [100, 100]
    monkeypatch.setattr(DefaultScorer, "version", DefaultScorer.version + 1)
    assert [row.score for row in eyechart.compare("first", "second").leaderboard] == [100, 0]


def test_exception_makes_an_error_row_that_scoring_again_repairs(benchmark):
    def fail_on_yes(answer):
        return 1 / (answer.gold == "no")

    summary = eyechart.run(benchmark, model=OracleModel(), out="run", scorer=fail_on_yes).summary
    assert (summary.complete, summary.errors, summary.wrong, summary.accuracy) == (False, 6, 0, 100)
    assert "6 × the scorer fail_on_yes failed (ZeroDivisionError: division by zero)" in summary.notes
    result = eyechart.score("run", scorer="default")
    assert result.summary.complete
    assert result.answers["error"].null_count() == 18


@pytest.mark.parametrize("value", [-0.1, 1.5, math.nan, math.inf])
def test_score_out_of_range_is_refused_and_no_reply_is_lost(benchmark, value):
    model = StubModel("yes")
    with pytest.raises(InputError, match="a score must be from 0 to 1"):
        eyechart.run(benchmark, model=model, out="run", scorer=lambda answer: value)
    assert not Path("run").exists()
    eyechart.run(benchmark, model=model, out="run")
    assert len(model.received_requests) == 18


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ("defualt", "unknown scorer 'defualt'; did you mean default"),
        (3, "a scorer is a function or has"),
        (ConstantScorer(object()), "must be JSON data"),
        (type("Short", (ConstantScorer,), {"score_answers": lambda *_: []}), "the scorer constant failed"),
    ],
)
def test_invalid_scorer_is_reported(benchmark, scorer, message):
    with pytest.raises(InputError, match=message):
        eyechart.run(benchmark, model=StubModel("yes"), scorer=scorer)


def test_chain_takes_its_lowest_score_and_circular_its_worst_rotation():
    rows = [
        {"question": f"Step {step}?", "options": ["x", "y"], "answer": "A", "chain": "chain", "step": step}
        for step in (1, 2)
    ]

    def score_by_position(answer):
        return (0.8 - 0.2 * answer.step) / (1 + answer.rotation)

    path = write_rows("questions.jsonl", rows)
    metrics = eyechart.run(path, model=StubModel("A"), circular=True, scorer=score_by_position).summary.metrics
    assert metrics["chain_accuracy"] == pytest.approx(60)
    assert metrics["variations"]["circular"]["accuracy"] == pytest.approx(35)
    assert metrics["variations"]["circular"]["chains"]["accuracy"] == pytest.approx(30)
