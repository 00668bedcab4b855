"""The statistics that `compare` reports, on synthetic results."""

import numpy as np
import polars as pl
import pytest
from compared_runs import make_synthetic_result
from hypothesis import given, settings
from hypothesis import strategies as st

import eyechart


@settings(max_examples=15)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30), st.integers(0, 99))
def test_row_order_has_no_effect_and_run_order_changes_only_sign(outcomes, seed):
    first_outcomes, second_outcomes = np.array(outcomes).T
    first = make_synthetic_result("a", first_outcomes)
    second = make_synthetic_result("b", second_outcomes)
    shuffled = eyechart.Result(second.summary, second.answers.sample(fraction=1, shuffle=True, seed=seed))
    (forward,) = eyechart.compare(first, shuffled).differences
    (backward,) = eyechart.compare(second, first).differences
    assert forward.difference == pytest.approx(100 * (first_outcomes.mean() - second_outcomes.mean()))
    assert (forward.difference, forward.p_value) == pytest.approx((-backward.difference, backward.p_value))


@pytest.mark.parametrize(("questions_per_image", "expected_better"), [(1, "a"), (20, None)])
def test_questions_on_same_image_are_not_treated_as_independent(questions_per_image, expected_better):
    cluster = pl.format("c{}", pl.col("n") // questions_per_image)
    results = (
        make_synthetic_result(name, np.arange(400) < correct_count, cluster=cluster)
        for name, correct_count in (("a", 240), ("b", 200))
    )
    assert eyechart.compare(results).differences[0].better == expected_better


def test_holm_correction_can_remove_significance():
    results = [
        make_synthetic_result(f"m{correct_count}-{index}", np.arange(50) < correct_count)
        for index, correct_count in enumerate((27, 20, 20, 20, 20))
    ]
    assert eyechart.compare(results[:2]).differences[0].better == "m27-0"
    difference = eyechart.compare(results).differences[0]
    assert difference.adjusted_p_value == pytest.approx(10 * difference.p_value)
    assert difference.better is None


def test_models_are_ranked_across_dataset_tag():
    tags = pl.format('{{"dataset":"set {}"}}', pl.col("n") // 10)
    indices_in_dataset = np.arange(80) % 10
    results = [
        make_synthetic_result(name, indices_in_dataset < correct_count, tags=tags)
        for name, correct_count in (("weak", 2), ("strong", 8), ("medium", 5))
    ]
    ranking = eyechart.compare(results).comparison.ranking
    assert list(ranking.mean_ranks.items()) == [("strong", 1), ("medium", 2), ("weak", 3)]
    assert ranking.scores["set 3"] == {"strong": 80, "medium": 50, "weak": 20}
    assert ranking.statistic == pytest.approx(16)


def test_ranking_across_benchmarks_excludes_model_with_missing_benchmark():
    results = []
    for benchmark_index in range(3):
        prompt = pl.format(f"Benchmark {benchmark_index}: {{}}?", "n")
        correct_counts = {"weak": 2, "strong": 8}
        if benchmark_index > 0:
            correct_counts["partial"] = 9
        for name, correct_count in correct_counts.items():
            results.append(make_synthetic_result(name, np.arange(10) < correct_count, prompt=prompt))
    comparison = eyechart.compare(results).comparison
    assert [row.benchmark for row in comparison.leaderboard] == [1, 1, 2, 2, 2, 3, 3, 3]
    assert len(comparison.differences) == 1 + 3 + 3
    assert comparison.ranking.mean_ranks == {"strong": 1, "weak": 2}
    assert any("Not ranked" in note and "partial" in note for note in comparison.notes)


def test_retrieval_runs_are_compared_by_mean_average_precision():
    def make_retrieval_result(name, min_average_precision):
        extra = pl.format('{{"value":{},"rank":1}}', min_average_precision + pl.col("n") / 1000)
        columns = {"kind": pl.lit("label"), "format": pl.lit("retrieval"), "accepted": pl.lit(["yes"])}
        return make_synthetic_result(name, [True] * 100, extra=extra, **columns)

    comparison = eyechart.compare(make_retrieval_result("a", 0.5), make_retrieval_result("b", 0.75))
    map_difference, top1_difference = comparison.differences
    assert (map_difference.measure, map_difference.better) == ("map", "b")
    assert map_difference.difference == pytest.approx(-25)
    assert (top1_difference.difference, top1_difference.better) == (0, None)
