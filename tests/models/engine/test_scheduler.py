"""The scheduler, its prefix tree and its allocator, on a simulated cache. No tensors are involved."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.models.local.engine.allocator import SlotAllocator, slice_extents
from eyechart.models.local.engine.prefix_tree import ZERO_STATE
from eyechart.models.local.engine.prompt import Span, TokenizedPrompt, compute_prefix_keys
from eyechart.models.local.engine.scheduler import CacheMemoryError, ScheduledSequence, Scheduler

IMAGE_TOKEN = 9
# Prompts are built from these runs of tokens. "a" and "b" are images with equal tokens, and "s" is bidirectional.
TOKEN_RUNS = {
    "x": [1] * 20,
    "y": [1] * 17 + [2] * 5,
    "z": [3],
    "w": [1] * 5 + [3],
    "a": [IMAGE_TOKEN] * 18,
    "b": [IMAGE_TOKEN] * 18,
    "s": [4] * 19,
}


def make_prompt(names):
    token_ids, spans = [], []
    for name in names:
        if name == "s":
            spans.append(Span(len(token_ids), len(token_ids) + len(TOKEN_RUNS[name]), 1))
        token_ids += TOKEN_RUNS[name]
    token_ids = np.array(token_ids)
    indices = np.flatnonzero(token_ids == IMAGE_TOKEN)
    keys = compute_prefix_keys(token_ids, indices, [(name, 18) for name in names if name in "ab"], spans)
    return TokenizedPrompt(token_ids, np.arange(len(token_ids))[None], keys, indices, tuple(spans))


def list_slots(extents, end):
    return [slot for start, length in slice_extents(extents, 0, end) for slot in range(start, start + length)]


class SimulatedEngine:
    """Each slot stores the full prefix of its token, so a stale or incorrectly shared slot fails an assertion."""

    def __init__(
        self, slot_capacity=10_000, state_capacity=1000, max_num_seqs=64, max_step_tokens=4096, is_recurrent=False
    ):
        capacities = slot_capacity, state_capacity
        self.scheduler = Scheduler(lambda *_: capacities, IMAGE_TOKEN, max_num_seqs, max_step_tokens, is_recurrent)
        self.slots = {}
        self.states = {ZERO_STATE: ()}
        self.finished_sequences = []
        self.computed_token_count = 0

    def add_sequence(self, names, max_output_tokens=1):
        self.scheduler.add_sequence(ScheduledSequence(make_prompt(names), [], max_output_tokens))

    def run_step(self):
        chunks = self.scheduler.schedule_step()
        assert chunks
        assert len(self.scheduler.running) <= self.scheduler.max_num_seqs
        assert sum(chunk.end - chunk.start for chunk in chunks) < self.scheduler.max_step_tokens + len(TOKEN_RUNS["s"])
        new_slots, new_states = {}, {}
        for sequence, start, end, extents, source_state, target_state, _ in chunks:
            keys = (*sequence.prompt.prefix_keys.tolist(), *sequence.output_token_ids)
            slots = list_slots(extents, end)
            assert len(slots) == end > start
            assert not any(span.start < index < span.end for span in sequence.prompt.spans for index in (start, end))
            assert [self.slots[slot] for slot in slots[:start]] == [keys[: index + 1] for index in range(start)]
            assert not new_slots.keys() & slots[start:]
            new_slots |= {slots[index]: keys[: index + 1] for index in range(start, end)}
            if self.scheduler.tree.is_recurrent:
                assert self.states[source_state] == keys[:start]
                assert target_state not in (*new_states, ZERO_STATE, None)
                new_states[target_state] = keys[:end]
            else:  # attention reads the keys that the same step has just written
                self.slots |= new_slots
            self.computed_token_count += end - start
        self.slots |= new_slots
        self.states |= new_states
        for chunk in chunks:
            if chunk.needs_logits:
                self._append_token(chunk.sequence)

    def run_to_completion(self):
        for _ in range(20_000):
            if not (self.scheduler.waiting or self.scheduler.running):
                return
            self.run_step()
        raise AssertionError("the scheduler makes no progress")

    def _append_token(self, sequence):
        sequence.output_token_ids.append(5 + (sequence.length * 7) % 5)  # sometimes this is the image token
        if len(sequence.output_token_ids) == sequence.max_output_tokens:
            self.scheduler.remove_sequence(sequence)
            self.finished_sequences.append(sequence)


arrivals = st.lists(
    st.tuples(st.text("xyzwabs", min_size=1, max_size=4), st.sampled_from([1, 2, 5, 90]), st.integers(0, 3)),
    max_size=14,
)


@settings(max_examples=150)
@given(
    arrivals,
    st.sampled_from([200, 330, 5000]),
    st.sampled_from([8, 14, 200]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([7, 40, 4096]),
    st.booleans(),
)
def test_every_token_attends_to_the_correct_prefix(
    arrivals, slot_capacity, state_capacity, max_num_seqs, step_tokens, is_recurrent
):
    engine = SimulatedEngine(slot_capacity, state_capacity, max_num_seqs, step_tokens, is_recurrent=is_recurrent)
    for names, max_output_tokens, step_count in arrivals:
        engine.add_sequence(names, max_output_tokens)
        for _ in range(step_count):
            if engine.scheduler.waiting or engine.scheduler.running:
                engine.run_step()
    engine.run_to_completion()
    assert len(engine.finished_sequences) == len(arrivals)
    tree = engine.scheduler.tree
    assert tree.unallocated_token_count == 0
    assert tree.evict_until_free(tree.kv_allocator.capacity - 1, tree.state_allocator.capacity - 2)
    assert tree.evictable_slot_count == 0


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_shared_prefix_is_computed_once(is_recurrent):
    engine = SimulatedEngine(max_num_seqs=2, is_recurrent=is_recurrent)
    for names in ("xaxz", "xasz", "xaxz", "xbxz"):
        engine.add_sequence(names)
    engine.run_to_completion()
    assert engine.computed_token_count == 20 + 2 * 18 + (20 + 19 + 20) + 4


@pytest.mark.parametrize(("is_recurrent", "recomputed_count"), [(False, 0), (True, 38)])
def test_later_request_reuses_a_finished_prefix(is_recurrent, recomputed_count):
    engine = SimulatedEngine(is_recurrent=is_recurrent)
    engine.add_sequence("xaxz")
    engine.run_to_completion()
    for names, new_token_count in (("xasz", 19 + 1 + recomputed_count), ("xabz", 18 + 1)):
        engine.computed_token_count = 0
        engine.add_sequence(names)
        engine.run_to_completion()
        assert engine.computed_token_count == new_token_count


@pytest.mark.parametrize(("suffix", "shared_count"), [("z", 5), ("abab", 0)])
def test_short_run_is_shared_only_near_the_end_of_a_prompt(suffix, shared_count):
    engine = SimulatedEngine()
    for names in ("x" + suffix, "w" + suffix + "x"):
        engine.add_sequence(names)
    engine.run_to_completion()
    assert (
        engine.computed_token_count
        == sum(len(sequence.prompt) for sequence in engine.finished_sequences) - shared_count
    )


def test_finished_row_is_replaced_while_a_long_sequence_runs():
    engine = SimulatedEngine(max_num_seqs=2)
    for max_output_tokens in (60, 2, 2, 2, 2):
        engine.add_sequence("xz", max_output_tokens)
    engine.run_to_completion()
    assert [sequence.max_output_tokens for sequence in engine.finished_sequences] == [2, 2, 2, 2, 60]


def test_full_cache_preempts_and_finishes_every_sequence():
    engine = SimulatedEngine(slot_capacity=500)
    for names in ("x", "y", "a", "b", "s"):
        engine.add_sequence(names, 300)
    engine.run_to_completion()
    assert engine.scheduler.preemption_count > 0
    assert [len(sequence.output_token_ids) for sequence in engine.finished_sequences] == [300] * 5


def test_sequence_larger_than_the_cache_is_reported():
    engine = SimulatedEngine(slot_capacity=50)
    engine.add_sequence("xabx")
    with pytest.raises(CacheMemoryError, match="76 tokens"):
        engine.run_step()


@given(st.lists(st.integers(-8, 30).filter(bool), max_size=60))
def test_allocator_never_allocates_a_slot_twice(operations):
    allocator = SlotAllocator(1)
    allocations = []
    allocator.grow(101)
    for operation in operations:
        if 0 < operation <= allocator.free_count:
            allocations.append(allocator.allocate(operation))
            assert sum(length for _, length in allocations[-1]) == operation
        elif allocations:
            allocator.free(allocations.pop(operation % len(allocations)))
        slots = [slot for extents in allocations for slot in list_slots(extents, 100)]
        assert len(set(slots)) == len(slots) == 100 - allocator.free_count
        assert set(slots) <= set(range(1, 101))
    for extents in allocations:
        allocator.free(extents)
    assert allocator.allocate(100) == [(1, 100)]
