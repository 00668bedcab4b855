"""Selects the next action on a tree: the nodes to expand, or the borderline steps to rejudge.

A better step found late wastes the subtree of the step that it displaces, so each level spends its allowance before
the next starts. Within a level, UCB descends from the root to the node with the highest expected gain.
"""

import math
from typing import NamedTuple

from eyechart.synthesis.budget import Budget, rank_children
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.tree import Node, Tree

_INHERITANCE = 0.5  # the part of a node's mean reward that a new child is expected to inherit
_MAX_JUDGE_COUNT = 4
_TIE_MARGIN = 0.03  # scores this close to the cutoff are about equally uncertain


class SearchAction(NamedTuple):
    """If both lists are empty, the waiting candidates are judged, or the search ends."""

    to_expand: list[Node]
    to_review: list[Node]


class SelectionPolicy:
    """Selects one round's action. `frontier` is the level whose allowance is being spent."""

    def __init__(self, tree: Tree, config: SearchConfig) -> None:
        self._tree = tree
        self._config = config
        self._budget = Budget(tree, config)
        self._required_work = self._budget.estimate_required_work(tree.root)

    def select_action(self) -> SearchAction:
        tree, budget = self._tree, self._budget
        levels = range(len(self._config.levels))
        parents = [tree.root]
        for level in levels:
            max_expansions, max_reviews = budget.compute_allowance(level)
            expansion_count = sum(node.expansion_count for node in tree.nodes if node.level == level)
            self._select_expansions(level, round(max_expansions) - expansion_count)
            if any(tree.nodes[node_id].level <= level for node_id in budget.pending_ids):
                break
            if tree.review_levels.count(level + 1) < max_reviews:
                steps = self._find_borderline_steps(parents)
                if steps:
                    return SearchAction([], steps)
            parents = [child for parent in parents for child in budget.get_top_children(parent)]
        else:
            for level in reversed(levels):  # leftover calls waste the least at the deepest level
                self._select_expansions(level, self._config.nodes_at_once)
        return SearchAction([tree.nodes[node_id] for node_id in budget.selected_ids], [])

    def _select_expansions(self, frontier: int, max_count: int) -> None:
        """Select nodes below quota down to `frontier` and, up to `max_count` in total, nodes on it to expand again."""
        budget = self._budget
        while len(budget.pending_ids) < self._config.nodes_at_once:
            node = self._select_node(self._tree.root, frontier, can_repeat=len(budget.selected_ids) < max_count)
            if node is None:
                return
            budget.add_expansion(node)
            self._required_work = budget.estimate_required_work(self._tree.root)

    def _select_node(self, node: Node, frontier: int, *, can_repeat: bool) -> Node | None:
        budget = self._budget
        # The root may be expanded while pending: it has no siblings, and its prompt lists the waiting candidates.
        if node.id in budget.selected_ids or (node.id in budget.pending_ids and (node.id or frontier)):
            return None
        children = budget.get_top_children(node)
        if self._needs_children(node) and budget.can_complete_chain(node):
            return node
        if node.level == frontier:
            is_below_quota = len(children) < budget.quotas[node.level]
            can_improve = can_repeat and budget.is_expandable(node) and (is_below_quota or children[-1].score < 1)
            return node if can_improve and budget.can_afford_extra(node, self._required_work) else None
        for child in sorted(children, key=lambda child: self._compute_ucb(child, node, frontier), reverse=True):
            if selected_node := self._select_node(child, frontier, can_repeat=can_repeat):
                return selected_node
        return None

    def _needs_children(self, node: Node) -> bool:
        budget = self._budget
        is_below_quota = len(budget.get_top_children(node)) < budget.quotas[node.level]
        return is_below_quota and node.id not in budget.pending_ids and budget.is_expandable(node)

    def _compute_ucb(self, child: Node, parent: Node, frontier: int) -> float:
        """The bound is infinite, as for an untried arm, while a quota in the subtree of `child` is unfilled."""
        if self._has_unfilled_quota(child, frontier):
            return math.inf
        bonus = self._config.exploration * math.sqrt(math.log(max(parent.visit_count, 1)) / child.visit_count)
        return self._estimate_gain(child, frontier) + bonus

    def _has_unfilled_quota(self, node: Node, frontier: int) -> bool:
        children = self._budget.get_top_children(node) if node.level < frontier else []
        return self._needs_children(node) or any(self._has_unfilled_quota(child, frontier) for child in children)

    def _estimate_gain(self, node: Node, frontier: int) -> float:
        """Return the subtree's maximum of a new child's expected score minus that of the last top child."""
        children = self._budget.get_top_children(node)
        if not children:
            return -math.inf
        if node.level == frontier:
            return _INHERITANCE * node.mean_reward - children[-1].score
        return max(self._estimate_gain(child, frontier) for child in children)

    def _find_borderline_steps(self, parents: list[Node]) -> list[Node]:
        """Return the steps nearest to a quota's cutoff score. The maximum of noisy scores is biased upward."""
        margins: dict[int, float] = {}
        for parent in parents:
            children = rank_children(self._tree, parent)
            quota = self._budget.quotas[parent.level]
            if len(children) > quota and self._budget.can_afford_extra(parent, self._required_work, is_review=True):
                cutoff = (children[quota - 1].score + children[quota].score) / 2
                for child in children:
                    if not child.expansion_count and child.judge_count < _MAX_JUDGE_COUNT:
                        margins[child.id] = (abs(child.score - cutoff) + _TIE_MARGIN) * child.judge_count
        node_ids = sorted(margins, key=margins.__getitem__)[: self._config.siblings * self._config.judge_together]
        return [self._tree.nodes[node_id] for node_id in sorted(node_ids)]
