"""The paper protocol (arXiv 2504.14988): many heads are trained together, and the best on the test set is reported."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eyechart.encoders import heads
from eyechart.encoders.features import FeatureMatrix, FeatureNames
from eyechart.encoders.heads import LinearHead, TrainingSet
from eyechart.encoders.knn import NEIGHBOR_COUNT, QueryResult
from eyechart.encoders.labels import Labels, list_labels
from eyechart.encoders.linalg import multiply_transposed
from eyechart.errors import InputError
from eyechart.progress import ProgressCallback
from eyechart.storage.feature_cache import Indices, Vectors

_BATCH_SIZE = 128
_LEARNING_RATES = tuple(rate * _BATCH_SIZE / 256 for rate in (0.001, 0.002, 0.005, 0.01, 0.02, 0.05))
_PROJECTION_SIZE = 512
_TRIPLET_MARGIN = 1.0
MAX_GALLERY_SIZE = 20_000
_TOP_K = 10

HeadGrid = dict[tuple[FeatureNames, float], LinearHead]  # by features and learning rate


@dataclass(frozen=True)
class GridTrainer:
    """Trains one head per feature set and learning rate. Each step samples one cached view of each image."""

    feature_sets: Sequence[FeatureNames]
    step_count: int
    seed: int
    on_progress: ProgressCallback

    def train_classifiers(self, dataset: TrainingSet) -> HeadGrid:
        def compute_gradient(weights: Tensor, vectors: Tensor, batch: Indices) -> Tensor:
            gradient, _ = heads.compute_gradient(weights, vectors, dataset.labels[batch], dataset.is_multi_label)
            return gradient.div_(_BATCH_SIZE)

        batches = heads.iter_shuffled_batches(dataset.image_count, _BATCH_SIZE, np.random.default_rng(self.seed))
        optimizer = partial(torch.optim.Adam, fused=True)
        return self._train_heads(dataset, dataset.labels.shape[1], optimizer, batches, compute_gradient)

    def train_projections(self, dataset: TrainingSet) -> HeadGrid:
        """Train with a triplet loss on the images of the even-numbered classes."""
        even_labels = dataset.labels[:, ::2]
        indices = np.flatnonzero(np.diff(even_labels.indptr))
        batches = iter_triplets(even_labels[indices], np.random.default_rng(self.seed))
        optimizer = partial(torch.optim.SGD, momentum=0.9, fused=True)
        dataset = dataset.select_images(indices)
        return self._train_heads(dataset, _PROJECTION_SIZE, optimizer, batches, compute_triplet_gradient)

    def _train_heads(
        self,
        dataset: TrainingSet,
        output_size: int,
        create_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        batches: Iterator[Indices],
        compute_gradient: Callable[[Tensor, Tensor, Indices], Tensor],
    ) -> HeadGrid:
        dimensions = {name: dataset.features.cache.dimensions[name] for names in self.feature_sets for name in names}
        dataset = dataset.select_features(tuple(dimensions))
        generator = torch.Generator().manual_seed(self.seed)
        rng = np.random.default_rng([self.seed, 1])
        stacks = {}  # by feature set: rates by outputs by features, with the bias last
        for names in self.feature_sets:
            shape = len(_LEARNING_RATES), output_size, sum(dimensions[name] for name in names)
            initial_weights = 0.01 * torch.randn(shape, generator=generator)
            stacks[names] = torch.nn.functional.pad(initial_weights, (0, 1)).to(dataset.device)
        grid = {(names, rate): stacks[names][index] for names in stacks for index, rate in enumerate(_LEARNING_RATES)}
        optimizer = create_optimizer([{"params": [weights], "lr": rate} for (_, rate), weights in grid.items()])
        for batch in heads.iter_training_steps(optimizer, batches, self.step_count, self.on_progress):
            views = rng.integers(dataset.view_count, size=len(batch))
            vectors = dataset.read_vectors(batch + dataset.image_count * views)
            features = dict(zip(dimensions, torch.split(vectors, [*dimensions.values()], 1), strict=True))
            for names, stack in stacks.items():
                inputs = heads.append_bias_column(torch.cat([features[name] for name in names], 1))
                for rate, gradient in zip(_LEARNING_RATES, compute_gradient(stack, inputs, batch), strict=True):
                    grid[names, rate].grad = gradient
        return {key: LinearHead(key[0], weights[:, :-1].contiguous(), weights[:, -1]) for key, weights in grid.items()}


def iter_triplets(labels: Labels, rng: np.random.Generator) -> Iterator[Indices]:
    """Yield batches of anchors, then positives (another image of an anchor's class), then negatives (any image)."""
    members = labels.T.tocsr()
    has_pair = np.diff(members.indptr) > 1
    if not has_pair.any():
        raise InputError("--protocol paper needs an even-numbered class with two train images")
    members = members[has_pair]
    pair_labels = labels[:, has_pair]
    candidates = np.flatnonzero(np.diff(pair_labels.indptr))
    for batch in heads.iter_shuffled_batches(len(candidates), _BATCH_SIZE, rng):
        anchors = candidates[batch]
        classes = pair_labels.indices[rng.integers(pair_labels.indptr[anchors], pair_labels.indptr[anchors + 1])]
        # Sample from all members but the last, which replaces the anchor if the anchor is drawn.
        last_offsets = members.indptr[classes + 1] - 1
        positives = members.indices[rng.integers(members.indptr[classes], last_offsets)]
        positives = np.where(positives == anchors, members.indices[last_offsets], positives)
        yield np.concatenate([anchors, positives, rng.integers(labels.shape[0], size=_BATCH_SIZE)])


def compute_triplet_gradient(weights: Tensor, vectors: Tensor, _: Indices) -> Tensor:
    """Return the gradient of the mean Euclidean triplet loss. On a CPU, autograd takes 1.3 times as long."""
    anchors, positives, negatives = vectors.chunk(3)
    differences = torch.cat([anchors - positives, anchors - negatives])  # the map is linear, so these two suffice
    projected = multiply_transposed(weights.flatten(0, 1), differences).view(*weights.shape[:2], -1)
    distances = projected.square().sum(1, keepdim=True).sqrt().clamp(min=1e-12)
    positive_distances, negative_distances = distances.chunk(2, -1)
    scale = (positive_distances - negative_distances + _TRIPLET_MARGIN > 0) / len(anchors)
    projected *= torch.cat([scale, -scale], -1) / distances
    return multiply_transposed(projected.flatten(0, 1), differences.T).view_as(weights)


class ClassRanker:
    """Ranks classes by their nearest member among a query's ten nearest images. All other classes tie last."""

    def __init__(self, head: LinearHead, gallery: FeatureMatrix, labels: Labels, indices: Indices) -> None:
        self._head = head
        self._class_count = labels.shape[1]
        self._indices = indices
        self._labels = [set(classes.tolist()) for classes in list_labels(labels[indices])]
        blocks = gallery.select_rows(indices).iter_blocks(4096)
        projected = torch.cat([head.compute_scores(torch.from_numpy(vectors)) for _, vectors in blocks])
        self._center = projected.mean(0)  # centering preserves distances and reduces rounding error
        self._gallery = projected - self._center

    def rank_classes(self, vectors: Vectors, labels: Labels) -> Iterator[QueryResult]:
        query_labels = iter(list_labels(labels))
        squared_norms = self._gallery.square().sum(1)
        for queries in torch.split(self._head.compute_scores(torch.from_numpy(vectors)), 1024):
            scores = 2 * multiply_transposed(queries - self._center, self._gallery) - squared_norms
            top_indices = scores.topk(min(_TOP_K, len(squared_norms))).indices
            top_vectors = self._gallery[top_indices[:, :NEIGHBOR_COUNT]] + self._center
            cosines = torch.cosine_similarity(queries[:, None], top_vectors, 2)
            for indices, similarities in zip(top_indices.tolist(), cosines.tolist(), strict=True):
                precision, first_rank = self._compute_precision(set(next(query_labels).tolist()), indices)
                neighbors = list(zip(self._indices[indices].tolist(), similarities, strict=False))
                yield QueryResult(precision, first_rank, neighbors)

    def _compute_precision(self, gold: set[int], indices: list[int]) -> tuple[float, int | None]:
        ranked_classes: set[int] = set()
        total = 0.0
        first_rank = None
        for index in indices:
            hit_count = len((self._labels[index] - ranked_classes) & gold)
            if hit_count and first_rank is None:
                first_rank = len(ranked_classes) + 1
            ranked_classes |= self._labels[index]
            total += hit_count * len(ranked_classes & gold) / len(ranked_classes)
        return (total + len(gold - ranked_classes) * len(gold) / self._class_count) / len(gold), first_rank
