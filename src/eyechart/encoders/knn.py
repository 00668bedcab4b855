"""Exact cosine search of a gallery that is streamed in blocks, so that memory does not grow with it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyechart.encoders.features import FeatureMatrix
from eyechart.encoders.labels import Labels
from eyechart.encoders.linalg import multiply_transposed
from eyechart.storage.feature_cache import Vectors

Neighbors = list[tuple[int, float]]  # gallery index and similarity, the most similar first

NEIGHBOR_COUNT = 5
_MAX_BLOCK_PAIRS = 2**23
_MAX_QUERIES = 2048
_MAX_BLOCK_ROWS = 2**16


class _TopK(NamedTuple):
    """One row per query, the most similar first. A similarity of minus infinity is padding."""

    similarities: Tensor
    indices: Tensor

    @classmethod
    def from_queries(cls, queries: Tensor) -> _TopK:
        return cls(queries[:, :0], queries[:, :0].long())

    def merge_candidates(self, similarities: Tensor, indices: Tensor) -> _TopK:
        """In a tie, the existing neighbors come first."""
        similarities, order = torch.cat([self.similarities, similarities], 1).sort(dim=1, descending=True, stable=True)
        indices = torch.cat([self.indices, indices], 1).gather(1, order[:, :NEIGHBOR_COUNT])
        return _TopK(similarities[:, :NEIGHBOR_COUNT], indices)

    def merge_block(self, block: Tensor, start_index: int) -> _TopK:
        similarities, indices = block.topk(min(NEIGHBOR_COUNT, block.shape[1]))
        return self.merge_candidates(similarities, indices + start_index)

    def iter_neighbors(self) -> Iterator[Neighbors]:
        for indices, similarities in zip(self.indices.tolist(), self.similarities.tolist(), strict=True):
            yield [pair for pair in zip(indices, similarities, strict=True) if pair[1] > -np.inf]


class QueryResult(NamedTuple):
    """In a tie, a relevant image ranks after an irrelevant one."""

    average_precision: float
    first_relevant_rank: int | None  # from 1
    neighbors: Neighbors


def find_neighbors(vectors: Vectors, gallery: FeatureMatrix, device: torch.device) -> Iterator[Neighbors]:
    for queries in torch.split(_normalize_rows(vectors, device), _MAX_QUERIES):
        top_k = _TopK.from_queries(queries)
        for span, block in _iter_similarities(queries, gallery):
            top_k = top_k.merge_block(block, span.start)
        yield from top_k.iter_neighbors()


def rank_gallery(
    vectors: Vectors, labels: Labels, gallery: FeatureMatrix, gallery_labels: Labels, device: torch.device
) -> Iterator[QueryResult]:
    """Yield each query's result. Gallery images that share a label are relevant. Queries in class order are faster."""
    class_members = gallery_labels.T.tocsr()
    max_relevant = min(int((labels @ np.diff(class_members.indptr)).max()), len(gallery))
    size = min(max(_MAX_BLOCK_PAIRS // max(max_relevant, 1), 1), _MAX_QUERIES)
    for start in range(0, len(vectors), size):
        span = slice(start, start + size)
        yield from _rank_batch(_normalize_rows(vectors[span], device), labels[span] @ class_members, gallery)


def _rank_batch(queries: Tensor, relevance: Labels, gallery: FeatureMatrix) -> Iterator[QueryResult]:
    """A relevant image's rank is the number of images at least as similar, which can be counted block by block."""
    counts = np.diff(relevance.indptr)
    relevance.data = np.arange(relevance.nnz) - relevance.indptr[:-1].repeat(counts) + 1  # ordinal within its query
    relevance = relevance.tocsc()
    relevant = _sort_relevant(queries, relevance, gallery, max(int(counts.max()), 1))
    irrelevant_ahead = torch.zeros_like(relevant.indices)
    top_k = _TopK.from_queries(queries)
    for span, block in _iter_similarities(queries, gallery):
        rows, columns, _ = _to_coo_tensors(relevance[:, span], queries.device)
        block[rows, columns] = -torch.inf
        top_k = top_k.merge_block(block, span.start)
        irrelevant_ahead += block.shape[1] - torch.searchsorted(_sort_rows(block), relevant.similarities)
    relevant_ahead = torch.searchsorted(-relevant.similarities, -relevant.similarities, right=True).cpu()
    precisions = relevant_ahead.double() / (relevant_ahead + irrelevant_ahead.cpu())
    sums = (precisions * relevant.similarities.isfinite().cpu()).sum(1).tolist()
    first_ranks = (irrelevant_ahead[:, 0] + 1).tolist()
    top_k = top_k.merge_candidates(relevant.similarities[:, :NEIGHBOR_COUNT], relevant.indices[:, :NEIGHBOR_COUNT])
    for total, count, rank, neighbors in zip(sums, counts.tolist(), first_ranks, top_k.iter_neighbors(), strict=True):
        yield QueryResult(total / max(count, 1), rank if count else None, neighbors)


def _sort_relevant(queries: Tensor, relevance: Labels, gallery: FeatureMatrix, max_count: int) -> _TopK:
    candidates = np.flatnonzero(np.diff(relevance.indptr))
    similarities = queries.new_full((len(queries), max_count), -torch.inf)
    indices = torch.zeros_like(similarities, dtype=torch.long)
    for span, block in _iter_similarities(queries, gallery.select_rows(candidates)):
        rows, columns, ordinals = _to_coo_tensors(relevance[:, candidates[span]], queries.device)
        similarities[rows, ordinals - 1] = block[rows, columns]
        indices[rows, ordinals - 1] = torch.from_numpy(candidates[span]).to(queries.device)[columns]
    similarities, order = similarities.sort(dim=1, descending=True, stable=True)
    return _TopK(similarities, indices.gather(1, order))


def _normalize_rows(vectors: Vectors, device: torch.device) -> Tensor:
    return torch.nn.functional.normalize(torch.from_numpy(vectors).to(device))


def _iter_similarities(queries: Tensor, gallery: FeatureMatrix) -> Iterator[tuple[slice, Tensor]]:
    for span, vectors in gallery.iter_blocks(min(max(_MAX_BLOCK_PAIRS // len(queries), 1), _MAX_BLOCK_ROWS)):
        yield span, multiply_transposed(queries, _normalize_rows(vectors, queries.device))


def _to_coo_tensors(matrix: Labels, device: torch.device) -> Iterator[Tensor]:
    entries = matrix.tocoo()
    return (torch.from_numpy(values).long().to(device) for values in (entries.row, entries.col, entries.data))


def _sort_rows(block: Tensor) -> Tensor:
    if not block.is_cpu:
        return block.sort(1).values
    block.numpy().sort()  # NumPy sorts with SIMD instructions, and torch does not
    return block
