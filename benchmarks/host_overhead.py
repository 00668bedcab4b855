"""The host work that limits a fast GPU, measured on a CPU with a GPU's batch limits, against the release.

    python benchmarks/host_overhead.py [PART...] [--sides SIDE...] [--images N]

counts     operator calls, padding and device-to-host transfers of the narrow model, greedy and sampled
sampling   the narrow model's time, sampled against greedy
qwen3.5    the time of a tiny model with recurrent layers

Each run has 3 questions per image and 16 new tokens. The narrow model has Qwen2.5-VL-7B's depths, vocabulary and image
tokens at a width of 32, so its counts hold at any width. The counts cover the model's thread, not the image loaders.
A step is a forward pass of the language model. Excess tokens are padding, or prefixes that were computed again.
"""

import os
import tempfile
from pathlib import Path

import torch
from flops import FlopCounter
from harness import (
    Worker,
    create_parser,
    pair_replies,
    print_header,
    print_row,
    print_timing_header,
    print_timing_row,
    resolve_sources,
)
from model_shapes import ensure_checkpoint
from synthetic_workloads import SyntheticWorkloads

SIDES = ("current", "release")
QUESTIONS_PER_IMAGE = 3
WARM_UP_IMAGE_COUNT = 2
TEMPERATURES = {"greedy": 0.0, "sampled": 1.0}


def measure_sides(model_path, sources, image_count, methods, count_operations=False):
    """Return the measurements by side and decoding method, each on images that are new to its worker."""
    workloads = SyntheticWorkloads(model_path.parent)
    measurements = {}
    print_timing_header()
    for side, source_directory in sources.items():
        with Worker(source_directory, {"model": model_path, "device": "cpu"}, gpu_batch_limits=True) as worker:
            warm_up = worker.measure_run(workloads.create_workload(range(WARM_UP_IMAGE_COUNT), QUESTIONS_PER_IMAGE))
            print_timing_row(f"warm-up of {model_path.name}", side, warm_up)
            for method_index, method in enumerate(methods):
                first_index = WARM_UP_IMAGE_COUNT + method_index * image_count
                workload = workloads.create_workload(range(first_index, first_index + image_count), QUESTIONS_PER_IMAGE)
                measurement = worker.measure_run(
                    workload, temperature=TEMPERATURES[method], count_operations=count_operations
                )
                measurements[side, method] = measurement
                print_timing_row(f"{method}, slowed by counting" if count_operations else method, side, measurement)
    return measurements


def report_counts(model_path, sources, image_count):
    measurements = measure_sides(model_path, sources, image_count, TEMPERATURES, count_operations=True)
    flop_counter = FlopCounter(model_path)
    columns = ("Operator calls per image", "Distinct tokens", "Excess tokens", "Steps", "Transfers per step")
    print_header("Side", "Decoding", *columns)
    for (side, method), measurement in measurements.items():
        counts = measurement.operation_counts
        distinct_token_count = flop_counter.count_cost(measurement.samples).token_count
        print_row(
            side,
            method,
            f"{counts['operator_calls'] / image_count:,.0f}",
            f"{distinct_token_count:,}",
            f"{counts['computed_tokens'] - distinct_token_count:,}",
            counts["steps"],
            f"{counts['transfers'] / counts['steps']:.2f}",
        )


def report_sampling_time(model_path, sources, image_count):
    measurements = measure_sides(model_path, sources, image_count, TEMPERATURES)
    print_header("Side", "Greedy", "Sampled", "Ratio")
    for side in sources:
        greedy_seconds, sampled_seconds = (measurements[side, method].reply_seconds for method in TEMPERATURES)
        ratio = sampled_seconds / greedy_seconds
        print_row(side, f"{greedy_seconds:.2f} s", f"{sampled_seconds:.2f} s", f"{ratio:.2f}×")


def report_speedup(model_path, sources, image_count):
    measurements = measure_sides(model_path, sources, image_count, ["greedy"])
    if len(sources) < len(SIDES):
        return
    current, release = (measurements[side, "greedy"] for side in SIDES)
    pairs = pair_replies(current, release)
    print_header("Model", "Against the release", "Total time", "Same replies")
    print_row(
        model_path.name,
        f"{release.reply_seconds / current.reply_seconds:.2f}×",
        f"{release.total_seconds / current.total_seconds:.2f}×",
        f"{sum(left == right for left, right in pairs)} of {len(pairs)}",
    )


PARTS = {
    "counts": ("narrow", report_counts),
    "sampling": ("narrow", report_sampling_time),
    "qwen3.5": ("tiny-qwen3.5-9b", report_speedup),
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), metavar="PART", help="default: all")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--images", type=int, default=96)
    arguments = parser.parse_args()
    os.environ["EYECHART_COMPILE"] = "never"  # Compiled graphs would hide their operator calls.
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        all_sources = resolve_sources(arguments.release, scratch_directory)
        sources = {side: all_sources[side] for side in arguments.sides}
        for part in arguments.parts or PARTS:
            shape, report_part = PARTS[part]
            report_part(ensure_checkpoint(shape, scratch_directory, "cpu", torch.float32), sources, arguments.images)


if __name__ == "__main__":
    main()
