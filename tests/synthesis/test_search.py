"""The search on one tree, without files or a reply store."""

import importlib
import itertools
import json
import math
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from fake_synthesis_model import FakeSynthesisModel, compute_hash, parse_candidates
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart import InputError, Reply
from eyechart.synthesis.config import SearchConfig, make_default_levels
from eyechart.synthesis.search import search_tree
from eyechart.synthesis.selection import SelectionPolicy
from eyechart.synthesis.structured_requests import ReplyParseError, SearchContext
from eyechart.synthesis.tree import JudgeScores, Node, Tree, compute_chain_score, select_chains


def make_tree():
    return Tree(image_path="", digest="")


def run_search(model=None, tree=None, max_rounds=None, **keywords):
    """Return the tree, the config, and the role and prompt of each call."""
    model = model or FakeSynthesisModel()
    tree = tree or make_tree()
    config = SearchConfig.from_keywords(keywords)
    rounds = search_tree(SearchContext(tree, config))
    calls = []
    replies = None
    for _ in itertools.count() if max_rounds is None else range(max_rounds):
        try:
            role, requests = rounds.send(replies)
        except StopIteration:
            break
        replies = []
        for request in requests:
            calls.append((role, request.text))
            salt = compute_hash(config.seed, request.decoding.sample)
            replies.append(Reply(model.make_reply(request.text, json.loads(request.decoding.schema), salt)))
    return tree, config, calls


def make_model(**methods):
    model = FakeSynthesisModel()
    for name, method in methods.items():
        setattr(model, name, method)
    return model


def make_levels(*level_overrides):
    defaults = msgspec.to_builtins(make_default_levels(len(level_overrides)))
    return [level | overrides for level, overrides in zip(defaults, level_overrides, strict=True)]


def add_step(tree, parent, score, **fields):
    fields |= {"scores": JudgeScores(score, score, score), "judge_count": 1, "visit_count": 1, "reward": score}
    node = Node(id=len(tree.nodes), parent_id=parent.id, level=parent.level + 1, status="accepted", **fields)
    tree.nodes.append(node)
    parent.child_ids.append(node.id)
    return node


def test_defaults_produce_ten_distinct_chains_within_budget():
    tree, config, calls = run_search()
    chains = select_chains(tree, config)
    assert len(chains) == 10
    assert len(calls) == tree.call_count <= 32
    assert all([node.level for node in chain] == [1, 2, 3] for chain in chains)
    max_use_counts = [max(Counter(chain[index].id for chain in chains).values()) for index in range(3)]
    assert max_use_counts == [2, 1, 1]
    scores = list(map(compute_chain_score, chains))
    assert scores == sorted(scores, reverse=True)
    assert len(tree.get_steps("accepted")) > 2 * 25  # more than twice the steps that the chains use


def test_inner_nodes_are_expanded_repeatedly():
    tree, _, _ = run_search(budget=90)
    assert {node.level for node in tree.nodes if node.expansion_count > 1 and node.child_ids} == {0, 1, 2}


@pytest.mark.parametrize(("exploration", "expected"), [(0, "weak child"), (5, "rarely visited")])
def test_ucb_balances_expected_gain_and_visit_count(exploration, expected):
    tree = make_tree()
    tree.root.expansion_count = 50
    for name, child_score, visit_count in (("neither", 0.9, 6), ("weak child", 0.7, 6), ("rarely visited", 0.95, 1)):
        parent = add_step(tree, tree.root, 0.9, question=name, expansion_count=visit_count)
        add_step(tree, parent, child_score)
        for _ in range(visit_count):
            tree.backpropagate(parent, 0.9)
    levels = make_levels({"chains": 1}, {})
    config = SearchConfig.from_keywords(
        {"levels": levels, "top_k": 3, "budget": 60, "nodes_at_once": 1, "exploration": exploration}
    )
    assert [node.question for node in SelectionPolicy(tree, config).select_action().to_expand] == [expected]


def test_expansion_backpropagates_its_best_score_to_root():
    tree, _, _ = run_search(budget=48, review_share=0)
    for node in (tree.root, *tree.get_steps("accepted")):
        best_by_call = {}
        for descendant in list(tree.iter_subtree(node))[1:]:
            best_by_call[descendant.call_number] = max(best_by_call.get(descendant.call_number, 0), descendant.score)
        rewards = list(best_by_call.values())
        if node is not tree.root:
            rewards.append(node.score)
        assert node.visit_count == len(rewards)
        assert node.reward == pytest.approx(sum(rewards))


@pytest.mark.parametrize(
    ("grades", "keywords", "status"),
    [
        ((7, 7, 6), {}, "accepted"),
        ((7, 6, 6), {}, "rejected"),
        ((10, 4, 10), {}, "rejected"),  # a high mean does not compensate for a score below `floor`
        ((7, 7, 7), {"acceptance": 0.7}, "accepted"),
        ((8, 8, 8), {"acceptance": 0.9}, "rejected"),
        ((3, 3, 3), {"acceptance": 0.3}, "accepted"),
    ],
)
def test_acceptance_and_floor_determine_status(grades, keywords, status):
    tree, config, _ = run_search(make_model(grade_step=lambda step: grades), **keywords)
    assert {node.status for node in tree.nodes[1:]} == {status}
    assert bool(select_chains(tree, config)) == (status == "accepted")


@pytest.mark.parametrize(("grade", "expected_count"), [(9, 5), (7, 3), (5, 1)])
def test_lower_scoring_parent_gets_fewer_candidates(grade, expected_count):
    model = make_model(grade_step=lambda step: [grade] * 3)
    tree, _, _ = run_search(model, acceptance=0.5, multipliers=(1, 0.6, 0.2))
    counts_by_call = Counter(node.call_number for node in tree.nodes if node.level == 2)
    assert set(counts_by_call.values()) == {expected_count}


def test_generator_prompt_contains_chain_siblings_and_rejections():
    tree, _, calls = run_search(budget=90, review_share=0)
    reexpanded_nodes = [node for node in tree.nodes if node.level == 2 and node.expansion_count > 1]
    parent = next(node for node in reexpanded_nodes if tree.get_children(node, "rejected"))
    _, prompt = calls[tree.get_children(parent)[-1].call_number - 1]
    chain, siblings, rejections = prompt.split("The chain so far:")[1].split("Next steps that")
    for step in tree.get_chain(parent):
        assert step.question in chain
        assert step.answer in chain
    for child in tree.get_children(parent)[:5]:
        assert child.question in (siblings if child.status == "accepted" else rejections)
    assert "/10. as graded" in rejections


def test_judge_prompt_contains_full_chain_of_candidate():
    tree, config, calls = run_search()
    first, second, third = select_chains(tree, config)[0]
    prompt = next(text for role, text in calls if role == "judge" and third.question in text)
    assert prompt.index(first.question) < prompt.index(second.question) < prompt.index(third.question)


def test_duplicates_are_not_judged_and_equal_answer_is_not_duplicate():
    steps = iter(
        [
            ("What colour is the old wooden door?", "Red"),
            ("what colour is the old wooden door", "red."),
            ("What color is the old wooden door?", "Red"),
            ("Which light is lit on the signal?", "Red"),
            ("How many birds sit on the wire?", "Two"),
        ]
    )
    model = make_model(make_step=lambda level, salt: next(steps), grade_step=lambda step: (9, 9, 9))
    tree, _, calls = run_search(model, depth=1, budget=2)
    assert [node.status for node in tree.nodes[1:]] == ["accepted", "duplicate", "duplicate", "accepted", "accepted"]
    judged_questions = [step.question for step in parse_candidates(calls[1][1])]
    assert judged_questions == [node.question for node in tree.get_steps("accepted")]


def test_prefixes_copied_from_prompt_are_stripped():
    steps = iter([("Q: What is it?", "A: A cat"), ("Q: Q: What is it?", "Q: A: A cat")])
    tree, _, _ = run_search(make_model(make_step=lambda *_: next(steps)), depth=1, budget=2, siblings=2)
    assert [(node.question, node.answer) for node in tree.nodes[1:]] == [("What is it?", "A cat")] * 2
    assert tree.nodes[2].status == "duplicate"


def test_constant_generator_costs_one_judge_call_and_ends_early():
    model = make_model(make_step=lambda *_: ("What is it?", "A cat"), grade_step=lambda step: (9, 9, 9))
    tree, config, calls = run_search(model)
    assert [role for role, _ in calls].count("judge") == 1
    assert len(calls) < 12
    assert not select_chains(tree, config)


@pytest.mark.parametrize("answer", ["", "A:", " ... ", "a <image> b", "<|im_end|>", "word " * 100])
def test_invalid_training_text_is_rejected_without_judge_call(answer):
    tree, _, calls = run_search(make_model(make_step=lambda level, salt: (salt, answer)))
    assert {node.status for node in tree.nodes[1:]} == {"rejected"}
    assert {role for role, _ in calls} == {"generator"}


def test_step_with_low_scoring_children_is_pruned_and_replaced():
    class LowScoringChildrenModel(FakeSynthesisModel):
        """The highest-scoring first steps have only low-scoring children."""

        def make_reply(self, prompt, schema, salt):
            self.is_under_top_step = "Step 1. Q: L1 0" in prompt
            return super().make_reply(prompt, schema, salt)

        def make_step(self, level, salt):
            return super().make_step(level, salt)[0], "bad" if self.is_under_top_step else salt[24:48]

        def grade_step(self, step):
            if step.answer == "bad":
                return [1] * 3
            return [10 if step.question.startswith("L1 0") else 8] * 3

    tree, config, _ = run_search(LowScoringChildrenModel(), budget=64)
    pruned_steps = tree.get_steps("pruned")
    assert pruned_steps
    for node in pruned_steps:
        assert node.score == 1
        assert "mean reward" in node.reason
    assert len(select_chains(tree, config)) == 10


def test_review_corrects_overestimated_score():
    judge_counts = Counter()

    def grade_step(step):
        judge_counts[step] += 1
        first_step = next(iter(judge_counts))
        if step != first_step:
            return [8] * 3
        return [10 if judge_counts[step] == 1 else 2] * 3

    model = make_model(grade_step=grade_step)
    tree, config, _ = run_search(model, depth=1, top_k=1, budget=6, siblings=2, review_share=0.5)
    first_node = tree.nodes[1]
    assert (first_node.judge_count, first_node.score, first_node.status) == (2, 0.6, "rejected")
    assert select_chains(tree, config)[0][0].score == 0.8


def test_perfect_scores_end_search_early():
    tree, config, _ = run_search(make_model(grade_step=lambda step: (10, 10, 10)), budget=200, review_share=0)
    assert len(select_chains(tree, config)) == 10
    assert tree.call_count < 30


@pytest.mark.parametrize(
    "reply",
    ["Looks fine to me.", '{"1": {"grounding": 0.9, "support": 0.9, "difficulty": 0.9}}', '{"1": {}}', "{" * 9999],
    ids=["prose", "float grades", "missing fields", "unclosed braces"],
)
def test_unparsable_judge_reply_assigns_no_score(reply):
    class InvalidJsonModel(FakeSynthesisModel):
        def make_reply(self, prompt, schema, salt):
            return reply if parse_candidates(prompt) else super().make_reply(prompt, schema, salt)

    tree = make_tree()
    with pytest.raises(ReplyParseError, match="the judge's replies do not match the schema"):
        run_search(InvalidJsonModel(), tree)
    assert {(node.status, node.scores) for node in tree.nodes[1:]} == {("waiting", None)}
    _, config, _ = run_search(FakeSynthesisModel(), tree)  # the unparsed calls were refunded
    assert len(select_chains(tree, config)) == 10


def test_fenced_json_after_reasoning_is_parsed():
    class FencedJsonModel(FakeSynthesisModel):
        def make_reply(self, *arguments):
            return f"<think>Use {{braces}}.</think>Here:\n```json\n{super().make_reply(*arguments)}\n```"

    assert run_search(FencedJsonModel())[0] == run_search()[0]


def test_custom_levels_prompts_and_focus_are_used():
    levels = [{"name": "sign", "description": "Read a sign."}, {"name": "rule", "description": "State its rule."}]
    _, _, calls = run_search(levels=levels, focus="Color", prompts={"judge": "Be harsh.\n{candidates}"})
    assert all(prompt.startswith("Be harsh.") for role, prompt in calls if role == "judge")
    _, generator_prompt = calls[0]
    assert "2, rule: State its rule." in generator_prompt
    assert "the effect of its colours" in generator_prompt
    assert "perception" not in generator_prompt


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 5}, "requires 6 calls"),
        ({"budget": 10**6}, "budget"),
        ({"focus": "irony"}, "metaphor"),
        ({"acceptance": 65}, "acceptance"),
        ({"max_nodes": 2}, "requires 3 nodes"),
        ({"prompts": {"judge": "Grade it."}}, "must contain {candidates}"),
        ({"prompts": {"judge": "{candidates} {parent}"}}, "no placeholder {parent}"),
        ({"bugdet": 9}, "bugdet"),
    ],
)
def test_invalid_setting_is_rejected(keywords, message):
    with pytest.raises(InputError, match=message):
        SearchConfig.from_keywords(keywords)


@st.composite
def draw_search_keywords(draw):
    depth = draw(st.integers(1, 5))
    limits = st.none() | st.integers(1, 8)
    overrides = st.fixed_dictionaries(
        {"max_nodes": limits, "max_children": limits, "chains": st.none() | st.integers(1, 3)}
    )
    return {
        "levels": make_levels(*(draw(overrides) for _ in range(depth))),
        "max_nodes": draw(st.none() | st.integers(depth, 30)),
        "budget": draw(st.integers(2 * depth, 40)),
        **{name: draw(st.integers(1, 5)) for name in ("siblings", "judge_together", "nodes_at_once")},
        **{name: draw(st.integers(1, 12)) for name in ("top_k", "seed")},
    }


@settings(max_examples=80)
@given(draw_search_keywords(), st.sampled_from([0, 0.65, 0.8]))
def test_search_respects_all_limits(keywords, acceptance):
    tree, config, calls = run_search(**keywords, acceptance=acceptance)
    accepted_steps = tree.get_steps("accepted")
    chains = select_chains(tree, config)
    assert len(calls) == tree.call_count <= config.budget
    assert not tree.get_steps("waiting")
    assert tree.is_valid(config.depth)
    assert len(accepted_steps) <= (config.max_nodes or math.inf)
    assert len(chains) <= config.top_k
    for number, level in enumerate(config.levels, start=1):
        level_steps = [node for node in accepted_steps if node.level == number]
        assert len(level_steps) <= (level.max_nodes or math.inf)
        assert all(len(tree.get_children(node, "accepted")) <= (level.max_children or math.inf) for node in level_steps)
    for node in accepted_steps:
        assert node.score >= acceptance
        assert tree.nodes[node.parent_id].status == "accepted"
    assert all(len(chain) == config.depth for chain in chains)
    if acceptance == 0:  # without rejections, the minimum budget suffices
        assert chains


@settings(max_examples=25)
@given(draw_search_keywords(), st.integers(1, 12))
def test_tree_saved_after_any_round_resumes_to_same_tree(keywords, round_count):
    encoded_tree = msgspec.json.encode(run_search(max_rounds=round_count, **keywords)[0])
    resumed_tree, _, _ = run_search(tree=msgspec.json.decode(encoded_tree, type=Tree), **keywords)
    assert resumed_tree == run_search(**keywords)[0]


@pytest.mark.slow
def test_search_outperforms_baselines_in_simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("search")
    metrics = dict(benchmark.compare_methods(benchmark.SIMULATORS["noise 0.1"], range(1000, 1010)))
    schedule = metrics["example schedule"]
    half_budget = metrics["eyechart, half the calls"]
    assert half_budget.quality > schedule.quality
    assert half_budget.call_count <= schedule.call_count / 2
    assert half_budget.chain_count > 9.5
    for baseline in ("best-of-N", "best-of-N, batched", "example schedule"):
        assert metrics["eyechart"].quality > metrics[baseline].quality
