"""Linear heads, and logistic regression on cached features."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eyechart.encoders.features import MAX_MEMORY_BYTES, FeatureMatrix, FeatureNames
from eyechart.encoders.labels import Labels
from eyechart.encoders.linalg import multiply_transposed
from eyechart.files import compute_digest
from eyechart.progress import ProgressCallback, ignore_progress
from eyechart.storage.feature_cache import Indices, Vectors

UNSEEN_CLASS_SCORE = -1e9
_BATCH_SIZE = 1024
_MIN_STEP_COUNT = 1000
_MAX_FULL_BATCH_COST = 5e9  # images × features × classes
_MAX_BLOCK_SCORES = 2**24


@dataclass(frozen=True)
class LinearHead:
    feature_names: FeatureNames
    weights: Tensor  # classes by features
    bias: Tensor
    center: Tensor | None = None
    is_cosine: bool = False

    def to_cpu(self) -> LinearHead:
        center = None if self.center is None else self.center.cpu()
        return replace(self, weights=self.weights.cpu(), bias=self.bias.cpu(), center=center)

    def compute_digest(self) -> str:
        tensors = [tensor for tensor in (self.weights, self.bias, self.center) if tensor is not None]
        digests = [hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest() for tensor in tensors]
        return compute_digest([self.feature_names, self.is_cosine, digests])

    def compute_scores(self, vectors: Tensor) -> Tensor:
        vectors = vectors.to(self.weights)
        vectors = vectors if self.center is None else vectors - self.center
        vectors = functional.normalize(vectors) if self.is_cosine else vectors
        product = vectors @ self.weights.T if vectors.requires_grad else multiply_transposed(vectors, self.weights)
        return product + self.bias

    def iter_scores(self, vectors: Vectors, labels: Labels) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the scores and the label mask, images by classes, in blocks of bounded size."""
        size = max(_MAX_BLOCK_SCORES // len(self.bias), 1)
        for start in range(0, len(vectors), size):
            scores = self.compute_scores(torch.from_numpy(vectors[start : start + size]))
            yield scores, to_label_mask(labels[start : start + size], scores.device)


def to_label_mask(labels: Labels, device: torch.device) -> Tensor:
    return torch.from_numpy(labels.astype(bool).toarray()).to(device)


class TrainingSet(NamedTuple):
    features: FeatureMatrix  # all images in the first view, then all in the next
    labels: Labels  # one row per image
    is_multi_label: bool
    device: torch.device

    @property
    def image_count(self) -> int:
        return int(self.labels.shape[0])

    @property
    def view_count(self) -> int:
        return len(self.features) // self.image_count

    def select_images(self, indices: Indices) -> TrainingSet:
        rows = (np.arange(self.view_count)[:, None] * self.image_count + indices).ravel()
        return self._replace(features=self.features.select_rows(rows), labels=self.labels[indices])

    def select_features(self, names: FeatureNames) -> TrainingSet:
        return self._replace(features=replace(self.features, names=names))

    def read_vectors(self, indices: Indices) -> Tensor:
        return torch.from_numpy(self.features.read_rows(indices)).to(self.device)


def append_bias_column(vectors: Tensor) -> Tensor:
    return functional.pad(vectors, (0, 1), value=1.0)


def compute_gradient(
    weights: Tensor, vectors: Tensor, labels: Labels, is_multi_label: bool, with_loss: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the summed log loss's gradient for `weights` of heads by classes by features, and optionally the loss.

    On a CPU, autograd takes 1.3 times as long for multi-label or stacked heads, and otherwise 1.2 times the memory.
    """
    # Classes by images, so that neither product needs a large matrix transposed.
    scores = multiply_transposed(weights.flatten(0, 1), vectors).view(*weights.shape[:2], -1)
    images, classes = (torch.from_numpy(indices).long().to(vectors.device) for indices in labels.nonzero())
    loss = None
    if with_loss:
        log_norms = functional.softplus(scores) if is_multi_label else scores.logsumexp(1)
        loss = log_norms.cpu().double().sum() - scores[:, classes, images].cpu().double().sum()
    residuals = scores.sigmoid_() if is_multi_label else scores.softmax(1)
    residuals[:, classes, images] -= 1
    return multiply_transposed(residuals.flatten(0, 1), vectors.T).view_as(weights), loss


def iter_shuffled_batches(row_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[Indices]:
    """Yield full batches indefinitely, with each index once per epoch."""
    pending = np.empty(0, np.int64)
    while True:
        while len(pending) < batch_size:
            pending = np.append(pending, rng.permutation(row_count))
        yield pending[:batch_size]
        pending = pending[batch_size:]


def iter_training_steps(
    optimizer: torch.optim.Optimizer, batches: Iterable[Indices], step_count: int, on_progress: ProgressCallback
) -> Iterator[Indices]:
    """Yield each batch for the caller to set the gradients, then step `optimizer` with cosine decay."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for batch in islice(batches, step_count):
        yield batch
        optimizer.step()
        schedule.step()
        on_progress(1, 0)


def count_steps(dataset: TrainingSet, epoch_count: int = 10) -> int:
    """Return the `step_count` for `fit_head`: minibatch steps, or 0 for full-batch L-BFGS."""
    class_count = len(np.unique(dataset.labels.indices))
    if len(dataset.features) * dataset.features.dimension * max(class_count, 40) <= _MAX_FULL_BATCH_COST:
        return 0
    return max(math.ceil(epoch_count * len(dataset.features) / _BATCH_SIZE), _MIN_STEP_COUNT)


def fit_head(
    dataset: TrainingSet, penalty: float, seed: int, step_count: int, on_progress: ProgressCallback = ignore_progress
) -> LinearHead:
    """Minimize the summed log loss + `penalty` / 2 × |weights|² on standardized features."""
    row_count, dimension = len(dataset.features), dataset.features.dimension
    classes = np.unique(dataset.labels.indices).tolist()
    labels = dataset.labels[:, classes]
    rng = np.random.default_rng(seed)
    sample = dataset.read_vectors(rng.permutation(row_count)[: MAX_MEMORY_BYTES // 16 // dimension])
    std, mean = torch.std_mean(sample, 0, correction=0)
    std = std.clamp(min=max(0.1 * float(std.median()), 1e-4 * float(std.max()), 1e-20))  # for nearly constant features
    weights = torch.zeros(1, len(classes), dimension + 1, device=dataset.device)

    def read_batch(indices: Indices) -> tuple[Tensor, Labels]:
        return append_bias_column((dataset.read_vectors(indices) - mean) / std), labels[indices % dataset.image_count]

    def set_gradient(vectors: Tensor, batch_labels: Labels, with_loss: bool = False) -> Tensor | None:
        gradient, loss = compute_gradient(weights, vectors, batch_labels, dataset.is_multi_label, with_loss)
        gradient[..., :-1].add_(weights[..., :-1], alpha=penalty * len(vectors) / row_count)
        weights.grad = gradient
        return None if loss is None else loss + penalty / 2 * float(weights[..., :-1].square().sum())

    if step_count:
        if dataset.is_multi_label:  # the bias would need most of the steps to reach the priors
            weights[0, :, -1] = torch.from_numpy(np.asarray(labels.mean(axis=0))).logit(1e-6)
        optimizer = torch.optim.Adam([weights], lr=1 / math.sqrt(dimension), fused=True)
        batches = iter_shuffled_batches(row_count, _BATCH_SIZE, rng)
        for batch in iter_training_steps(optimizer, batches, step_count, on_progress):
            set_gradient(*read_batch(batch))
    else:
        full_batch = read_batch(np.arange(row_count))
        create_solver = partial(torch.optim.LBFGS, max_iter=300, history_size=10, line_search_fn="strong_wolfe")
        solver = create_solver([weights], tolerance_grad=1e-3 * penalty, tolerance_change=1e-7)
        solver.step(lambda: set_gradient(*full_batch, with_loss=True))  # type: ignore[no-untyped-call]
    class_count = dataset.labels.shape[1]
    bias = weights.new_full([class_count], UNSEEN_CLASS_SCORE)
    head = LinearHead(dataset.features.names, weights.new_zeros(class_count, dimension), bias, mean)
    head.weights[classes] = weights[0, :, :-1] / std
    head.bias[classes] = weights[0, :, -1]
    return head
