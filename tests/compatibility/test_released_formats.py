"""Files that a release wrote. Never write them again: add a directory for each new format version."""

import shutil
from pathlib import Path

import pytest

import eyechart
from compatibility.observations import assert_superset
from compatibility.stubs import set_identity
from compatibility.workspace import RELEASED, read_json, read_json_lines

SETTINGS = {"context_mode": True, "circular": True, "blind": True, "hint": True, "corrupt": ["noise=5"]}


@set_identity("helpers:Says")  # the class that the stored replies came from
class FailingModel:
    version = "1"

    def generate(self, requests):
        raise eyechart.ModelError("a stored reply was not found")


@pytest.fixture(params=sorted(RELEASED.parent.iterdir()), ids=lambda directory: directory.name)
def released_directory(request, workspace):
    ignore = shutil.ignore_patterns("inputs", "outputs", "snapshots")
    shutil.copytree(request.param, workspace, dirs_exist_ok=True, ignore=ignore)
    return request.param


@pytest.mark.parametrize("run_name", ["run", "probe", "retrieval"])
def test_run_directory_opens_without_loss(released_directory, run_name):
    result = eyechart.score(run_name)
    released_answers = read_json_lines(released_directory / run_name / "answers.jsonl")
    assert_superset(read_json_lines(f"{run_name}/answers.jsonl"), released_answers)
    released_summary = read_json(released_directory / run_name / "summary.json")
    assert result.summary.correct == released_summary["correct"] > 0
    assert result.summary.metrics.keys() >= released_summary["metrics"].keys()
    assert eyechart.report(run_name, released_directory / run_name, out="both.html").complete
    eyechart.export(run_name, format="csv", out="answers.csv")
    exported_text = Path("answers.csv").read_text(encoding="utf-8")
    assert all(answer["id"] in exported_text for answer in released_answers)


@pytest.mark.parametrize("output_directory", ["run", "new-run"])
def test_store_answers_every_question(released_directory, output_directory):
    result = eyechart.run("questions.jsonl", model=FailingModel(), out=output_directory, **SETTINGS)
    released_answers = read_json_lines(released_directory / "run/answers.jsonl")
    assert result.summary.complete
    assert result.answers["reply"].to_list() == [answer["reply"] for answer in released_answers]
