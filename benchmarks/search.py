"""Compares the tree search with its baselines in a simulation: python benchmarks/search.py [--seeds N] [--first N]

Seeds below 1000 were used to tune the search. The default seeds start at 1000.
"""

import argparse
import hashlib
import json
import re
from functools import partial
from statistics import fmean, stdev
from typing import NamedTuple

from search_simulator import (
    MAX_GENERATOR_BATCH,
    MAX_JUDGE_BATCH,
    ROOT,
    SearchSimulator,
    SimulationConfig,
    run_best_of_n,
    run_example_schedule,
)

from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.search import search_tree
from eyechart.synthesis.structured_requests import SearchContext
from eyechart.synthesis.tree import Tree, select_chains
from eyechart.types import Reply


class DeterministicJudgeSimulator(SearchSimulator):
    """The judge repeats its first score of a step, so a review is a wasted call."""

    def __init__(self, config, seed):
        super().__init__(config, seed)
        self._first_scores = {}

    def judge_steps(self, steps, prompt_step_count):
        scores = super().judge_steps(steps, prompt_step_count)
        return [self._first_scores.setdefault(step, score) for step, score in zip(steps, scores, strict=True)]


SIMULATORS = {
    "noise 0.05": partial(SearchSimulator, SimulationConfig(0.05)),
    "noise 0.1": partial(SearchSimulator, SimulationConfig(0.1)),
    "noise 0.2": partial(SearchSimulator, SimulationConfig(0.2)),
    "noise 0.1, inheritance 0.2": partial(SearchSimulator, SimulationConfig(0.1, inheritance=0.2)),
    "noise 0.1, inheritance 0.8": partial(SearchSimulator, SimulationConfig(0.1, inheritance=0.8)),
    "noise 0.1, batch penalty 0.01": partial(SearchSimulator, SimulationConfig(0.1, batch_penalty=0.01)),
    "noise 0.1, deterministic judge": partial(DeterministicJudgeSimulator, SimulationConfig(0.1)),
}


def run_tree_search(simulator, budget, **settings):
    """Run eyechart's search with simulated replies, and return the last step of each selected chain."""
    tree = Tree(image_path="", digest="")
    config = SearchConfig.from_keywords({"budget": budget, **settings})
    rounds = search_tree(SearchContext(tree, config))
    replies = None
    try:
        while True:
            role, requests = rounds.send(replies)
            replies = [simulate_reply(simulator, role, request) for request in requests]
    except StopIteration:
        return [int(chain[-1].question.split()[0].removeprefix("#")) for chain in select_chains(tree, config)]


def simulate_reply(simulator, role, request):
    prompt_step_count = request.text.count("Q: #")
    if role == "generator":
        chain = re.findall(r"Step \d+\. Q: #(\d+)", request.text)
        count = len(json.loads(request.decoding.schema)["properties"])
        steps = simulator.generate_steps(int(chain[-1]) if chain else ROOT, count, prompt_step_count)
        entries = [{"question": f"#{step} {hashlib.md5(b'%d' % step).hexdigest()}", "answer": "x"} for step in steps]
    else:
        steps = [int(step) for step in re.findall(r"Candidate \d+\. Q: #(\d+)", request.text)]
        # One noisy score is divided among three integers, so that three criteria are not three independent samples.
        totals = [round(30 * score) for score in simulator.judge_steps(steps, prompt_step_count)]
        entries = [
            {"grounding": total // 3, "support": (total + 1) // 3, "difficulty": (total + 2) // 3} for total in totals
        ]
    return Reply(json.dumps(dict(enumerate(entries, 1))))


class SimulationMetrics(NamedTuple):
    """Means over the seeds."""

    quality: float  # the true quality of the chains; 0 for a seed without chains
    chain_count: float
    call_count: float
    input_tokens: float
    output_tokens: float
    half_width: float  # of the quality's 95% interval


def measure_method(method, make_simulator, seeds, **settings):
    rows = []
    for simulator in map(make_simulator, seeds):
        qualities = simulator.compute_chain_qualities(method(simulator, **settings))
        usage = (simulator.call_count, simulator.input_tokens, simulator.output_tokens)
        rows.append((fmean(qualities or [0]), len(qualities), *usage))
    columns = list(zip(*rows, strict=True))
    return SimulationMetrics(*map(fmean, columns), half_width=1.96 * stdev(columns[0]) / len(rows) ** 0.5)


def compare_methods(make_simulator, seeds):
    """Yield each method's name and metrics. The budget is the mean call count of the example schedule."""
    baseline = measure_method(run_example_schedule, make_simulator, seeds)
    yield "example schedule", baseline
    budget = int(baseline.call_count)
    batch_sizes = {"generator_batch_size": MAX_GENERATOR_BATCH, "judge_batch_size": MAX_JUDGE_BATCH}
    for name, method, settings in (
        ("best-of-N", run_best_of_n, {}),
        ("best-of-N, batched", run_best_of_n, batch_sizes),
        ("eyechart", run_tree_search, {}),
        ("eyechart, no reviews", run_tree_search, {"review_share": 0}),
        ("eyechart, one step per call", run_tree_search, {"siblings": 1, "judge_together": 1}),
        ("best-of-N, batched, half the calls", run_best_of_n, {"budget": budget // 2, **batch_sizes}),
        ("eyechart, half the calls", run_tree_search, {"budget": budget // 2}),
    ):
        yield name, measure_method(method, make_simulator, seeds, **{"budget": budget} | settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    print(f"{'Simulation':<38}true quality chains  calls  tokens in tokens out")
    for title, make_simulator in SIMULATORS.items():
        print(title)
        for name, metrics in compare_methods(make_simulator, seeds):
            quality = f"{metrics.quality:.3f} ±{metrics.half_width:.3f}"
            counts = f"{metrics.chain_count:6.2f} {metrics.call_count:6.1f}"
            tokens = f"{metrics.input_tokens:10,.0f} {metrics.output_tokens:10,.0f}"
            print(f"  {name:<36}{quality} {counts} {tokens}", flush=True)


if __name__ == "__main__":
    main()
