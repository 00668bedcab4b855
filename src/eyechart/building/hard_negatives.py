"""Hard distractors: the values whose images are nearest in an encoder's feature space."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from eyechart.building.distractors import DistractorSampler
from eyechart.building.field_values import FieldValue

_IMAGES_PER_VALUE = 8
_MAX_NEIGHBORS = 64  # more than a question uses, since some conflict with the answer's text
_BLOCK_SIZE = 2**24  # similarities computed at once

_Vectors = NDArray[np.float32]


def rank_by_embedding(sampler: DistractorSampler, embed_images: Callable[[Sequence[str]], _Vectors]) -> None:
    """Fill `sampler.neighbors`, in order of the cosine similarity of mean features."""
    image_paths: defaultdict[FieldValue, list[str]] = defaultdict(list)
    for entity, values in sampler.entity_values:
        if entity.has_questions:
            for value in values:
                image_paths[value] += entity.image_paths
    if len(image_paths) < 2:
        return
    values = list(image_paths)
    samples = [paths[:: max(len(paths) // _IMAGES_PER_VALUE, 1)][:_IMAGES_PER_VALUE] for paths in image_paths.values()]
    features = _normalize_rows(embed_images([path for sample in samples for path in sample]).astype(np.float32))
    centroids = _normalize_rows(np.add.reduceat(features, np.cumsum([0, *map(len, samples[:-1])])))
    step = max(_BLOCK_SIZE // len(values), 1)
    neighbor_count = min(_MAX_NEIGHBORS, len(values))
    for start in range(0, len(values), step):
        distances = -(centroids[start : start + step] @ centroids.T)
        for value, row in zip(values[start : start + step], distances, strict=True):
            indices = np.sort(np.argpartition(row, neighbor_count - 1)[:neighbor_count])
            sampler.neighbors[value] = [values[index] for index in indices[np.argsort(row[indices], kind="stable")]]


def _normalize_rows(vectors: _Vectors) -> _Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
