"""A simulated generator and judge for the tree search, and the baselines. It is independent of eyechart's search.

Each step has a latent quality that its children partly inherit. The judge observes it with noise: one draw per step,
regardless of the number of criteria. The prompt has no effect on the generator, which never produces a duplicate.
Steps generated in one call are correlated, and so are the errors of steps judged in one call.
"""

import math
import random
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

ROOT = 0
DEPTH = 3
MAX_CHAINS = 10
CHILD_QUOTAS = (5, 2, 1)  # the children that the example schedule keeps under a node, by the node's level
ACCEPTANCE_THRESHOLD = 0.65
MAX_GENERATOR_BATCH = 5  # steps per call
MAX_JUDGE_BATCH = 10
QUALITY_MEAN = 0.72
QUALITY_STD = 0.13
SHARED_VARIANCE = 0.25  # the proportion of the variance that is common to the steps of one call
PROMPT_TOKENS = 1250  # an image with instructions
INPUT_TOKENS_PER_STEP = 50
GENERATOR_TOKENS_PER_STEP = 70
JUDGE_TOKENS_PER_STEP = 45


@dataclass(frozen=True)
class SimulationConfig:
    noise: float  # standard deviation of the judge's error
    inheritance: float = 0.5  # correlation of a child's quality with its parent's
    batch_penalty: float = 0.0  # per additional step in a call: the quality lost; noise grows by 10 times this ratio


class SearchSimulator:
    """Simulates the models for one image. A step is an integer id."""

    def __init__(self, config, seed):
        self.config = config
        self.parents = {ROOT: None}
        self.call_count = self.input_tokens = self.output_tokens = 0
        self._rng = random.Random(seed)
        self._latents = {ROOT: 0.0}

    def generate_steps(self, parent, count, prompt_step_count):
        """Simulate one generator call, whose prompt contains `prompt_step_count` steps."""
        assert 1 <= count <= MAX_GENERATOR_BATCH
        self._record_call(prompt_step_count, count * GENERATOR_TOKENS_PER_STEP)
        inheritance = 0 if parent == ROOT else self.config.inheritance
        mean = inheritance * self._latents[parent] - self.config.batch_penalty * (count - 1) / QUALITY_STD
        steps = range(len(self.parents), len(self.parents) + count)
        for step, draw in zip(steps, self._sample_correlated(count), strict=True):
            self.parents[step] = parent
            self._latents[step] = mean + math.sqrt(1 - inheritance**2) * draw
        return list(steps)

    def judge_steps(self, steps, prompt_step_count):
        """Simulate one judge call, whose prompt contains `prompt_step_count` steps, including `steps`."""
        assert 1 <= len(steps) <= MAX_JUDGE_BATCH
        self._record_call(prompt_step_count, len(steps) * JUDGE_TOKENS_PER_STEP)
        noise = self.config.noise * (1 + 10 * self.config.batch_penalty * (len(steps) - 1))
        errors = self._sample_correlated(len(steps))
        return [_clip_score(self._get_quality(step) + noise * error) for step, error in zip(steps, errors, strict=True)]

    def get_chain(self, step):
        return [] if step == ROOT else [*self.get_chain(self.parents[step]), step]

    def compute_chain_qualities(self, last_steps):
        """Return each chain's true quality. The chains must not share more steps than the example schedule's."""
        chains = [self.get_chain(step) for step in last_steps]
        assert len(chains) <= MAX_CHAINS
        assert all(len(chain) == DEPTH for chain in chains)
        for level in range(DEPTH):
            steps = [chain[level] for chain in chains]
            assert all(steps.count(step) <= math.prod(CHILD_QUOTAS[level + 1 :]) for step in steps)
        return [fmean(map(self._get_quality, chain)) for chain in chains]

    def _get_quality(self, step):
        return _clip_score(QUALITY_MEAN + QUALITY_STD * self._latents[step])

    def _sample_correlated(self, count):
        shared = math.sqrt(SHARED_VARIANCE) * self._rng.gauss()
        return [shared + math.sqrt(1 - SHARED_VARIANCE) * self._rng.gauss() for _ in range(count)]

    def _record_call(self, prompt_step_count, output_tokens):
        self.call_count += 1
        self.input_tokens += PROMPT_TOKENS + prompt_step_count * INPUT_TOKENS_PER_STEP
        self.output_tokens += output_tokens


def _clip_score(value):
    return min(max(value, 0.0), 1.0)


def run_example_schedule(simulator):
    """Run VCU-Bridge's example configuration: five iterations, each on the five leaves with the highest UCB.

    Calls are counted as if no surplus attempt were ever in flight, which is its cheapest case.
    Returns the last step of each chain.
    """
    visit_counts = {ROOT: 0}
    rewards = {ROOT: 0.0}
    children = {ROOT: []}

    def get_level(step):
        return len(simulator.get_chain(step))

    def compute_ucb(step):
        if not visit_counts[step]:
            return math.inf
        bonus = 2 * math.sqrt(math.log(visit_counts[simulator.parents[step]]) / visit_counts[step])
        return rewards[step] / visit_counts[step] + bonus

    for _ in range(5):
        leaves = [step for step in children if not children[step] and get_level(step) < DEPTH]
        for parent in sorted(leaves, key=compute_ucb, reverse=True)[:5]:
            quota = CHILD_QUOTAS[get_level(parent)]
            prompt_step_count = 0 if parent == ROOT else 1
            for _ in range(3 * quota):
                (step,) = simulator.generate_steps(parent, 1, prompt_step_count)
                (score,) = simulator.judge_steps([step], prompt_step_count + 1)
                if score >= ACCEPTANCE_THRESHOLD:
                    children[parent].append(step)
                    children[step] = []
                    visit_counts[step] = 1
                    rewards[step] = score
                    for node in (ROOT, *simulator.get_chain(step)):
                        visit_counts[node] += 1
                        rewards[node] += score
                if len(children[parent]) == quota:
                    break
    return [step for step in children if get_level(step) == DEPTH]


def run_best_of_n(simulator, budget, generator_batch_size=1, judge_batch_size=1):
    """Level by level, generate N candidates per required step and keep the best, with the largest N within `budget`.

    Returns the last step of each chain, or an empty list if N would be below 1.
    """
    # plan[level][index] is the number of generator calls for one parent.
    plan = [
        [math.ceil(CHILD_QUOTAS[level] / generator_batch_size)] * math.prod(CHILD_QUOTAS[:level])
        for level in range(DEPTH)
    ]

    def count_calls():
        return sum(sum(counts) + math.ceil(sum(counts) * generator_batch_size / judge_batch_size) for counts in plan)

    def compute_calls_per_child(position):
        level, index = position
        return plan[level][index] / CHILD_QUOTAS[level]

    if count_calls() > budget:
        return []
    positions = [(level, index) for level in range(DEPTH) for index in range(len(plan[level]))]
    while positions:
        level, index = min(positions, key=compute_calls_per_child)
        plan[level][index] += 1
        if count_calls() > budget:
            plan[level][index] -= 1
            positions.remove((level, index))
    parents = [ROOT]
    for level, call_counts in enumerate(plan):
        sibling_groups = [
            [step for _ in range(call_count) for step in simulator.generate_steps(parent, generator_batch_size, level)]
            for parent, call_count in zip(parents, call_counts, strict=True)
        ]
        steps = [step for group in sibling_groups for step in group]
        scores = {}
        for batch in batched(steps, judge_batch_size, strict=False):
            prompt_step_count = len(batch) + level * len({simulator.parents[step] for step in batch})
            scores.update(zip(batch, simulator.judge_steps(batch, prompt_step_count), strict=True))
        parents = [step for group in sibling_groups for step in sorted(group, key=scores.get)[-CHILD_QUOTAS[level] :]]
    return parents
