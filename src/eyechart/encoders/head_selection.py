"""Selection of a head's features and L2 penalty on a validation split."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from torch.nn import functional

from eyechart.encoders.features import FeatureMatrix, FeatureNames
from eyechart.encoders.heads import UNSEEN_CLASS_SCORE, LinearHead, TrainingSet
from eyechart.encoders.labels import split_validation

logger = logging.getLogger(__name__)

PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
DEFAULT_PENALTY = 1.0


class ValidationMetrics(NamedTuple):
    error_count: int
    loss: float


def find_best_index(results: Sequence[ValidationMetrics], is_multi_label: bool) -> int:
    """Select by loss among the results within one standard error of the lowest error count, which alone is noisy."""
    min_errors = min(result.error_count for result in results)
    threshold = math.inf if is_multi_label else min_errors + math.sqrt(min_errors)
    return min(range(len(results)), key=lambda index: (results[index].error_count > threshold, results[index].loss))


def evaluate_head(head: LinearHead, dataset: TrainingSet) -> ValidationMetrics:
    """Evaluate on the first view. The loss ignores the classes that `head` was not trained on."""
    error_count = 0
    loss = 0.0
    is_seen = head.bias > UNSEEN_CLASS_SCORE
    first_view = dataset.select_features(head.feature_names).features.select_rows(np.arange(dataset.image_count))
    for indices, vectors in first_view.iter_blocks(4096):
        for scores, label_mask in head.iter_scores(vectors, dataset.labels[indices]):
            error_count += int((~label_mask.gather(1, scores.argmax(1, keepdim=True))).sum())
            log_norms = functional.softplus(scores) if dataset.is_multi_label else scores.logsumexp(1)
            loss += float(log_norms.sum() - scores[label_mask & is_seen].sum())
    return ValidationMetrics(error_count, loss)


def select_head(
    dataset: TrainingSet,
    feature_sets: Sequence[FeatureNames],
    penalties: Sequence[float],
    seed: int,
    fit_head: Callable[[TrainingSet, float], LinearHead],
) -> tuple[LinearHead, str]:
    """Select the features, then the penalty. Returns the head fitted on all of `dataset`, and its description."""
    names = feature_sets[0]
    penalty = DEFAULT_PENALTY if DEFAULT_PENALTY in penalties else penalties[0]
    cache_rows = dataset.features.rows[: dataset.image_count]
    train_indices, validation_indices = split_validation(dataset.labels, cache_rows, seed)
    image_count = len(validation_indices)

    @cache
    def validate_head(names: FeatureNames, penalty: float) -> ValidationMetrics:
        head = fit_head(dataset.select_images(train_indices).select_features(names), penalty)
        metrics = evaluate_head(head, dataset.select_images(validation_indices))
        accuracy = 100 - 100 * metrics.error_count / image_count
        message = "Validation with %s, l2 %g: top-1 %.2f, log loss %.4f"
        logger.info(message, "+".join(names), penalty, accuracy, metrics.loss / image_count)
        return metrics

    if len(feature_sets) == len(penalties) == 1:
        method = "as given"
    elif not image_count:
        method = "by default: no class has an image to spare"
    else:
        results = [validate_head(candidate, penalty) for candidate in feature_sets]
        names = feature_sets[find_best_index(results, dataset.is_multi_label)]
        results = [validate_head(names, candidate) for candidate in penalties]
        penalty = penalties[find_best_index(results, dataset.is_multi_label)]
        method = f"chosen on {image_count:,} of them"
    views = f" in {dataset.view_count} views" if dataset.view_count > 1 else ""
    selection = f"Features {'+'.join(names)}, l2 {penalty:g}, {method}."
    description = f"Fitted on {dataset.image_count:,} train images{views}. {selection}"
    return fit_head(dataset.select_features(names), penalty), description


def list_token_feature_sets(names: FeatureNames) -> list[FeatureNames]:
    """Return the combinations of class tokens and `patches` that `names` allows."""
    feature_sets = [("cls",), ("cls", "patches"), ("cls", "cls2"), ("cls", "cls2", "patches")]
    return [feature_set for feature_set in feature_sets if set(feature_set) <= set(names)]


def list_feature_sets(features: FeatureMatrix) -> list[FeatureNames]:
    """Return the candidates, the encoder's default first. A duplicate, such as DINOv2's `pooled`, is omitted."""
    names_by_content: dict[bytes, FeatureNames] = {}
    for name in features.names:
        if name != "cls2":
            names_by_content.setdefault(features.cache.read_rows(features.rows[:64], [name]).tobytes(), (name,))
    return list(dict.fromkeys([*names_by_content.values(), *list_token_feature_sets(features.names)]))
