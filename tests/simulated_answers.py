"""Answers that are correlated within their clusters, with a known true accuracy."""

import numpy as np
import polars as pl

from eyechart.runner.early_stopping import EarlyStoppingRule
from eyechart.scoring.metrics.base import ACCURACY


def simulate_correctness(rng, accuracy, correlation, cluster_sizes):
    """Return whether each answer is correct, in cluster order, from a beta-binomial model with this `correlation`."""
    cluster_count = len(cluster_sizes)
    if correlation >= 1:
        probabilities = rng.random(cluster_count) < accuracy
    elif correlation <= 0 or accuracy in (0, 1):
        probabilities = np.full(cluster_count, accuracy)
    else:
        concentration = 1 / correlation - 1
        probabilities = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, cluster_count)
    return rng.random(int(np.sum(cluster_sizes))) < np.repeat(probabilities, cluster_sizes)


def draw_correlated_uniforms(rng, clusters, shared_probability):
    """Return a uniform number for each row. With `shared_probability`, it is the one number of the row's cluster."""
    cluster_values = rng.random(clusters.max() + 1)[clusters]
    is_shared = rng.random(len(clusters)) < shared_probability
    return np.where(is_shared, cluster_values, rng.random(len(clusters)))


def add_scores(answers):
    """Set the `score` that the default scorer gives with each `status`."""
    scores = {"correct": 1.0, "wrong": 0.0, "unreadable": 0.0}
    return answers.with_columns(score=pl.col("status").replace_strict(scores, default=None, return_dtype=pl.Float64))


def make_statuses(is_correct):
    return pl.Series(["wrong", "correct"]).gather(is_correct.astype(np.uint32))


def run_margin_trials(accuracy, *, image_count, margin, trial_count, questions_per_image=4, correlation=0.3, seed=0):
    """Yield for each trial the size of the `--margin` sample, and whether its interval covers the full run's score."""
    rng = np.random.default_rng(seed)
    questions = pl.select(id=pl.int_range(image_count * questions_per_image)).with_columns(
        cluster=pl.col("id") // questions_per_image,
        gold=pl.lit("A"),
        variant=pl.lit(""),
        rotation=0,
        image_digests=pl.lit(None, pl.List(pl.String)),
    )
    rule = EarlyStoppingRule(margin, ACCURACY, questions)
    cluster_sizes = np.full(image_count, questions_per_image)
    is_correct = simulate_correctness(rng, accuracy, correlation, cluster_sizes).reshape(image_count, -1)
    population_accuracy = 100 * is_correct.mean()
    for _ in range(trial_count):
        image_order = rng.permutation(image_count)
        for _, end in rule.iter_rounds(image_count):
            scores = is_correct[image_order[:end]].ravel().astype(float)
            low, high = rule.update_estimate(questions.head(len(scores)).with_columns(score=scores)).interval
        yield len(scores), low - 1e-9 <= population_accuracy <= high + 1e-9
