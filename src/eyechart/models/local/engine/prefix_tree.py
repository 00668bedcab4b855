"""The radix tree of prompt prefixes, which owns their cache slots. It holds no tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from eyechart.models.local.engine.allocator import Extent, SlotAllocator, slice_extents

# Sharing a run of tokens adds a level of attention for every later token. So a short run is shared only if the rest of
# the prompt is at most _MAX_LENGTH_RATIO times as long, and never by a recurrent model, which would need a snapshot.
_SHORT_RUN_LENGTH, _LONG_RUN_LENGTH, _MAX_LENGTH_RATIO = 4, 16, 16
PADDING_SLOT = 0  # the KV slot that the padding rows of a CUDA graph write and read
ZERO_STATE, PADDING_STATE = 0, 1  # recurrent state slots: the initial state, and the one that padding rows write


@dataclass(eq=False, slots=True)
class PrefixNode:
    """The tokens from `start` to `end` of every prompt whose path passes through this node."""

    parent: PrefixNode | None
    start: int
    keys: NDArray[np.int64]  # one for each token
    children: dict[bytes, PrefixNode] = field(default_factory=dict)
    ref_count: int = 0  # waiting and running sequences on this node
    extents: list[Extent] = field(default_factory=list)  # empty until a sequence is admitted
    state_slot: int | None = None  # holds the recurrent state after `computed_count` tokens
    computed_count: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def is_computed(self) -> bool:
        return self.computed_count == len(self.keys)

    def iter_path(self) -> Iterator[PrefixNode]:
        """Yield this node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class PrefixTree:
    """Nodes are reference-counted. An unreferenced one stays cached until its slots are needed, least recent first."""

    def __init__(self, *, is_recurrent: bool) -> None:
        self.is_recurrent = is_recurrent
        self.kv_allocator = SlotAllocator(PADDING_SLOT + 1)
        self.state_allocator = SlotAllocator(PADDING_STATE + 1)
        self.unallocated_token_count = 0  # of the nodes that no admitted sequence uses yet
        self.evictable_slot_count = 0
        self._root = PrefixNode(None, 0, np.zeros(0, np.int64), state_slot=ZERO_STATE)
        self._unused_nodes: dict[PrefixNode, None] = {}  # in eviction order; a child always precedes its parent

    def insert(self, keys: NDArray[np.int64]) -> PrefixNode:
        """Add a reference to the path of `keys`, creating and splitting nodes. Returns the path's last node."""
        node = self._root
        while node.end < len(keys):
            remaining_keys = keys[node.end :]
            child = self._match_child(node, remaining_keys)
            if child is None:
                child = PrefixNode(node, node.end, remaining_keys)
                _link(child)
                self.unallocated_token_count += len(remaining_keys)
            if child in self._unused_nodes:
                del self._unused_nodes[child]
                self.evictable_slot_count -= len(child.keys)
            child.ref_count += 1
            node = child
        return node

    def release(self, leaf: PrefixNode) -> None:
        """Remove the reference that `insert` added."""
        for node in leaf.iter_path():
            node.ref_count -= 1
            if node.ref_count:
                continue
            if node.extents:
                self._unused_nodes[node] = None
                self.evictable_slot_count += len(node.keys)
            else:
                self.unallocated_token_count -= len(node.keys)
                _unlink(node)

    def count_missing_slots(self, leaf: PrefixNode) -> tuple[int, int]:
        """Return the numbers of KV slots and of state slots that `allocate_path` would allocate."""
        slot_count = sum(len(node.keys) for node in leaf.iter_path() if not node.extents)
        return slot_count, len(self._find_stateless_nodes(leaf))

    def allocate_path(self, leaf: PrefixNode, private_count: int) -> list[Extent]:
        """Give each node its slots, and return `private_count` more. They follow the leaf's where that is possible."""
        for node in self._find_stateless_nodes(leaf):
            node.state_slot = self.allocate_state()
        nodes = [node for node in leaf.iter_path() if not node.extents]
        start = nodes[-1].start if nodes else leaf.end
        extents = self.kv_allocator.allocate(leaf.end - start + private_count)
        for node in nodes:
            node.extents = slice_extents(extents, node.start - start, node.end - start)
        self.unallocated_token_count -= leaf.end - start
        return slice_extents(extents, leaf.end - start, leaf.end - start + private_count)

    def allocate_state(self) -> int:
        return self.state_allocator.allocate(1)[0][0]

    def free_slots(self, extents: list[Extent], state_slot: int | None) -> None:
        self.kv_allocator.free(extents)
        if state_slot is not None:
            self.state_allocator.free([(state_slot, 1)])

    def evict_until_free(self, slot_count: int, state_count: int = 0) -> bool:
        """Evict unused nodes until this many KV slots and state slots are free. Returns whether they are."""
        while self.kv_allocator.free_count < slot_count or self.state_allocator.free_count < state_count:
            if not self._unused_nodes:
                return False
            node = next(iter(self._unused_nodes))
            del self._unused_nodes[node]
            self.evictable_slot_count -= len(node.keys)
            self.free_slots(node.extents, node.state_slot)
            _unlink(node)
        return True

    def _find_stateless_nodes(self, leaf: PrefixNode) -> list[PrefixNode]:
        """Return the nodes below the path's last snapshot that have no state slot."""
        nodes = []
        for node in leaf.iter_path():
            if node.is_computed or not self.is_recurrent:
                break
            if node.state_slot is None:
                nodes.append(node)
        return nodes

    def _match_child(self, parent: PrefixNode, keys: NDArray[np.int64]) -> PrefixNode | None:
        """Return a child of `parent` whose tokens all start `keys`, splitting a child that matches only in part."""
        # A node with fewer than _LONG_RUN_LENGTH tokens has a shorter lookup key.
        lookup_keys = (keys[:length].tobytes() for length in range(_LONG_RUN_LENGTH, 0, -1))
        child = next(filter(None, map(parent.children.get, lookup_keys)), None)
        if child is None:
            return None
        length = min(len(keys), len(child.keys))
        mismatches = np.flatnonzero(keys[:length] != child.keys[:length])
        match_length = int(mismatches[0]) if len(mismatches) else length
        if match_length == len(child.keys):
            return child
        if match_length < _LONG_RUN_LENGTH and (self.is_recurrent or len(keys) > _MAX_LENGTH_RATIO * match_length):
            return None
        needs_state = child.state_slot is not None and child.ref_count > 0
        if needs_state and not self.evict_until_free(0, 1):
            return None
        return self._split(parent, child, match_length, needs_state)

    def _split(self, parent: PrefixNode, child: PrefixNode, length: int, needs_state: bool) -> PrefixNode:
        """Move the first `length` tokens of `child` into a new node above it, and return that node."""
        upper = PrefixNode(parent, child.start, child.keys[:length], ref_count=child.ref_count)
        upper.extents = slice_extents(child.extents, 0, length)
        upper.computed_count = min(child.computed_count, length)
        if self.is_recurrent:
            # A recurrent state cannot be rolled back, so the new branch point is computed again to get its snapshot.
            upper.computed_count = 0
            upper.state_slot = self.allocate_state() if needs_state else None
        _unlink(child)
        _link(upper)
        child.extents = slice_extents(child.extents, length, len(child.keys))
        child.computed_count = max(child.computed_count - length, 0)
        child.parent = upper
        child.start = upper.end
        child.keys = child.keys[length:]
        _link(child)
        if child in self._unused_nodes:
            self._unused_nodes[upper] = None
        return upper


def _get_lookup_keys(node: PrefixNode) -> list[bytes]:
    return [node.keys[:length].tobytes() for length in (_SHORT_RUN_LENGTH, _LONG_RUN_LENGTH)]


def _link(node: PrefixNode) -> None:
    for lookup_key in _get_lookup_keys(node):
        if node.parent is not None:
            node.parent.children.setdefault(lookup_key, node)


def _unlink(node: PrefixNode) -> None:
    for lookup_key in _get_lookup_keys(node):
        if node.parent is not None and node.parent.children.get(lookup_key) is node:
            del node.parent.children[lookup_key]
