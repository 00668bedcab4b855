"""The search on one tree: select, expand, judge, backpropagate, prune."""

from collections.abc import Iterable, Sequence
from itertools import batched, compress, groupby
from operator import attrgetter
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple

from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.pruning import find_duplicate_step, prune_tree
from eyechart.synthesis.selection import SelectionPolicy
from eyechart.synthesis.structured_requests import Rounds, SearchContext, clean_text, find_text_error, parse_entries
from eyechart.synthesis.tree import JudgeScores, Node, Tree
from eyechart.types import Reply, Request

_Grade = Annotated[int, Meta(ge=0, le=10)]
_Groups = Sequence[list[Node]]  # groups of siblings
_QUESTION_LIMIT = 300  # in characters
_REASON_LIMIT = 200
_MAX_LISTED_CHILDREN = 10  # per list in a prompt


class Candidate(Struct):
    question: str
    answer: str
    reasoning: str = ""


class JudgeOutput(Struct):
    grounding: _Grade
    support: _Grade
    difficulty: _Grade
    reason: str = ""


def search_tree(context: SearchContext) -> Rounds[None]:
    """Extend the tree until its budget is spent or no node can be expanded."""
    tree, config = context.tree, context.config
    while True:
        action = SelectionPolicy(tree, config).select_action()
        remaining_calls = tree.count_remaining_calls(config)
        if action.to_expand:
            yield from _expand_nodes(context, action.to_expand)
        elif action.to_review:
            yield from _review_steps(context, action.to_review)
        elif not (groups := tree.get_waiting_groups()):
            return
        elif remaining_calls > 0:
            # A partial batch waits for the next round's candidates.
            size = min(config.judge_together, len(groups))
            batches: list[_Groups] = [batch for batch in batched(groups, size, strict=False) if len(batch) == size]
            yield from _judge_batches(context, batches[:remaining_calls])
        elif tree.unparsed_count > tree.refunded_count:
            raise context.abort_search("the judge's replies could not be parsed, and retries exhausted the budget")
        else:  # the budget was lowered after these candidates were generated
            return


def _expand_nodes(context: SearchContext, parents: list[Node]) -> Rounds[None]:
    tree, config = context.tree, context.config
    requests = [_make_generator_request(context, node, sample) for sample, node in enumerate(parents, tree.call_count)]
    replies = yield from context.send_requests("generator", requests)
    parsed = [parse_entries(reply, Candidate) for reply in replies]
    for parent, candidates in zip(parents, parsed, strict=True):
        tree.call_count += 1
        if not candidates:
            tree.unparsed_count += 1
            continue
        parent.expansion_count += 1
        count = _compute_candidate_count(config, parent)
        children = [_add_candidate(tree, config, parent, candidate) for candidate in candidates[:count]]
        if not any(child.status == "waiting" for child in children):
            parent.failure_count += 1
    prune_tree(tree, config)
    context.finish_round("generator", replies, parsed)


def _compute_candidate_count(config: SearchConfig, parent: Node) -> int:
    if parent.level == 0:
        return config.siblings
    band_index = sum(parent.mean_reward < threshold for threshold in (config.high, config.medium))
    return max(1, round(config.siblings * (config.multipliers[band_index] / max(config.multipliers))))


def _make_generator_request(context: SearchContext, parent: Node, sample: int) -> Request:
    tree, config = context.tree, context.config
    level = parent.level + 1
    count = _compute_candidate_count(config, parent)
    siblings = tree.get_children(parent, "accepted", "waiting")[-_MAX_LISTED_CHILDREN:]
    rejections = tree.get_children(parent, "rejected", "duplicate", "pruned")[-_MAX_LISTED_CHILDREN:]
    limits = {"question": _QUESTION_LIMIT, "answer": config.get_answer_limit(level), "reasoning": _REASON_LIMIT}
    fields = {name: context.make_string_schema("generator", limit) for name, limit in limits.items()}
    values = {
        "chain": _format_chain(tree, parent),
        "siblings": _join_lines(f"- {_format_step(node)}" for node in siblings),
        "rejections": _join_lines(f"- {_format_step(node)} Reason: {node.reason}" for node in rejections),
        "count": str(count),
        "level": config.format_level(level),
        "words": str(config.levels[level - 1].words),
    }
    return context.make_request("generator", "generate", fields, count, sample, **values)


def _add_candidate(tree: Tree, config: SearchConfig, parent: Node, candidate: Candidate) -> Node:
    level = parent.level + 1
    answer_limit = config.get_answer_limit(level)
    node = Node(id=len(tree.nodes), parent_id=parent.id, level=level, call_number=tree.call_count, status="waiting")
    node.question = clean_text(candidate.question)[:_QUESTION_LIMIT]
    node.answer = clean_text(candidate.answer)[:answer_limit]
    node.reasoning = clean_text(candidate.reasoning)[: 5 * _REASON_LIMIT]
    if error := find_text_error(candidate.question, _QUESTION_LIMIT):
        node.status, node.reason = "rejected", f"the question {error}"
    elif error := find_text_error(candidate.answer, answer_limit):
        node.status, node.reason = "rejected", f"the answer {error}"
    elif original := find_duplicate_step(tree, config, node):
        node.status, node.reason = "duplicate", f"it repeats “{original.question}”"
    tree.nodes.append(node)
    parent.child_ids.append(node.id)
    return node


def _judge_batches(context: SearchContext, batches: list[_Groups]) -> Rounds[None]:
    tree = context.tree
    requests = [_make_judge_request(context, batch, sample) for sample, batch in enumerate(batches, tree.call_count)]
    replies = yield from context.send_requests("judge", requests)
    parsed = [_apply_judge_reply(context, batch, reply) for batch, reply in zip(batches, replies, strict=True)]
    for group in (group for batch in compress(batches, parsed) for group in batch):
        parent = tree.nodes[group[0].parent_id]
        parent.failure_count = 0 if any(node.status == "accepted" for node in group) else parent.failure_count + 1
        # Only the best child enters a chain, so its score is the reward of the expansion.
        tree.backpropagate(parent, max(node.score for node in group))
    prune_tree(tree, context.config)
    context.finish_round("judge", replies, parsed)


def _review_steps(context: SearchContext, steps: list[Node]) -> Rounds[None]:
    """Rejudge accepted steps in a new batch. The prompt omits their previous scores."""
    get_parent_id = attrgetter("parent_id")
    groups = [list(group) for _, group in groupby(sorted(steps, key=get_parent_id), get_parent_id)]
    replies = yield from context.send_requests("judge", [_make_judge_request(context, groups, context.tree.call_count)])
    is_parsed = _apply_judge_reply(context, groups, replies[0])
    if is_parsed:
        context.tree.review_levels.append(steps[0].level)
    context.finish_round("judge", replies, [is_parsed])


def _make_judge_request(context: SearchContext, groups: _Groups, sample: int) -> Request:
    blocks = []
    count = 0
    for group in groups:
        level = group[0].level
        lines = [
            f"The chain so far:\n{_format_chain(context.tree, context.tree.nodes[group[0].parent_id])}",
            f"Candidates for its next step, at level {level}, {context.config.levels[level - 1].name}:",
            *(f"Candidate {number}. {_format_step(node)}" for number, node in enumerate(group, count + 1)),
        ]
        blocks.append("\n".join(lines))
        count += len(group)
    fields = {"reason": context.make_string_schema("judge", _REASON_LIMIT)}
    fields |= {name: {"type": "integer", "enum": list(range(11))} for name in JudgeScores.__struct_fields__}
    return context.make_request("judge", "judge", fields, count, sample, candidates="\n\n".join(blocks))


def _apply_judge_reply(context: SearchContext, groups: _Groups, reply: Reply) -> bool:
    """Count the call and score its steps. Return whether `reply` could be parsed."""
    steps = [node for group in groups for node in group]
    outputs = parse_entries(reply, JudgeOutput, len(steps))
    context.tree.call_count += 1
    if not outputs:
        context.tree.unparsed_count += 1
    for node, output in zip(steps, outputs, strict=False):
        _update_scores(context.config, node, output)
    return bool(outputs)


def _update_scores(config: SearchConfig, node: Node, output: JudgeOutput) -> None:
    scores = (output.grounding / 10, output.support / 10, output.difficulty / 10)
    node.judge_count += 1
    pairs = zip(astuple(node.scores) if node.scores else scores, scores, strict=True)
    node.scores = JudgeScores(*(round(mean + (score - mean) / node.judge_count, 6) for mean, score in pairs))
    node.visit_count = 1
    node.reward = node.score
    node.reason = clean_text(output.reason)[: 5 * _REASON_LIMIT]
    min_score, criterion = min((getattr(node.scores, name), name) for name in JudgeScores.__struct_fields__)
    if node.score >= config.acceptance and min_score >= min(config.floor, config.acceptance):
        node.status = "accepted"
    else:
        node.status, node.reason = "rejected", f"{criterion} {10 * min_score:.2g}/10. {node.reason}".strip()


def _format_chain(tree: Tree, node: Node) -> str:
    return _join_lines(f"Step {step.level}. {_format_step(step)}" for step in tree.get_chain(node))


def _format_step(node: Node) -> str:
    return f"Q: {node.question} A: {node.answer}"


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(lines) or "(none)"
