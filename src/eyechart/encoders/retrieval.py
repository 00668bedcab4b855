"""Retrieval: each test image is a query against the train images."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from eyechart.encoders.evaluation import EncoderEvaluation, Prediction, Predictor
from eyechart.encoders.heads import LinearHead
from eyechart.encoders.knn import QueryResult, rank_gallery
from eyechart.encoders.labels import Labels, list_labels
from eyechart.encoders.paper_protocol import MAX_GALLERY_SIZE, ClassRanker, GridTrainer
from eyechart.storage.feature_cache import Vectors
from eyechart.types import Answer

_RankFunction = Callable[[Vectors, Labels], Iterator[QueryResult]]


def compute_retrieval_answers(evaluation: EncoderEvaluation) -> Iterator[Answer]:
    """Return unscored answers for the original and corrupted test images."""
    if evaluation.settings.protocol == "paper":
        return evaluation.iter_answers(_build_paper_predictor(evaluation))
    names = evaluation.feature_names if evaluation.settings.features else evaluation.feature_names[:1]
    gallery = evaluation.get_gallery(names)
    description = f"Cosine similarity of {'+'.join(names)} features, in a gallery of {len(gallery):,} train images."
    rank = partial(rank_gallery, gallery=gallery, gallery_labels=evaluation.train_labels, device=evaluation.device)
    return evaluation.iter_answers(Predictor(names, partial(_predict_classes, evaluation, rank), {"head": description}))


def _build_paper_predictor(evaluation: EncoderEvaluation) -> Predictor:
    def create_ranker(head: LinearHead) -> _RankFunction:
        gallery = evaluation.get_gallery(head.feature_names)
        indices = np.random.default_rng(evaluation.settings.seed).permutation(len(gallery))[:MAX_GALLERY_SIZE]
        return ClassRanker(head, gallery, evaluation.train_labels, indices).rank_classes

    def compute_macro_recall(head: LinearHead) -> float:
        rank = create_ranker(head)
        hit_counts, class_sizes = np.zeros((2, len(evaluation.splits.classes)))
        for frame, vectors in evaluation.iter_test_blocks(head.feature_names):
            labels = evaluation.get_labels(frame)
            hit_counts += np.array([result.first_relevant_rank == 1 for result in rank(vectors, labels)]) @ labels
            class_sizes += labels.sum(axis=0)
        return float(np.mean(hit_counts[class_sizes > 0] / class_sizes[class_sizes > 0]))

    head, extra = evaluation.select_paper_head(GridTrainer.train_projections, compute_macro_recall)
    train_count = evaluation.train.height
    extra["head"] += f" The gallery holds {min(train_count, MAX_GALLERY_SIZE):,} of {train_count:,} train images."
    return Predictor(head.feature_names, partial(_predict_classes, evaluation, create_ranker(head)), extra)


def _predict_classes(
    evaluation: EncoderEvaluation, rank: _RankFunction, vectors: Vectors, labels: Labels
) -> Iterator[Prediction]:
    for result, gold in zip(rank(vectors, labels), list_labels(labels), strict=True):
        classes = evaluation.get_train_classes(result.neighbors[0][0])
        class_index = next((label for label in classes if label in gold), classes[0])
        extra = {"value": result.average_precision, "rank": result.first_relevant_rank}
        yield class_index, extra | {"neighbours": evaluation.format_neighbors(result.neighbors)}
