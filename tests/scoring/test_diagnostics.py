"""Chance-level accuracy, balanced accuracy, calibration and the intervals of variations."""

import numpy as np
import polars as pl
import pytest
from simulated_answers import add_scores, make_statuses
from sklearn.metrics import balanced_accuracy_score, brier_score_loss

from eyechart.benchmarks.hvcu.metrics import SCORE
from eyechart.dataframes import to_frame
from eyechart.scoring.metrics.calibration import compute_calibration_metrics
from eyechart.scoring.metrics.diagnostics import compute_baseline_metrics
from eyechart.scoring.metrics.variations import compute_variation_metrics
from eyechart.types import Answer


def make_answers(rows):
    """Return an answer for each dictionary of fields, each in a separate cluster."""
    defaults = {"prompt": "?", "kind": "short", "gold": "x", "status": "correct"}
    answers = [Answer(id=str(index), cluster=str(index), **defaults | row) for index, row in enumerate(rows)]
    return add_scores(to_frame(answers, Answer))


def simulate_calibration(rng, answer_count, overconfidence):
    """Return the `calibration` metric, the confidences and the correctness of simulated yes/no answers."""
    confidences = rng.uniform(0.5, 1, answer_count)
    is_correct = rng.random(answer_count) < confidences - overconfidence
    rows = [
        {
            "kind": "yesno",
            "probabilities": (confidence, 1 - confidence),
            "gold": "yes" if status == "correct" else "no",
            "status": status,
        }
        for confidence, status in zip(confidences.tolist(), make_statuses(is_correct), strict=True)
    ]
    return compute_calibration_metrics(make_answers(rows)).metrics["calibration"], confidences, is_correct


def test_chance_depends_on_option_count_of_each_question():
    rows = [{"kind": "choice", "options": tuple("wxyz"), "gold": "A"}, {"kind": "yesno"}, {}, {"status": "error"}]
    assert compute_baseline_metrics(make_answers(rows)).metrics == {"chance": 25}
    assert compute_baseline_metrics(make_answers([{}])).metrics == {}


def test_balanced_accuracy_matches_scikit_learn():
    rng = np.random.default_rng(0)
    golds = rng.choice(3, 200, p=[0.8, 0.15, 0.05])
    predictions = rng.choice(3, 200, p=[0.8, 0.1, 0.1])
    tagged_rows, choice_rows = [], []
    for index, (gold, status) in enumerate(zip(golds, make_statuses(golds == predictions), strict=True)):
        tagged_rows.append({"tags": {"class": str(gold)}, "status": status})
        options = tuple(np.roll(list("xyz"), index - gold).tolist())
        choice_rows.append({"kind": "choice", "options": options, "gold": "ABC"[index % 3], "status": status})
    for rows in (tagged_rows, choice_rows):
        metrics = compute_baseline_metrics(make_answers([*rows, {"kind": "yesno", "gold": "no"}])).metrics
        assert metrics["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(golds, predictions))


def test_unique_golds_have_no_balanced_accuracy():
    answers = make_answers({"gold": f"text {index}"} for index in range(20))
    assert "balanced_accuracy" not in compute_baseline_metrics(answers).metrics


def test_calibration_measures_overconfidence():
    calibration, confidences, is_correct = simulate_calibration(np.random.default_rng(0), 5000, overconfidence=0.2)
    assert calibration["ece"] == pytest.approx(100 * (confidences.mean() - is_correct.mean()))
    assert 15 < calibration["ece_interval"][0] < 20 < calibration["ece_interval"][1] < 25
    assert calibration["brier"] == pytest.approx(100 * brier_score_loss(is_correct, confidences, scale_by_half=False))
    assert [round(row["confidence"]) for row in calibration["bins"]] == [55, 65, 75, 85, 95]


def test_calibration_intervals_cover_true_values_of_calibrated_model():
    rng = np.random.default_rng(0)
    trials = [simulate_calibration(rng, 150, overconfidence=0)[0] for _ in range(60)]
    assert np.mean([trial["ece_interval"][0] == 0 for trial in trials]) >= 0.9
    assert np.mean([trial["brier_interval"][0] < 100 / 3 < trial["brier_interval"][1] for trial in trials]) >= 0.9


def test_variation_interval_covers_difference_in_mean_of_unequal_tasks():
    rng = np.random.default_rng(0)
    tasks = np.repeat([0, 1], [12, 100])
    original = make_answers({"chain": str(index), "tags": {"task": str(task)}} for index, task in enumerate(tasks))
    is_covered = []
    for _ in range(60):
        statuses = make_statuses(rng.random(len(tasks)) < np.where(tasks, 0.9, 0.5))
        blind = original.with_columns(base="id", id=pl.col("id") + "b", variant=pl.lit("blind"), status=statuses)
        report = compute_variation_metrics(add_scores(pl.concat([original, blind])), [SCORE])
        low, high = report.metrics["variations"]["blind"]["score"]["difference_interval"]
        is_covered.append(low <= -30 <= high)
    assert np.mean(is_covered) >= 0.9
