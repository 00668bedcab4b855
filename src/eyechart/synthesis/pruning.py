"""Removes duplicate steps before they are judged, and weak or excess steps afterwards."""

import re
from functools import lru_cache

from rapidfuzz import fuzz

from eyechart.synthesis.budget import compute_failure_limits, compute_quotas, rank_children
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.tree import Node, Tree, select_chains

_MIN_VISITS_TO_PRUNE = 3


def compute_similarity(left: str, right: str) -> float:
    return fuzz.ratio(_normalize_text(left), _normalize_text(right)) / 100


@lru_cache(maxsize=2**15)  # each step is compared with every later one
def _normalize_text(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def find_duplicate_step(tree: Tree, config: SearchConfig, candidate: Node) -> Node | None:
    """Return the step that `candidate` duplicates. The same answer to another question is not a duplicate."""
    parent = tree.nodes[candidate.parent_id]
    for step in tree.get_children(parent, "waiting", "accepted", "rejected", "pruned"):
        similarity = compute_similarity(f"{candidate.question} {candidate.answer}", f"{step.question} {step.answer}")
        if similarity > config.max_similarity or similarity == 1:
            return step
    for step in tree.get_chain(parent):
        if compute_similarity(candidate.question, step.question) == 1:
            return step
    # A step that was rejected under another parent may be valid under this one.
    for step in tree.get_steps("waiting", "accepted"):
        is_same_question = compute_similarity(candidate.question, step.question) >= config.question_similarity
        if is_same_question and compute_similarity(candidate.answer, step.answer) >= config.answer_similarity:
            return step
    return None


def prune_tree(tree: Tree, config: SearchConfig) -> None:
    """Prune the steps without usable descendants, then the weakest leaves above each node limit."""
    failure_limits = compute_failure_limits(config)
    for node in reversed([node for node in tree.get_steps("accepted") if node.expansion_count]):
        if node.failure_count >= failure_limits[node.level] and not tree.get_children(node, "accepted", "waiting"):
            tree.prune_subtree(node, f"{node.failure_count} tries gave no next step that could be accepted")
        elif _is_below_prune_threshold(tree, config, node):
            tree.prune_subtree(node, f"the steps under it brought its mean reward down to {node.mean_reward:.2f}")
    for parent in (tree.root, *tree.get_steps("accepted")):
        if parent.child_ids:
            limit = config.get_child_limit(parent.level)
            _enforce_limit(tree, config, tree.get_children(parent), limit, "under one parent")
    for number, level in enumerate(config.levels, start=1):
        steps = [node for node in tree.nodes if node.level == number]
        _enforce_limit(tree, config, steps, level.max_nodes, "at this level")
    _enforce_limit(tree, config, tree.nodes[1:], config.max_nodes, "in the tree")


def _is_below_prune_threshold(tree: Tree, config: SearchConfig, node: Node) -> bool:
    """A step of a complete chain is exempt."""
    return (
        node.visit_count >= _MIN_VISITS_TO_PRUNE
        and node.mean_reward < min(config.prune_below, config.acceptance)
        and not any(step.level == config.depth and step.status == "accepted" for step in tree.iter_subtree(node))
    )


def _enforce_limit(tree: Tree, config: SearchConfig, steps: list[Node], limit: int | None, scope: str) -> None:
    """Prune until at most `limit` of `steps` are accepted. Selected chains and top children are pruned last."""
    while limit:
        steps = [node for node in steps if node.status == "accepted"]
        if len(steps) <= limit:
            return
        quotas = compute_quotas(config, config.top_k)
        top_nodes = [tree.root]
        for node in top_nodes:  # breadth-first traversal
            if node.level < len(quotas):
                top_nodes += rank_children(tree, node)[: quotas[node.level]]
        top_ids = {node.id for node in top_nodes}
        selected_ids = {node.id for chain in select_chains(tree, config) for node in chain}
        leaves = [node for node in steps if not tree.get_children(node, "accepted")] or steps
        priorities = {node.id: (node.id in selected_ids, node.id in top_ids, node.score) for node in leaves}
        weakest_node = tree.nodes[min(priorities, key=priorities.__getitem__)]
        tree.prune_subtree(weakest_node, f"better steps fill the {limit} places {scope}")
