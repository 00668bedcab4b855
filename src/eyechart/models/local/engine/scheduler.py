"""Continuous batching: which tokens of which sequences each step computes. It holds no tensors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eyechart.models.local.engine.allocator import Extent
from eyechart.models.local.engine.prefix_tree import PrefixNode, PrefixTree
from eyechart.models.local.engine.prompt import TokenizedPrompt

_MIN_OUTPUT_SLOTS = 64  # the first allocation for a reply; each later one doubles its total
_ADMISSION_HEADROOM = 0.1  # the fraction of the KV cache that admission leaves for running sequences to grow into


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """A sequence's state in the cache. The caller appends to `output_token_ids` after each step that samples it."""

    prompt: TokenizedPrompt
    output_token_ids: list[int]
    max_output_tokens: int
    leaf: PrefixNode = field(init=False)
    # The tokens after `leaf` are private: the end of the prompt, and the output.
    extents: list[Extent] = field(default_factory=list)
    state_slot: int | None = None
    allocated_length: int = 0
    computed_length: int = 0
    all_extents: list[Extent] = field(default_factory=list)  # shared and private, once the shared are computed
    prefill_token_count: int = 0  # shared tokens that were computed for this sequence and not for another

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.output_token_ids)


class Chunk(NamedTuple):
    """The tokens from `start` to `end` of one sequence, to be computed in one step."""

    sequence: ScheduledSequence
    start: int
    end: int
    extents: list[Extent]  # the KV slots of the sequence's tokens from 0 to at least `end`
    source_state: int | None  # the recurrent state slots that hold the state before and after these tokens
    target_state: int | None
    needs_logits: bool


class CacheMemoryError(MemoryError):
    """`sequence` does not fit in the cache even when it is alone."""

    def __init__(self, sequence: ScheduledSequence) -> None:
        super().__init__(f"out of memory: the KV cache cannot hold a sequence of {sequence.length:,} tokens")
        self.sequence = sequence


# Takes the KV slots and state slots that one sequence needs, and whether it cannot wait. Returns the new capacities.
CacheGrower = Callable[[int, int, bool], tuple[int, int]]


class Scheduler:
    """Serves sequences first come, first served. When the cache is full it preempts the most recently admitted."""

    def __init__(
        self, grow_cache: CacheGrower, image_token_id: int, max_num_seqs: int, max_step_tokens: int, is_recurrent: bool
    ) -> None:
        self.max_num_seqs, self.max_step_tokens = max_num_seqs, max_step_tokens
        self.tree = PrefixTree(is_recurrent=is_recurrent)
        self.waiting: deque[ScheduledSequence] = deque()
        self.running: dict[ScheduledSequence, None] = {}  # in admission order
        self.preemption_count = 0
        self._grow_cache = grow_cache
        self._image_token_id = image_token_id
        self._can_grow = True

    @property
    def has_backlog(self) -> bool:
        """Whether the waiting sequences already fill the next step."""
        return len(self.waiting) >= self.max_num_seqs or self.tree.unallocated_token_count >= self.max_step_tokens

    def add_sequence(self, sequence: ScheduledSequence) -> None:
        sequence.leaf = self.tree.insert(sequence.prompt.prefix_keys[: sequence.prompt.shareable_length])
        self.waiting.append(sequence)

    def remove_sequence(self, sequence: ScheduledSequence) -> None:
        if sequence in self.running:
            self._deallocate(sequence)
        else:
            self.waiting.remove(sequence)
        self.tree.release(sequence.leaf)

    def reset(self, *, keeps_capacity: bool = True) -> None:
        """Discard the cache's content. Every sequence waits again, and keeps its output."""
        while self.running:
            self._preempt_last()
        sequences, self.waiting = self.waiting, deque()
        previous_tree, self.tree = self.tree, PrefixTree(is_recurrent=self.tree.is_recurrent)
        if keeps_capacity:
            self.tree.kv_allocator.grow(previous_tree.kv_allocator.capacity)
            self.tree.state_allocator.grow(previous_tree.state_allocator.capacity)
        for sequence in sequences:
            self.add_sequence(sequence)

    def clear(self) -> None:
        """Drop every sequence, and the cache's content."""
        self.running.clear()
        self.waiting.clear()
        self.reset()

    def schedule_step(self) -> list[Chunk]:
        """Return the next step's chunks and count them as computed. Call `reset` if that step then fails.

        Raises CacheMemoryError for a sequence that can never run, which the caller must remove.
        """
        chunks = self._collect_chunks()
        if not chunks and self.waiting:  # the prefixes of waiting sequences fill the cache
            self.reset()
            chunks = self._collect_chunks()
            if not chunks:
                raise CacheMemoryError(self.waiting[0])
        return chunks

    def _collect_chunks(self) -> list[Chunk]:
        self._can_grow = True
        self._extend_running()
        decoding = [sequence for sequence in self.running if sequence.output_token_ids]
        # In a pass with image features, the model would expect a feature row for a generated image token too.
        allows_images = not any(map(self._has_pending_image_token, decoding))
        prefilling = deque(sequence for sequence in self.running if not sequence.output_token_ids)
        candidates = deque(decoding) + prefilling
        chunks: list[Chunk] = []
        node_ends: dict[PrefixNode, int] = {}
        token_budget = self.max_step_tokens
        while token_budget > 0:
            sequence = candidates.popleft() if candidates else self._admit_next()
            if sequence is None:
                break
            node = self._find_next_node(sequence)
            if node in node_ends:
                continue
            chunk = self._make_chunk(sequence, node, token_budget)
            if not allows_images and sequence.prompt.get_feature_rows(chunk.start, chunk.end):
                continue
            if node is None:
                sequence.computed_length = chunk.end
            elif self.tree.is_recurrent:
                node_ends[node] = chunk.end
            else:
                node.computed_count = chunk.end - node.start
                candidates.appendleft(sequence)
            if node is not None:
                sequence.prefill_token_count += chunk.end - chunk.start
            chunks.append(chunk)
            token_budget -= chunk.end - chunk.start
        # A recurrent node's children start in the next step, when its state is complete.
        for node, end in node_ends.items():
            node.computed_count = end - node.start
        return chunks

    def _has_pending_image_token(self, sequence: ScheduledSequence) -> bool:
        computed_count = sequence.computed_length - len(sequence.prompt.token_ids)
        return computed_count >= 0 and self._image_token_id in sequence.output_token_ids[computed_count:]

    def _find_next_node(self, sequence: ScheduledSequence) -> PrefixNode | None:
        """Return the first node after the last computed one on the sequence's path, or None if its leaf is computed."""
        if sequence.all_extents:
            return None
        next_node = None
        for node in sequence.leaf.iter_path():
            if node.is_computed:
                break
            next_node = node
        if next_node is None:
            sequence.all_extents = _get_path_extents(sequence.leaf)
            # Joining an extent that other sequences read would keep them from sharing its attention block.
            _append_extents(sequence.all_extents, sequence.extents, can_join=sequence.leaf.ref_count == 1)
        return next_node

    def _make_chunk(self, sequence: ScheduledSequence, node: PrefixNode | None, token_budget: int) -> Chunk:
        prompt_length = len(sequence.prompt.token_ids)
        if node is None:
            start = sequence.computed_length
            limit = prompt_length if start < prompt_length else sequence.length
            extents = sequence.all_extents
            target_state = sequence.state_slot
            source_state = sequence.leaf.state_slot if start == sequence.leaf.end else target_state
        else:
            start, limit = node.start + node.computed_count, node.end
            extents = _get_path_extents(node)
            target_state = node.state_slot
            source_state = node.parent.state_slot if node.parent and not node.computed_count else target_state
        end = min(limit, start + token_budget)
        for span in sequence.prompt.spans:
            if span.start < end < span.end:
                end = span.end
        return Chunk(sequence, start, end, extents, source_state, target_state, end == sequence.length)

    def _extend_running(self) -> None:
        """Allocate a slot for each running sequence's last token, preempting others if the cache is full."""
        for sequence in [sequence for sequence in self.running if sequence.allocated_length < sequence.length]:
            slot_count = self._count_private_slots(sequence, sequence.allocated_length)
            while sequence in self.running and not self._reserve(slot_count, 0, is_required=len(self.running) == 1):
                self._preempt_last()
            if sequence in self.running:
                extents = self.tree.kv_allocator.allocate(slot_count)
                sequence.extents += extents
                sequence.allocated_length += slot_count
                _append_extents(sequence.all_extents, extents, can_join=True)

    def _admit_next(self) -> ScheduledSequence | None:
        if not self.waiting or len(self.running) >= self.max_num_seqs:
            return None
        sequence = self.waiting[0]
        slot_count, state_count = self.tree.count_missing_slots(sequence.leaf)
        private_count = self._count_private_slots(sequence, sequence.leaf.end)
        headroom = int(_ADMISSION_HEADROOM * self.tree.kv_allocator.capacity) if self.running else 0
        if self.tree.is_recurrent:
            state_count += 1
        if not self._reserve(slot_count + private_count, state_count, not self.running, headroom):
            return None
        self.running[self.waiting.popleft()] = None
        sequence.extents = self.tree.allocate_path(sequence.leaf, private_count)
        sequence.computed_length = sequence.leaf.end
        sequence.allocated_length = sequence.leaf.end + private_count
        if self.tree.is_recurrent:
            sequence.state_slot = self.tree.allocate_state()
        return sequence

    def _count_private_slots(self, sequence: ScheduledSequence, allocated_length: int) -> int:
        output_count = max(2 * len(sequence.output_token_ids), _MIN_OUTPUT_SLOTS)
        # The last output token is never fed to the model, so it needs no slot.
        return len(sequence.prompt) + min(output_count, sequence.max_output_tokens - 1) - allocated_length

    def _reserve(self, slot_count: int, state_count: int, is_required: bool, headroom: int = 0) -> bool:
        """Make this many slots free, by eviction or by growing the cache. Returns whether they are."""
        tree = self.tree

        def try_eviction() -> bool:
            available_count = tree.kv_allocator.free_count + tree.evictable_slot_count
            return available_count >= slot_count + headroom and tree.evict_until_free(slot_count, state_count)

        if try_eviction():
            return True
        if not (self._can_grow or is_required):
            return False
        self._can_grow = False  # until a step has run, free memory does not reflect the activations
        slot_capacity, state_capacity = self._grow_cache(slot_count, state_count, is_required)
        tree.kv_allocator.grow(slot_capacity)
        tree.state_allocator.grow(state_capacity)
        return try_eviction()

    def _preempt_last(self) -> None:
        sequence = next(reversed(self.running))
        self._deallocate(sequence)
        self.waiting.appendleft(sequence)
        self.preemption_count += 1

    def _deallocate(self, sequence: ScheduledSequence) -> None:
        del self.running[sequence]
        self.tree.free_slots(sequence.extents, sequence.state_slot)
        sequence.extents, sequence.all_extents = [], []
        sequence.state_slot = None


def _append_extents(extents: list[Extent], new_extents: list[Extent], can_join: bool) -> None:
    first, *others = new_extents
    if can_join and extents and sum(extents[-1]) == first[0]:
        start, length = extents.pop()
        first = (start, length + first[1])
    extents += [first, *others]


def _get_path_extents(leaf: PrefixNode) -> list[Extent]:
    return [extent for node in reversed(list(leaf.iter_path())) for extent in node.extents]
