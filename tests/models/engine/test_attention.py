"""Planned attention, on every kernel, against one dense masked attention for each sequence."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from flash_emulation import FlashEmulation
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.models.local.engine import attention, attention_kernels, tower
from eyechart.models.local.engine.attention_plan import UNMASKED, MaskRule, build_attention_plan, pad_decode_plan
from eyechart.models.local.engine.model_spec import AttentionSpec
from eyechart.models.local.engine.prompt import Span, TokenizedPrompt
from eyechart.models.local.engine.scheduler import Chunk, ScheduledSequence
from eyechart.models.local.validation.kernel_check import check_flash_kernel

CPU = torch.device("cpu")
HEAD_COUNT = 6
KV_HEAD_COUNT = 2
HEAD_DIM = 8
SLOT_COUNT = 400

mask_rules = st.builds(
    MaskRule, st.sampled_from([None, 1, 3, 8]), st.sampled_from([frozenset(), frozenset({1})]), st.booleans()
)


def make_chunk(extents, start, end, spans=()):
    empty = np.zeros(0, np.int64)
    sequence = ScheduledSequence(TokenizedPrompt(empty, empty, empty, empty, tuple(spans)), [], 1)
    return Chunk(sequence, start, end, extents, None, None, True)


@st.composite
def generate_chunks(draw, max_chunk_length=14):
    """Chunks whose sequences share a prefix of several extents, and continue in scattered private extents."""
    free_starts = iter(draw(st.permutations(range(0, SLOT_COUNT, 20))))
    shared_extents = [(next(free_starts), length) for length in draw(st.lists(st.integers(1, 9), max_size=2))]
    chunks = []
    for _ in range(draw(st.integers(1, 4))):
        prefix = shared_extents[: draw(st.integers(0, len(shared_extents)))]
        private = [(next(free_starts), length) for length in draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))]
        prefix_length, length = (sum(size for _, size in extents) for extents in (prefix, prefix + private))
        start = draw(st.integers(prefix_length, length - 1))
        end = draw(st.integers(start + 1, min(length, start + max_chunk_length)))
        span_start = draw(st.integers(start, end))
        span_end = draw(st.integers(span_start, end))
        spans = [Span(span_start, span_end, 1)] if span_start < span_end else []
        chunks.append(make_chunk(prefix + private, start, end, spans))
    return chunks


def list_slots(chunk):
    return [slot for start, length in chunk.extents for slot in range(start, start + length)][: chunk.end]


def compute_dense_attention(chunk, query, key_cache, value_cache, spec):
    queries = torch.arange(chunk.start, chunk.end)[:, None]
    keys = torch.arange(chunk.end)
    in_window = keys > queries - (spec.rule.sliding_window or math.inf)
    is_visible = (keys <= queries) & in_window
    for span in chunk.sequence.prompt.spans if spec.rule.bidirectional_types else ():
        in_span = (queries >= span.start) & (queries < span.end) & (keys >= span.start) & (keys < span.end)
        is_visible |= in_span & in_window if spec.rule.window_limits_spans else in_span
    key, value = (cache[list_slots(chunk)].repeat_interleave(3, 1) for cache in (key_cache, value_cache))
    scores = torch.einsum("qhd,khd->hqk", query, key) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_visible, -math.inf).softmax(-1), value)


def check_attention(chunks, plan, spec, **options):
    slots = np.array([slot for chunk in chunks for slot in list_slots(chunk)[chunk.start :]])
    torch.manual_seed(0)
    query = torch.randn(len(slots), HEAD_COUNT, HEAD_DIM)
    key, value = torch.randn(2, len(slots), KV_HEAD_COUNT, HEAD_DIM)
    key_cache, value_cache = torch.randn(2, SLOT_COUNT, KV_HEAD_COUNT, HEAD_DIM)
    actual = attention.StepAttention(plan, slots, spec, **options)(query, key, value, key_cache, value_cache)
    assert torch.equal(key_cache[slots], key)
    queries = query.split([chunk.end - chunk.start for chunk in chunks])
    expected = [
        compute_dense_attention(*pair, key_cache, value_cache, spec) for pair in zip(chunks, queries, strict=True)
    ]
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=0)


def make_spec(rule, softcap=None, dtype=torch.float32):
    return AttentionSpec(HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, 0.4, softcap, rule, dtype, CPU)


@settings(max_examples=200)
@given(
    generate_chunks(),
    mask_rules,
    st.sampled_from([None, 1.5]),
    st.sampled_from([2, 100]),
    st.sampled_from([-1, 1000, 10**7]),
)
def test_portable_kernel_equals_dense_attention(chunks, rule, softcap, max_queries, call_cost):
    plan = build_attention_plan(chunks, rule, max_queries, max_queries)
    with mock.patch.object(attention_kernels, "_CPU_CALL_COST", call_cost):
        check_attention(chunks, plan, make_spec(rule, softcap), uses_flash=False)


def test_long_block_needs_no_mask():
    chunks = [make_chunk([(0, 300), (320, 9)], 300, 309)]
    check_attention(chunks, build_attention_plan(chunks, MaskRule(), 99, 99), make_spec(MaskRule()), uses_flash=False)


@settings(max_examples=40)
@given(generate_chunks(), mask_rules)
def test_flash_arguments_equal_dense_attention(chunks, rule):
    plan = build_attention_plan(chunks, rule, *attention.get_block_limits(uses_flash=True, is_decode=False))
    with FlashEmulation() as emulation:
        check_attention(chunks, plan, make_spec(rule), uses_flash=True)
    assert emulation.call_count == len(plan.batches) <= 3


@settings(max_examples=20)
@given(generate_chunks(max_chunk_length=1), mask_rules)
def test_padded_decode_plan_has_fixed_shapes_and_the_same_result(chunks, rule):
    plan = pad_decode_plan(build_attention_plan(chunks, rule, attention.MAX_DECODE_QUERIES, 1), depth=8)
    assert plan.token_rows.shape == (len(chunks), 8)
    assert len(plan.batches[0].key_starts) == len(plan.batches[0].query_indices) == 8 * len(chunks)
    with FlashEmulation():
        check_attention(chunks, plan, make_spec(rule), uses_flash=True, is_static=True)


def test_rows_on_one_prefix_read_it_in_one_block():
    chunks = [make_chunk([(0, 50), (100 + 10 * row, 10)], 53, 54) for row in range(5)]
    (batch,) = build_attention_plan(chunks, MaskRule(), 16, 16).batches
    assert batch.window == UNMASKED
    assert batch.key_lengths.tolist() == [50, 4, 4, 4, 4, 4]
    assert np.diff(batch.query_offsets).tolist() == [5, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("uses_flash", [False, True])
def test_tower_attention_stays_within_each_window(uses_flash, monkeypatch):
    monkeypatch.setattr(tower, "supports_flash_attention", lambda *_: True)
    lengths = [4, 9, 4, 1, 9]
    offsets = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32)
    query, key, value = torch.randn(3, sum(lengths), 2, HEAD_DIM)
    with FlashEmulation() as emulation:
        actual = tower._attend_in_windows(query, key, value, offsets, 9, 0.3, uses_flash)
    mask = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()
    inputs = (tensor.transpose(0, 1) for tensor in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.3).transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    assert emulation.call_count == uses_flash


def test_aligned_linear_equals_the_original():
    layer = torch.nn.Linear(13, 21)
    inputs = torch.randn(5, 13)
    aligned = tower.AlignedLinear(layer)
    assert aligned.weight.shape == (24, 16)
    torch.testing.assert_close(aligned(inputs), layer(inputs))


def test_kernel_check_accepts_rounding_and_detects_a_missing_window(monkeypatch):
    spec = make_spec(MaskRule(4096), dtype=torch.bfloat16)
    with FlashEmulation():
        assert check_flash_kernel(spec) is None

    def call_without_window(original, *arguments):
        return original(*arguments[:7], arguments[7]._replace(left=-1), arguments[8])

    incorrect_kernel = partial(call_without_window, attention_kernels.call_flash_attention)
    monkeypatch.setattr(attention_kernels, "call_flash_attention", incorrect_kernel)
    with FlashEmulation():
        assert "differs" in check_flash_kernel(spec)
