"""Estimates the calls that a tree requires, and allocates the surplus to its levels.

`top_k` distinct chains need several good children per node, so each level has a child quota, which a node's top
children fill. Work is measured in expansions, at the tree's observed acceptance rate.
"""

import itertools
import math
from collections import Counter

from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.tree import Node, Tree

_PRIOR_ACCEPTANCE_RATE = 0.75
_PRIOR_WEIGHT = 10  # in candidates
_RESERVE_RATIO = 0.2  # safety margin on the required work

Work = list[float]  # expansion counts by the level of the expanded node


def compute_quotas(config: SearchConfig, chain_count: int) -> tuple[int, ...]:
    """Return, by level, how many children a node needs for `chain_count` chains."""
    chains_per_node = [chain_count]
    for level in range(1, len(config.levels) + 1):
        chains_per_node.append(min(config.get_sharing_limit(level), chains_per_node[-1]))
    quotas: list[int] = []
    for level in reversed(range(len(config.levels))):
        quota = math.ceil(chains_per_node[level] / chains_per_node[level + 1])
        quotas.insert(0, min(quota, config.get_child_limit(level) or chain_count))
        chains_per_node[level] = min(chains_per_node[level], quotas[0] * chains_per_node[level + 1])
    return tuple(quotas)


def compute_failure_limits(config: SearchConfig) -> list[int]:
    """Return, by level, the `failure_count` that closes a node. It scales with the calls that its quota needs."""
    return [config.patience * math.ceil(quota / config.siblings) for quota in compute_quotas(config, config.top_k)]


def rank_children(tree: Tree, node: Node) -> list[Node]:
    return sorted(tree.get_children(node, "accepted"), key=lambda child: -child.score)


class Budget:
    """The plan for one round: quotas for as many chains as the remaining calls are expected to complete."""

    def __init__(self, tree: Tree, config: SearchConfig) -> None:
        self._tree = tree
        self._config = config
        self._depth = len(config.levels)
        self.pending_ids = [group[0].parent_id for group in tree.get_waiting_groups()]  # one per unjudged expansion
        self.selected_ids: list[int] = []  # the nodes to expand in this round
        counts = Counter(node.status for node in tree.nodes[1:])
        accepted_count = counts["accepted"] + counts["pruned"]
        total_count = accepted_count + counts["rejected"] + counts["duplicate"]
        self._acceptance = (accepted_count + _PRIOR_ACCEPTANCE_RATE * _PRIOR_WEIGHT) / (total_count + _PRIOR_WEIGHT)
        self._ranking_cache: dict[tuple[int, tuple[int, ...], bool], list[Node]] = {}
        self._judge_batch_size = min(config.judge_together, config.nodes_at_once)
        self._expansion_cost = 1 + 1 / self._judge_batch_size  # includes its part of a judge call
        self._failure_limits = compute_failure_limits(config)
        self._plan_quotas()

    def _plan_quotas(self) -> None:
        """If calls are short, first prefer the most visited children, and only then plan fewer chains."""
        plans = dict.fromkeys(compute_quotas(self._config, count) for count in range(self._config.top_k, 0, -1))
        valid_plans = list(filter(self._is_within_limits, plans))
        self.quotas = valid_plans[0]
        full_cost = self._expansion_cost * sum(self._estimate_new_work(0, self.quotas[0]))
        self._surplus_calls = max(self._config.budget - full_cost, 0)
        larger_quotas = None
        for quotas, prefers_visited in itertools.product(valid_plans, (False, True)):
            self.quotas = quotas
            self._prefers_visited = prefers_visited
            work = self.estimate_required_work(self._tree.root)
            if self._can_afford(work):
                # Once the smaller plan is complete, part of the larger one is worth more than better steps.
                if larger_quotas and not any(work) and not self.pending_ids:
                    self.quotas = larger_quotas
                    self._prefers_visited = True
                return
            larger_quotas = quotas

    def add_expansion(self, node: Node) -> None:
        self.selected_ids.append(node.id)
        self.pending_ids.append(node.id)

    def get_top_children(self, node: Node) -> list[Node]:
        key = (node.id, self.quotas, self._prefers_visited)
        if key not in self._ranking_cache:
            sort_key = (lambda child: -child.visit_count) if self._prefers_visited else self._is_closed_below_quota
            self._ranking_cache[key] = sorted(rank_children(self._tree, node), key=sort_key)
        return self._ranking_cache[key][: self.quotas[node.level]]

    def is_expandable(self, node: Node) -> bool:
        """At the child limit, a new child can replace only a leaf."""
        if node.failure_count >= self._failure_limits[node.level]:
            return False
        limit = self._config.get_child_limit(node.level)
        if not limit:
            return True
        children = self._tree.get_children(node, "accepted")
        return sum(1 for child in children if self._tree.get_children(child, "accepted")) < limit

    def estimate_required_work(self, node: Node) -> Work:
        """Return the work that fills every quota in the subtree of `node`."""
        if node.level == self._depth:
            return [0.0] * self._depth
        children = self.get_top_children(node)
        missing_count = self.quotas[node.level] - len(children) if self.is_expandable(node) else 0
        work = self._estimate_new_work(node.level, missing_count)
        if node.id in self.pending_ids:
            work[node.level] = max(work[node.level] - 1, 0)
        return _sum_work(work, *map(self.estimate_required_work, children))

    def can_complete_chain(self, node: Node) -> bool:
        """Whether a chain could still be completed through a new child, if nothing were rejected."""
        return self._can_afford([float(level >= node.level) for level in range(self._depth)])

    def can_afford_extra(self, node: Node, work: Work, *, is_review: bool = False) -> bool:
        """Whether `work` leaves calls to expand `node` or review its children, and to rebuild a displaced subtree."""
        if any(child.expansion_count for child in self.get_top_children(node)):
            work = _sum_work(work, self._estimate_new_work(node.level + 1, self.quotas[node.level + 1]))
        expansion = [float(level == node.level and not is_review) for level in range(self._depth)]
        return self._can_afford(_sum_work(work, expansion), int(is_review) + _RESERVE_RATIO * sum(work))

    def compute_allowance(self, level: int) -> tuple[float, int]:
        """Return the expansions of `level`, and the reviews of their children, that the full budget allows.

        Higher levels get more of the surplus, since a better step has better descendants.
        """
        surplus = self._surplus_calls * (self._depth - level) / sum(range(self._depth + 1))
        review_count = round(self._config.review_share * surplus)
        required_expansions = self._estimate_new_work(0, self.quotas[0])[level]
        return required_expansions + (surplus - review_count) / self._expansion_cost, review_count

    def _is_closed_below_quota(self, node: Node) -> bool:
        """If so, a sibling with a lower score leads to more chains."""
        is_closed = node.failure_count > 0 and node.failure_count >= self._failure_limits[node.level]
        return is_closed and len(self._tree.get_children(node, "accepted")) < self.quotas[node.level]

    def _estimate_new_work(self, parent_level: int, child_count: int) -> Work:
        """Return the work that adds `child_count` children to a node and fills all quotas below them."""
        work = [0.0] * self._depth
        if child_count:
            node_count = 1
            min_expansions = 1 / (1 - (1 - self._acceptance) ** self._config.siblings)  # until a child is accepted
            for level, quota in enumerate([child_count, *self.quotas[parent_level + 1 :]], start=parent_level):
                work[level] = node_count * max(quota / (self._config.siblings * self._acceptance), min_expansions)
                node_count *= quota
        return work

    def _can_afford(self, work: Work, extra_calls: float = 0) -> bool:
        pending_counts = Counter(self._tree.nodes[node_id].level for node_id in self.pending_ids)
        judge_call_count = sum(
            math.ceil(round(count + pending_counts[level]) / self._judge_batch_size) for level, count in enumerate(work)
        )
        call_count = round(len(self.selected_ids) + sum(work) + judge_call_count + extra_calls)
        return call_count <= self._tree.count_remaining_calls(self._config)

    def _is_within_limits(self, quotas: tuple[int, ...]) -> bool:
        sizes = [math.prod(quotas[: level + 1]) for level in range(self._depth)]
        limits = [*(level.max_nodes for level in self._config.levels), self._config.max_nodes]
        return all(not limit or size <= limit for size, limit in zip([*sizes, sum(sizes)], limits, strict=True))


def _sum_work(*estimates: Work) -> Work:
    return [sum(counts) for counts in zip(*estimates, strict=True)]
