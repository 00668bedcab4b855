"""SmolVLM-256M in float32 on the CPU, against the arithmetic limit, the release and transformers' `generate`.

    python benchmarks/engine.py [WORKLOAD...] [--sides SIDE...] [--repeats N] [--seed N] [--scale X]

All sides get the same pixels and prompts. `generate` runs one question at a time, on the same linear kernels as
eyechart. Each repeat uses new images, reverses the order of the two engines and measures the peak rate again, since a
machine's speed can drift. The summary gives medians over the repeats, of the time until the last reply is stored.
"""

import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from flops import FlopCounter, measure_peak_flops
from flower_workloads import DESCRIPTIONS, FlowerWorkloads
from generate_baseline import GenerateBaseline
from harness import (
    NO_TILING,
    SMOLVLM,
    Measurement,
    Worker,
    create_parser,
    pair_replies,
    print_header,
    print_row,
    print_timing_header,
    print_timing_row,
    resolve_sources,
)
from synthetic_workloads import SyntheticWorkloads

from eyechart.models.local.onednn import pack_linears

BASELINE_SIDES = ("release", "generate")
DEFAULT_WORKLOADS = ("one", "three", "ten", "text_first")


@dataclass(frozen=True)
class Repeat:
    measurements: dict[str, Measurement]  # by side
    flops: int
    peak_flops: float

    def compute_utilization(self, side):
        return self.flops / self.measurements[side].reply_seconds / self.peak_flops

    def compute_speedup(self, side):
        return self.measurements[side].reply_seconds / self.measurements["current"].reply_seconds


def measure_sides(name, workload, workers, baseline):
    measurements = {}
    for side, worker in workers:
        measurements[side] = worker.measure_run(workload)
        print_timing_row(name, side, measurements[side])
    if baseline:
        measurements["generate"] = baseline.measure_run(
            measurements["current"].samples, workload.settings["max_tokens"]
        )
        print_timing_row(name, "generate", measurements["generate"])
    return measurements


def format_comparison(repeats, side):
    """Return the cells for the speedup over `side`, its utilization, and the number of equal replies."""
    speedups = [repeat.compute_speedup(side) for repeat in repeats]
    speedup_text = f"{statistics.median(speedups):.2f}×"
    if len(repeats) > 1:
        speedup_text += f" ({min(speedups):.2f} to {max(speedups):.2f})"
    pairs = []
    for repeat in repeats:
        pairs += pair_replies(repeat.measurements["current"], repeat.measurements[side])
    equal_count = sum(left == right for left, right in pairs)
    return speedup_text, format_utilization(repeats, side), f"{equal_count} of {len(pairs)}"


def format_utilization(repeats, side):
    return f"{statistics.median(repeat.compute_utilization(side) for repeat in repeats):.0%}"


def print_summary(repeats_by_workload, sides):
    columns = [column for side in sides for column in (f"Against {side}", f"Utilization of {side}", "Same replies")]
    print_header("Workload", "Questions/s", "Peak GFLOP/s", "Utilization", *columns)
    for name, repeats in repeats_by_workload.items():
        rate = statistics.median(repeat.measurements["current"].questions_per_second for repeat in repeats)
        peak_flops = statistics.median(repeat.peak_flops for repeat in repeats)
        cells = [cell for side in sides for cell in format_comparison(repeats, side)]
        utilization = format_utilization(repeats, "current")
        print_row(DESCRIPTIONS[name], f"{rate:.2f}", f"{peak_flops / 1e9:.0f}", utilization, *cells)


def parse_arguments():
    parser = create_parser(__doc__)
    workload_help = f"{', '.join(DESCRIPTIONS)} (default: {', '.join(DEFAULT_WORKLOADS)})"
    parser.add_argument("workloads", nargs="*", choices=list(DESCRIPTIONS), metavar="WORKLOAD", help=workload_help)
    parser.add_argument("--sides", nargs="*", choices=BASELINE_SIDES, default=BASELINE_SIDES, help="the baselines")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    arguments = parser.parse_args()
    arguments.workloads = arguments.workloads or DEFAULT_WORKLOADS
    if "tiling" in arguments.workloads and len(arguments.workloads) > 1:
        parser.error("tiling needs other processor settings, so run it alone")
    return arguments


def main():
    arguments = parse_arguments()
    processor_settings = {} if "tiling" in arguments.workloads else NO_TILING
    settings = {"model": SMOLVLM, "processor": processor_settings, "device": "cpu", "dtype": "float32"}
    flop_counter = FlopCounter(SMOLVLM, processor_settings)
    baseline = None
    if "generate" in arguments.sides:
        baseline = GenerateBaseline(SMOLVLM, processor_settings)
        pack_linears(baseline.model)
    repeats_by_workload = {name: [] for name in arguments.workloads}
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workloads = FlowerWorkloads(scratch_directory, arguments.seed, arguments.scale)
        workers = []
        for side, source_directory in resolve_sources(arguments.release, scratch_directory).items():
            if side == "current" or side in arguments.sides:
                workers.append((side, stack.enter_context(Worker(source_directory, settings))))
        print_timing_header()
        measure_sides("warm-up", SyntheticWorkloads(scratch_directory).create_workload([0], 2), workers, baseline)
        for _ in range(arguments.repeats):
            for name, repeats in repeats_by_workload.items():
                peak_flops = measure_peak_flops("cpu")
                measurements = measure_sides(name, workloads.create_workload(name), workers, baseline)
                flops = flop_counter.count_cost(measurements["current"].samples).flops
                repeats.append(Repeat(measurements, flops, peak_flops))
            workers.reverse()
    print_summary(repeats_by_workload, arguments.sides)


if __name__ == "__main__":
    main()
