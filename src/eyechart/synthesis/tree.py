"""One image's tree. It is the entire search state, so a saved tree resumes exactly."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Literal

from msgspec import Struct, field

from eyechart.synthesis.config import SearchConfig

Status = Literal["waiting", "accepted", "rejected", "duplicate", "pruned"]  # "waiting" means not judged yet


class JudgeScores(Struct, frozen=True):
    """Each score is from 0 to 1."""

    grounding: float
    support: float
    difficulty: float


class MultipleChoiceItem(Struct, omit_defaults=True):
    """The options of a step and the state of their checks."""

    options: tuple[str, ...] = ()
    gold: str = ""
    is_checked: bool = field(default=False, name="checked")
    errors: list[str] = field(default_factory=list, name="flaws")  # one per discarded set of distractors
    blind_results: list[bool] = field(default_factory=list, name="blind")  # True if correct without the image


class Node(Struct, kw_only=True, omit_defaults=True):
    id: int  # the index in `Tree.nodes`; the root is 0
    parent_id: int = field(default=0, name="parent")
    level: int = 0
    call_number: int = field(default=0, name="call")  # of the generator call
    question: str = ""
    answer: str = ""
    reasoning: str = ""
    status: Status
    scores: JudgeScores | None = None  # means over `judge_count` judgments
    judge_count: int = field(default=0, name="looks")
    reason: str = ""  # for the status. Later prompts quote it, so rewording one changes request keys.
    child_ids: list[int] = field(default_factory=list, name="children")
    expansion_count: int = field(default=0, name="expansions")
    failure_count: int = field(default=0, name="fruitless")  # consecutive expansions without an accepted child
    visit_count: int = field(default=0, name="visits")
    reward: float = 0.0  # summed over the visits
    item: MultipleChoiceItem | None = None

    @property
    def score(self) -> float:
        assert self.scores, "only a judged step has a score"
        return round((self.scores.grounding + self.scores.support + self.scores.difficulty) / 3, 6)

    @property
    def mean_reward(self) -> float:
        return self.reward / self.visit_count if self.visit_count else 0.0


Chain = list[Node]


class Tree(Struct, kw_only=True):
    image_path: str = field(name="image")
    digest: str
    nodes: list[Node] = field(default_factory=lambda: [Node(id=0, status="accepted")])
    chain_end_ids: list[int] = field(default_factory=list, name="chains")  # of the selected chains, best first
    call_count: int = field(default=0, name="calls")  # search calls only
    review_levels: list[int] = field(default_factory=list, name="reviews")  # one per call that rejudged steps
    item_call_count: int = field(default=0, name="item_calls")  # calls that write or check options
    unparsed_count: int = field(default=0, name="unreadable")  # search replies that could not be parsed
    refunded_count: int = field(default=0, name="refunded")  # those refunded by a ReplyParseError
    failed_round_count: int = field(default=0, name="misses")  # consecutive rounds without a parsed reply
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def count_remaining_calls(self, config: SearchConfig) -> int:
        return config.budget - self.call_count + self.refunded_count

    def get_children(self, node: Node, *statuses: Status) -> list[Node]:
        """Without `statuses`, return all children."""
        children = [self.nodes[child_id] for child_id in node.child_ids]
        return [child for child in children if child.status in statuses] if statuses else children

    def get_steps(self, *statuses: Status) -> list[Node]:
        return [node for node in self.nodes[1:] if node.status in statuses]

    def get_chain(self, node: Node) -> Chain:
        """Return the steps from level 1 down to `node`."""
        return [*self.get_chain(self.nodes[node.parent_id]), node] if node.id else []

    def iter_subtree(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self.get_children(node):
            yield from self.iter_subtree(child)

    def get_waiting_groups(self) -> list[list[Node]]:
        """Return the unjudged steps, grouped by the call that generated them."""
        groups: dict[int, list[Node]] = {}
        for node in self.get_steps("waiting"):
            groups.setdefault(node.call_number, []).append(node)
        return list(groups.values())

    def backpropagate(self, node: Node, reward: float) -> None:
        for ancestor in (self.root, *self.get_chain(node)):
            ancestor.visit_count += 1
            ancestor.reward = round(ancestor.reward + reward, 6)

    def prune_subtree(self, node: Node, reason: str) -> None:
        for step in self.iter_subtree(node):
            if step.status in ("accepted", "waiting"):
                step.status = "pruned"
                step.reason = reason if step is node else "an earlier step was pruned"

    def is_valid(self, depth: int) -> bool:
        """Whether the ids, levels and scores of a decoded tree are consistent."""
        node_count = len(self.nodes)
        for index, node in enumerate(self.nodes):
            if node.id != index or not all(index < child_id < node_count for child_id in node.child_ids):
                return False
            if index == 0:
                continue
            if not (0 <= node.parent_id < index and self.nodes[node.parent_id].level + 1 == node.level <= depth):
                return False
            if node.status == "accepted" and not (node.scores and node.visit_count > 0):
                return False
        last_step_ids = {node.id for node in self.nodes[1:] if node.level == depth}
        return node_count > 0 and last_step_ids.issuperset(self.chain_end_ids)


def compute_chain_score(chain: Chain) -> float:
    return round(fmean(node.score for node in chain), 6)


def select_chains(tree: Tree, config: SearchConfig, is_usable: Callable[[Node], bool] = lambda _: True) -> list[Chain]:
    """Return the `top_k` best complete chains of usable steps, within each level's sharing limit."""
    chains = [tree.get_chain(node) for node in tree.get_steps("accepted") if node.level == len(config.levels)]
    use_counts: Counter[int] = Counter()
    selected: list[Chain] = []
    for chain in sorted(chains, key=compute_chain_score, reverse=True):
        if len(selected) == config.top_k:
            break
        if all(is_usable(node) and use_counts[node.id] < config.get_sharing_limit(node.level) for node in chain):
            selected.append(chain)
            use_counts.update(node.id for node in chain)
    return selected
