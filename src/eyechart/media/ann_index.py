"""Approximate nearest neighbors from random projection trees. Exact search is quadratic on similar images (scans)."""

import math

import numpy as np
from numpy.typing import NDArray

_TREE_COUNT = 12
_LEAF_SIZE = 16

Points = NDArray[np.float32]
Indices = NDArray[np.intp]


class RandomProjectionIndex:
    def __init__(self, points: Points) -> None:
        self._points = points
        rng = np.random.default_rng(0)
        depth = max(math.ceil(math.log2(len(points) / _LEAF_SIZE)), 0)
        shape = depth, points.shape[1]
        self._trees = [_ProjectionTree(points, rng.standard_normal(shape, np.float32)) for _ in range(_TREE_COUNT)]

    def find_neighbors(self, queries: Points, max_neighbors: int) -> tuple[Indices, Indices]:
        """Return parallel arrays of query and point indices: the nearest points that share a leaf with each query."""
        candidates = np.sort(np.concatenate([tree.find_leaf_points(queries) for tree in self._trees], axis=1))
        differences = self._points[candidates] - queries[:, None]
        distances = np.einsum("qcd,qcd->qc", differences, differences)
        distances[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = np.inf  # candidates from several trees count once
        nearest = np.argsort(distances, kind="stable")[:, :max_neighbors]
        rows, columns = np.nonzero(np.isfinite(np.take_along_axis(distances, nearest, axis=1)))
        return rows, candidates[rows, nearest[rows, columns]]


class _ProjectionTree:
    """Each level splits every node at the median of its points' projections on that level's direction."""

    def __init__(self, points: Points, directions: Points) -> None:
        self._directions = directions
        self._order = np.arange(len(points))
        self._medians: list[Points] = []
        for level, direction in enumerate(directions):
            values = (points @ direction)[self._order]
            nodes = np.repeat(np.arange(2**level), np.diff(self._get_node_offsets(level)))
            permutation = np.argsort(nodes * (2.0 * np.abs(values).max().item() + 1) + values.astype(np.float64))
            self._order, values = self._order[permutation], values[permutation]
            midpoints = self._get_node_offsets(level + 1)[1::2]
            self._medians.append((values[midpoints - 1] + values[midpoints]) / 2)

    def _get_node_offsets(self, level: int) -> Indices:
        return np.arange((1 << level) + 1) * len(self._order) >> level

    def find_leaf_points(self, queries: Points) -> Indices:
        nodes = np.zeros(len(queries), np.intp)
        for direction, medians in zip(self._directions, self._medians, strict=True):
            nodes = 2 * nodes + (queries @ direction > medians[nodes])
        offsets = nodes * len(self._order) >> len(self._medians)
        return self._order.take(offsets[:, None] + np.arange(_LEAF_SIZE), mode="clip")
