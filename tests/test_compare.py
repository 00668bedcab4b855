"""`compare`: question pairing, the leaderboard and warnings."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from compared_runs import run_quiz, write_quiz
from PIL import Image
from published_fixtures import ScriptedModel, get_hvcu_gold, get_hvcu_position, write_heritage_data, write_hvcu_data
from typer.testing import CliRunner

import eyechart
from eyechart.cli import app


def join_notes(result):
    return "\n".join(result.comparison.notes)


def test_better_run_ranks_first_and_disagreements_are_listed(tmp_path):
    quiz = write_quiz(tmp_path)
    weak_run = run_quiz(quiz, "weak", range(12))
    strong_run = run_quiz(quiz, "strong", range(2, 36))
    original_mtimes = {path: path.stat().st_mtime_ns for path in weak_run.iterdir()}
    result = eyechart.compare(weak_run, strong_run, disagreements="disagreements.csv")
    assert result.to_frame().select("rank", "run", "score").rows() == [(1, "strong", 85), (2, "weak", 30)]
    (difference,) = result.differences
    assert (difference.pairs, difference.difference, difference.better) == (40, pytest.approx(-55), "strong")
    assert difference.interval[0] < -55 < difference.interval[1] < 0
    disagreements = pl.read_csv("disagreements.csv")
    assert disagreements["id"].to_list() == [f"q{number}" for number in (0, 1, *range(12, 36))]
    assert disagreements["first_status"].to_list() == ["correct"] * 2 + ["wrong"] * 24
    assert {path: path.stat().st_mtime_ns for path in weak_run.iterdir()} == original_mtimes
    with pytest.raises(eyechart.InputError, match="does not exist yet"):
        eyechart.compare(weak_run, strong_run, disagreements="disagreements.csv")


def test_pairing_ignores_ids_order_and_file_names_and_needs_no_image_files(tmp_path):
    def rename_id_and_image(number, row):
        (tmp_path / "renamed" / row["images"][0]).rename(tmp_path / "renamed" / f"{99 - number}.png")
        return row | {"id": f"q{39 - number}", "images": [f"{99 - number}.png"]}

    first_run = run_quiz(write_quiz(tmp_path / "original"), "first", range(15))
    second_run = run_quiz(write_quiz(tmp_path / "renamed", range(39, -1, -1), rename_id_and_image), "second", range(15))
    shutil.rmtree(tmp_path / "original")
    result = eyechart.compare(first_run, second_run)
    assert result.differences[0].pairs == 40
    assert result.disagreements().is_empty()
    assert join_notes(result) == ""


def test_edited_question_with_same_id_is_unpaired_and_reported(tmp_path):
    def edit_question(number, row):
        if number == 3:
            Image.new("RGB", (9, 9)).save(tmp_path / "new" / row["images"][0])
        changes = {0: {"answer": "D"}, 1: {"question": "Number 1, again?"}, 2: {"options": [*row["options"], "back"]}}
        return row | changes.get(number, {})

    old_run = run_quiz(write_quiz(tmp_path / "old"), "before", range(20))
    new_run = run_quiz(write_quiz(tmp_path / "new", range(38), edit_question), "after", range(20))
    result = eyechart.compare(old_run, new_run)
    assert result.differences[0].pairs == 34
    for expected in ("share 34", "Only in before: 6", "Only in after: 4", "other images: 1", "options or gold: 3"):
        assert expected in join_notes(result)


def test_duplicate_question_is_paired_once_per_occurrence(tmp_path):
    ids = iter(range(9))
    quiz = write_quiz(tmp_path, [0, 0, 0, 1], lambda number, row: row | {"id": f"copy {next(ids)}"})
    assert eyechart.compare(run_quiz(quiz, "a", [0]), run_quiz(quiz, "b", [1])).differences[0].pairs == 4


def test_failed_requests_are_excluded_from_both_runs_and_do_not_improve_rank(tmp_path):
    quiz = write_quiz(tmp_path)
    partial_run = run_quiz(quiz, "partial", range(18), failed_numbers=range(20, 40))
    full_run = run_quiz(quiz, "full", range(20))
    result = eyechart.compare(partial_run, full_run)
    leaderboard = result.to_frame().select("run", "score", "shared_score", "complete")
    assert leaderboard.rows() == [("full", 50, 100, True), ("partial", 90, 90, False)]
    assert (result.differences[0].pairs, result.disagreements().height) == (20, 2)
    cli_result = CliRunner().invoke(app, ["compare", str(partial_run), str(full_run)])
    assert cli_result.exit_code == 1
    assert "partial [incomplete]" in cli_result.stdout
    assert "partial [incomplete]" in result._repr_html_()


def test_json_lists_differing_settings_and_marks_sampled_run(tmp_path):
    quiz = write_quiz(tmp_path)
    full_run = run_quiz(quiz, "full", range(30))
    sampled_run = run_quiz(quiz, "sampled", range(9), limit=25, max_tokens=4, parallel=2)
    cli_result = CliRunner().invoke(app, ["compare", str(full_run), str(sampled_run), "--json"])
    assert cli_result.exit_code == 0
    output = json.loads(cli_result.stdout)
    assert output["settings"]["max_tokens"] == {"full": None, "sampled": 4}
    assert set(output["settings"]) == {"limit", "max_tokens", "revision"}
    assert [row["sample"] for row in output["leaderboard"]] == [False, True]
    assert len(output["disagreements"][0]["questions"]) == output["disagreements"][0]["only_first_right"] > 0


def test_scores_of_shared_variations_match_summary(tmp_path):
    quiz = write_quiz(tmp_path)
    accurate_run = run_quiz(quiz, "accurate", range(30), circular=True, blind=True, hint=True)
    constant_run = eyechart.run(quiz, model=ScriptedModel(), out="constant", circular=True, blind=True)
    result = eyechart.compare(accurate_run, constant_run)
    scores = {row.measure: (row.first_score, row.second_score) for row in result.differences}
    assert scores == {"accuracy": (75, 25), "circular": (75, 0), "blind": (0, 25), "blind+circular": (0, 0)}
    for name, metrics in constant_run.summary.metrics["variations"].items():
        assert metrics["accuracy"] == scores[name][1]
    assert "hint" in join_notes(result)


def test_context_mode_and_independent_mode_are_paired_on_primary_metric(tmp_path):
    def make_reply(request):
        item, level = get_hvcu_position(request)
        has_history = any(message.role == "assistant" for message in request.turns)
        is_correct = level < 3 or item == 0 or has_history
        return get_hvcu_gold(item, level if is_correct else level + 1)

    benchmark = write_hvcu_data(tmp_path / "Data", (8, 3, 2))
    model = ScriptedModel(make_reply)
    independent_run = eyechart.run(benchmark, model=model, out="independent")
    eyechart.run(benchmark, model=model, out="context", context_mode=True)
    result = eyechart.compare("context", "independent")
    score, accuracy = result.differences
    assert (score.measure, score.pairs, accuracy.pairs) == ("score", 13, 39)
    assert score.difference == pytest.approx(100 - independent_run.summary.metrics["score"])
    assert score.second_score == pytest.approx(100 * (1 / 8 + 1 / 3 + 1 / 2) / 3)
    assert result.comparison.settings == {"context_mode": {"context": True, "independent": False}}
    assert join_notes(result) == ""


@pytest.mark.parametrize(("format_name", "write_data"), [("hvcu", write_hvcu_data), ("heritage", write_heritage_data)])
def test_result_file_is_paired_by_image_content_or_else_file_name(tmp_path, format_name, write_data):
    run = eyechart.run(write_data(tmp_path / "data"), model=ScriptedModel(), out="run")
    eyechart.export(run, format=format_name, out="exported")
    for has_image_files in (True, False):
        if not has_image_files:
            shutil.rmtree(tmp_path / "data")
        result = eyechart.compare("run", "exported")
        assert result.differences[-1].pairs == run.summary.questions
        assert result.disagreements().is_empty()
        assert ("pair by file name" in join_notes(result)) != has_image_files
        assert "records no settings" in join_notes(result)


def test_incomparable_inputs_are_rejected(tmp_path):
    run = run_quiz(write_quiz(tmp_path / "a", range(4)), "first", ())
    disjoint_run = run_quiz(write_quiz(tmp_path / "b", range(4, 8)), "disjoint", ())
    Path("empty").mkdir()
    for runs, message in (
        ([run], "at least two"),
        ([run, disjoint_run], "no two runs asked the same question"),
        ([run, "missing"], "no such file"),
        ([run, "empty"], "neither a run directory"),
    ):
        with pytest.raises(eyechart.InputError, match=message):
            eyechart.compare(runs)
    assert eyechart.compare(run, run).differences[0].p_value == 1


def test_runs_without_common_scored_question_are_unranked(tmp_path):
    quiz = write_quiz(tmp_path, range(4))
    runs = run_quiz(quiz, "a", range(4), failed_numbers=(0, 1)), run_quiz(quiz, "b", (), failed_numbers=(2, 3))
    result = eyechart.compare(runs)
    assert result.differences == []
    assert [row.rank for row in result.leaderboard] == [None, None]
    assert "no answered question common" in eyechart.report(runs).path.read_text(encoding="utf-8")
