"""Metrics of question chains: accuracy by level, full-chain accuracy and first failures."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_answers import add_scores

from eyechart.dataframes import to_frame
from eyechart.scoring.metrics.chains import compute_chain_metrics
from eyechart.types import Answer

STATUSES = {"c": "correct", "w": "wrong", "u": "unreadable", "e": "error", "g": "ungraded"}


def make_answers(*chains, get_tags=lambda chain_index, step: {}):
    """Return answers in reverse step order, and one outside any chain. A chain is a string of `STATUSES` keys."""
    rows = [
        Answer(
            id=f"{chain_index}/{step}",
            prompt="",
            kind="choice",
            gold="A",
            chain=f"{chain_index:03}",
            step=step,
            cluster=str(chain_index),
            status=STATUSES[letter],
            tags=get_tags(chain_index, step),
        )
        for chain_index, chain in enumerate(chains)
        for step, letter in enumerate(chain)
    ]
    unchained_answer = Answer(id="unchained", prompt="", kind="yesno", gold="no", status="wrong")
    return add_scores(to_frame([*reversed(rows), unchained_answer], Answer))


@pytest.mark.parametrize(
    ("chain", "expected_counts", "expected_failures"),
    [
        ("ccc", {"correct": 1}, {}),
        ("cwu", {"wrong": 1}, {"2": 1}),
        ("cuw", {"unreadable": 1}, {"2": 1}),
        ("wce", {"errors": 1}, {}),
        ("cg", {}, {}),
    ],
)
def test_chain_has_status_of_first_failure_unless_a_step_is_unscored(chain, expected_counts, expected_failures):
    answers = make_answers(chain, get_tags=lambda chain_index, step: {"task": "x"})
    statistics = compute_chain_metrics(answers).metrics["chains_by_task"]["x"]
    counts = {name: statistics["chains"][name] for name in ("correct", "wrong", "unreadable", "errors")}
    assert counts == dict.fromkeys(counts, 0) | expected_counts
    assert statistics["chains"]["questions"] == 1
    assert statistics["first_failing_level"] == expected_failures


def test_report_has_level_accuracies_chain_accuracy_and_first_failures():
    report = compute_chain_metrics(make_answers("ccc", "cwc", "wcw", "ccu", "cee"))
    assert report.metrics == {
        "chain_accuracy": 25,
        "level_1_accuracy": 80,
        "level_2_accuracy": 75,
        "level_3_accuracy": 50,
        "chains": 5,
        "incomplete_chains": 1,
        "first_failing_level": {"1": 1, "2": 1, "3": 1},
    }
    assert all(low < report.metrics[name] < high for name, (low, high) in report.intervals.items())
    assert len(report.intervals) == 4
    assert [row[-1] for row in report.tables[0].rows] == pytest.approx([100 / 3] * 3 + [100])
    assert "1 of 5" in report.notes[0]


def test_levels_are_sorted_numerically():
    table = compute_chain_metrics(make_answers("c" * 11 + "w", "cc")).tables[0]
    assert [row[0] for row in table.rows] == [*map(str, range(1, 13)), "Full chain"]


def test_level_tag_names_levels_only_if_unique_within_chain():
    distinct_levels = make_answers("cw", get_tags=lambda chain_index, step: {"level": ("see", "infer")[step]})
    assert compute_chain_metrics(distinct_levels).metrics["first_failing_level"] == {"see": 0, "infer": 1}
    repeated_levels = make_answers("cw", get_tags=lambda chain_index, step: {"level": "hard"})
    assert compute_chain_metrics(repeated_levels).metrics["first_failing_level"] == {"1": 0, "2": 1}


def test_chains_are_grouped_by_task_and_aspect_tags():
    tags = [{"task": "x"}, {"task": "x", "aspect": "joy"}, {"task": "y", "aspect": "joy"}]
    report = compute_chain_metrics(make_answers("cc", "cw", "w", get_tags=lambda chain_index, step: tags[chain_index]))
    by_task = report.metrics["chains_by_task"]
    assert (by_task["x"]["chains"]["accuracy"], by_task["x"]["first_failing_level"]) == (50, {"2": 1})
    assert report.metrics["chains_by_aspect"]["joy"]["chains"]["questions"] == 2
    assert report.tables[1].rows[1][3] is None  # task y has no second level


def test_tag_that_varies_within_chain_does_not_group_chains():
    report = compute_chain_metrics(make_answers("cc", "cw", get_tags=lambda chain_index, step: {"task": "xy"[step]}))
    assert "chains_by_task" not in report.metrics


def test_report_is_empty_without_chains():
    assert not compute_chain_metrics(make_answers()).metrics


@settings(max_examples=30)
@given(st.lists(st.text("cwue", min_size=1, max_size=5), min_size=1, max_size=12))
def test_every_chain_is_correct_or_incomplete_or_fails_at_one_level(chains):
    metrics = compute_chain_metrics(make_answers(*chains)).metrics
    complete_chains = [chain for chain in chains if "e" not in chain]
    correct_count = sum(set(chain) == {"c"} for chain in complete_chains)
    assert metrics["incomplete_chains"] == len(chains) - len(complete_chains)
    assert sum(metrics["first_failing_level"].values()) == len(complete_chains) - correct_count
    expected_accuracy = pytest.approx(100 * correct_count / len(complete_chains)) if complete_chains else None
    assert metrics["chain_accuracy"] == expected_accuracy
