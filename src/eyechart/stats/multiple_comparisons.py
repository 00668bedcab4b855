"""Holm's correction, and Friedman's and Nemenyi's tests of ranks across datasets (Demšar, 2006)."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from msgspec import Struct

SIGNIFICANCE_LEVEL = 0.05


class RankDifference(Struct):
    better: str
    worse: str
    gap: float  # in mean rank
    p_value: float  # Nemenyi's, which allows for all pairs
    significant: bool  # in Friedman's test too


class Ranking(Struct):
    scores: dict[str, dict[str, float]]  # by dataset, then model
    mean_ranks: dict[str, float]  # best first
    statistic: float
    p_value: float
    critical_difference: float | None  # None for two models, which take the exact sign test
    pairs: list[RankDifference]


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order of `p_values`."""
    adjusted_values = [1.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted_values[index] = min(running_max, 1.0)
    return adjusted_values


def rank_models(scores: Mapping[str, Mapping[str, float]]) -> Ranking | None:
    """Rank the models that have a score on every dataset. Return None for fewer than two models or datasets."""
    models = [model for model in next(iter(scores.values()), {}) if all(model in row for row in scores.values())]
    model_count = len(models)
    if len(scores) < 2 or model_count < 2:
        return None
    from scipy import stats  # slow to import, and seldom needed

    ranks = stats.rankdata([[-row[model] for model in models] for row in scores.values()], axis=1)
    mean_ranks = dict(sorted(zip(models, ranks.mean(axis=0).tolist(), strict=True), key=lambda item: item[1]))
    standard_error = math.sqrt(model_count * (model_count + 1) / (12 * len(scores)))
    if not np.ptp(ranks):
        statistic, p_value = 0.0, 1.0
    elif model_count == 2:  # the chi-square approximation would call four wins out of four significant
        win_count, loss_count = (int(np.sum(ranks[:, 0] == rank)) for rank in (1, 2))
        statistic = (win_count - loss_count) ** 2 / (win_count + loss_count)
        p_value = float(stats.binomtest(win_count, win_count + loss_count).pvalue)
    else:
        statistic, p_value = map(float, stats.friedmanchisquare(*ranks.T))

    nemenyi = stats.studentized_range(model_count, np.inf) if model_count > 2 else None
    critical_difference = standard_error * float(nemenyi.isf(SIGNIFICANCE_LEVEL)) if nemenyi else None
    pairs = []
    for better, worse in combinations(mean_ranks, 2):
        gap = mean_ranks[worse] - mean_ranks[better]
        pair_p_value = float(nemenyi.sf(gap / standard_error)) if nemenyi else p_value
        pairs.append(RankDifference(better, worse, gap, pair_p_value, max(pair_p_value, p_value) < SIGNIFICANCE_LEVEL))
    sorted_scores = {name: {model: row[model] for model in mean_ranks} for name, row in scores.items()}
    return Ranking(sorted_scores, mean_ranks, statistic, p_value, critical_difference, pairs)
