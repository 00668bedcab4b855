"""Decomposes a step's attention into blocks of queries against contiguous KV slots. It holds no tensors.

A query attends to one block for each extent that it can see. The kernel returns each block's log-sum-exp, and the
partial results are merged by it. Queries of different sequences that see the same extent share one block, so a common
prefix is read once for all of them (cascade attention).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eyechart.models.local.engine.allocator import Extent
from eyechart.models.local.engine.scheduler import Chunk

IntArray = NDArray[np.int64]


class Window(NamedTuple):
    """Query i of a block sees its keys from i - left to i + right; -1 is unbounded. A windowed block is square."""

    left: int
    right: int


UNMASKED = Window(-1, -1)
_UPPER_TRIANGLE = Window(0, -1)


@dataclass(frozen=True)
class MaskRule:
    """Which keys a query sees in one kind of layer, beyond the causal mask."""

    sliding_window: int | None = None
    bidirectional_types: frozenset[int] = frozenset()  # a run of tokens of such a type sees all of itself
    window_limits_spans: bool = True  # whether `sliding_window` also applies inside such a run


@dataclass(frozen=True)
class BlockBatch:
    """The blocks of one kernel call, in the order of their first slots."""

    window: Window
    query_indices: IntArray  # into the step's tokens, block after block
    query_offsets: IntArray  # where each block starts in `query_indices`, and then the end
    key_starts: IntArray
    key_lengths: IntArray


@dataclass(frozen=True)
class AttentionPlan:
    """A row is one query of one block, counted through all batches in order."""

    batches: list[BlockBatch]
    token_rows: IntArray  # [tokens, depth]: the rows of each token, padded with its first
    is_padding: NDArray[np.bool_]  # of `token_rows`


def build_attention_plan(
    chunks: Sequence[Chunk], rule: MaskRule, max_shared_queries: int, max_causal_queries: int
) -> AttentionPlan:
    """Plan the attention of `chunks`, packed in order. The limits cap the queries of unmasked and of causal blocks."""
    builder = _BlockBuilder(rule, max_causal_queries)
    token_count = 0
    for chunk in chunks:
        builder.add_chunk(chunk, token_count - chunk.start)
        token_count += chunk.end - chunk.start
    blocks = {window: sorted(blocks, key=itemgetter(0)) for window, blocks in builder.windowed_blocks.items()}
    for extent, queries in _join_adjacent_blocks(builder.shared_queries):
        unmasked_blocks = blocks.setdefault(UNMASKED, [])
        if len(queries) <= max_shared_queries:
            unmasked_blocks.append((extent, queries))
        else:
            unmasked_blocks += [(extent, part) for part in batched(queries, max_shared_queries, strict=False)]
    batches = [_build_batch(window, window_blocks) for window, window_blocks in blocks.items()]
    row_tokens = np.concatenate([batch.query_indices for batch in batches])
    rows_by_token = row_tokens.argsort(kind="stable")
    row_counts = np.bincount(row_tokens, minlength=token_count)
    offsets = row_counts.cumsum() - row_counts
    ranks = np.arange(row_counts.max())
    is_padding = ranks >= row_counts[:, None]
    return AttentionPlan(batches, rows_by_token[offsets[:, None] + np.where(is_padding, 0, ranks)], is_padding)


def pad_decode_plan(plan: AttentionPlan, depth: int) -> AttentionPlan:
    """Give a plan of one-token chunks fixed shapes, with `depth` rows and `depth` blocks for each token."""
    (batch,) = plan.batches
    token_count, actual_depth = plan.token_rows.shape
    size = token_count * depth
    padded_batch = BlockBatch(
        batch.window,
        _pad(batch.query_indices, size, 0),
        _pad(batch.query_offsets, size + 1, len(batch.query_indices)),
        _pad(batch.key_starts, size, 0),
        _pad(batch.key_lengths, size, 0),
    )
    columns = np.arange(depth)
    token_rows = plan.token_rows[:, np.where(columns < actual_depth, columns, 0)]
    is_padding = np.hstack([plan.is_padding, np.ones((token_count, depth - actual_depth), np.bool_)])
    return AttentionPlan([padded_batch], token_rows, is_padding)


class _BlockBuilder:
    """Positions count the tokens of one sequence. A position plus `shift` is the token's index in the step."""

    def __init__(self, rule: MaskRule, max_causal_queries: int) -> None:
        self._rule = rule
        self._max_causal_queries = max_causal_queries
        self._causal_window = Window(rule.sliding_window - 1 if rule.sliding_window else -1, 0)
        self.shared_queries: dict[Extent, list[int]] = {}
        self.windowed_blocks: dict[Window, list[tuple[Extent, Sequence[int]]]] = {}

    def add_chunk(self, chunk: Chunk, shift: int) -> None:
        extents = chunk.extents
        window = self._rule.sliding_window
        if chunk.end - chunk.start == 1:
            self._add_decode(extents, chunk.start, shift)
            return
        position = chunk.start
        for span in chunk.sequence.prompt.spans:
            if chunk.start <= span.start < chunk.end and span.token_type in self._rule.bidirectional_types:
                self._add_causal(extents, position, span.start, shift)
                queries = range(span.start, span.end)
                self._add_keys(extents, queries, range(span.start), window, shift)
                self._add_keys(extents, queries, queries, window if self._rule.window_limits_spans else None, shift)
                position = span.end
        self._add_causal(extents, position, chunk.end, shift)

    def _add_decode(self, extents: Iterable[Extent], position: int, shift: int) -> None:
        """`_add_keys` for one query and all keys up to it. This runs for every row of every step."""
        window = self._rule.sliding_window
        remaining_count = position + 1
        skipped_count = remaining_count - window if window else 0
        for first_slot, length in extents:
            visible_end = min(length, remaining_count)
            visible_start = max(skipped_count, 0)
            if visible_start < visible_end:
                extent = (first_slot + visible_start, visible_end - visible_start)
                self.shared_queries.setdefault(extent, []).append(position + shift)
            remaining_count -= length
            skipped_count -= length

    def _add_causal(self, extents: Sequence[Extent], start: int, end: int, shift: int) -> None:
        for first_slot, positions in _iter_slot_runs(extents, range(start, end)):
            for offset in range(0, len(positions), self._max_causal_queries):
                queries = positions[offset : offset + self._max_causal_queries]
                self._add_windowed(self._causal_window, first_slot + offset, queries, shift)
                self._add_keys(extents, queries, range(queries.start), self._rule.sliding_window, shift)

    def _add_keys(self, extents: Sequence[Extent], queries: range, keys: range, window: int | None, shift: int) -> None:
        """Let each query see `keys`, apart from those that are `window` or more positions before it."""
        for first_slot, run in _iter_slot_runs(extents, keys):
            if window is None:
                self._add_unmasked(first_slot, len(run), queries, shift)
                continue
            self._add_unmasked(first_slot, len(run), range(queries.start, min(queries.stop, run.start + window)), shift)
            # The windows of these queries start inside the run: they see a triangle, and then a rectangle.
            partial = range(max(queries.start, run.start + window), min(queries.stop, run.stop + window - 1))
            if partial:
                triangle_offset = partial[0] - window + 1 - run.start
                rectangle_offset = triangle_offset + len(partial) - 1
                self._add_windowed(_UPPER_TRIANGLE, first_slot + triangle_offset, partial[:-1], shift)
                self._add_unmasked(first_slot + rectangle_offset, len(run) - rectangle_offset, partial, shift)

    def _add_unmasked(self, first_slot: int, key_count: int, queries: range, shift: int) -> None:
        if queries:
            indices = range(queries.start + shift, queries.stop + shift)
            self.shared_queries.setdefault((first_slot, key_count), []).extend(indices)

    def _add_windowed(self, window: Window, first_slot: int, queries: range, shift: int) -> None:
        if queries:
            indices = range(queries.start + shift, queries.stop + shift)
            self.windowed_blocks.setdefault(window, []).append(((first_slot, len(queries)), indices))


def _iter_slot_runs(extents: Iterable[Extent], positions: range) -> Iterable[tuple[int, range]]:
    """Yield the parts of `positions` that lie in contiguous slots, each with its first slot."""
    offset = 0
    for first_slot, length in extents:
        run = range(max(positions.start, offset), min(positions.stop, offset + length))
        if run:
            yield first_slot + run.start - offset, run
        offset += length


def _join_adjacent_blocks(queries_by_extent: dict[Extent, list[int]]) -> list[tuple[Extent, list[int]]]:
    """Sort the blocks, and join neighbors that have the same queries."""
    blocks: list[tuple[Extent, list[int]]] = []
    for extent in sorted(queries_by_extent):
        queries = queries_by_extent[extent]
        if blocks and blocks[-1][1] == queries and sum(blocks[-1][0]) == extent[0]:
            (start, length), _ = blocks.pop()
            extent = (start, length + extent[1])
        blocks.append((extent, queries))
    return blocks


def _build_batch(window: Window, blocks: Sequence[tuple[Extent, Sequence[int]]]) -> BlockBatch:
    extents, queries = zip(*blocks, strict=True)
    offsets = np.cumsum([0, *map(len, queries)])
    key_starts, key_lengths = np.fromiter(chain.from_iterable(extents), np.int64).reshape(-1, 2).T
    return BlockBatch(window, np.fromiter(chain.from_iterable(queries), np.int64), offsets, key_starts, key_lengths)


def _pad(values: IntArray, length: int, fill_value: int) -> IntArray:
    padded = np.full(length, fill_value, np.int64)
    padded[: len(values)] = values
    return padded
