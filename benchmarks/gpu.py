"""The engine on a GPU against the arithmetic limit, the release and batched `generate`, in bfloat16. No download.

    python benchmarks/gpu.py [WORKLOAD...] [--sides SIDE...] [--directory DIR] [--scale X] [--tiny]

The models have real shapes and random weights, and take 17, 19 and 4 GB on disk. Each side first runs a warm-up, which
includes loading, the self-check and compilation. Slower sides run fewer questions, so ratios compare rates, measured
until the last reply is stored. --tiny checks the script on a CPU; its ratios do not apply to a GPU.
"""

import gc
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from flops import FlopCounter, measure_peak_flops
from generate_baseline import GenerateBaseline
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
from synthetic_workloads import MAX_TOKENS, SyntheticWorkloads, make_reply_lengths

SIDES = ("current", "release", "generate")
GENERATE_BATCH_SIZES = (32, 64, 128)
REPLY_LENGTH_RANGE = (20, 2000)
# The release samples each token on the host, so a full batch would take minutes. In a small batch, the longest replies
# would decode almost alone and understate its rate, so its sampled run has only the questions up to this reply length.
RELEASE_MAX_SAMPLED_LENGTH = 128
TINY_SCALE = 0.02
IMAGE_INDEX_STRIDE = 1_000_000  # Each workload has a separate range of image indices.


@dataclass(frozen=True)
class WorkloadSpec:
    shape: str
    questions_per_image: int
    image_counts: dict[str, int]  # by side; a side that is absent does not run
    has_long_replies: bool = False
    sampling: dict = field(default_factory=dict)


def make_long_reply_spec(release_image_count=None, **sampling):
    image_counts = {"current": 512}
    if release_image_count:
        image_counts["release"] = release_image_count
    return WorkloadSpec("qwen2.5-vl-7b", 1, image_counts, has_long_replies=True, sampling=sampling)


# The release's image counts fill one of its batches on an 80 GB GPU, where it batches at all.
WARM_UP_IMAGE_COUNTS = {"current": 128, "release": 4}
WORKLOADS = {
    "three": WorkloadSpec("qwen2.5-vl-7b", 3, {"current": 900, "release": 106, "generate": 43}),
    "ten": WorkloadSpec("qwen2.5-vl-7b", 10, {"current": 450, "release": 64, "generate": 13}),
    "greedy": make_long_reply_spec(160),
    "sampled": make_long_reply_spec(120, temperature=1.0),
    "top_k": make_long_reply_spec(temperature=0.7, top_p=0.8, top_k=20),
    "top_p": make_long_reply_spec(temperature=1.0, top_p=0.95),
    "qwen3.5": WorkloadSpec("qwen3.5-9b", 3, {"current": 600, "release": 6}),
    "2b": WorkloadSpec("qwen3-vl-2b", 3, {"current": 1500, "release": 106}),
}


class GpuBenchmark:
    def __init__(self, arguments, scratch_directory):
        self._arguments = arguments
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._directory = (arguments.directory or scratch_directory).absolute()
        self._synthetic_workloads = SyntheticWorkloads(self._directory)
        self._sources = {"current": None}
        if "release" in arguments.sides:
            self._sources = resolve_sources(arguments.release, scratch_directory)
        self._scale = arguments.scale * (TINY_SCALE if arguments.tiny else 1)
        self._measurements = {name: {} for name in arguments.workloads}  # by workload, then by side
        self._utilizations = {}
        self._peak_flops = measure_peak_flops(self._device)
        self.errors = []

    def run_workloads(self):
        device_name = torch.cuda.get_device_name() if self._device == "cuda" else "CPU"
        print(f"{device_name}, torch {torch.__version__}: the peak rate is {self._peak_flops / 1e12:.4g} TFLOP/s.")
        print_timing_header()
        for shape in dict.fromkeys(WORKLOADS[name].shape for name in self._measurements):
            checkpoint_name = f"tiny-{shape}" if self._arguments.tiny else shape
            model_path = ensure_checkpoint(checkpoint_name, self._directory, self._device, torch.bfloat16)
            for side in SIDES:
                if side in self._arguments.sides:
                    self._run_side(shape, model_path, side)

    def _run_side(self, shape, model_path, side):
        """Run the shape's workloads on one side. A failure is recorded, so that the other sides still run."""
        shape_names = [name for name in self._measurements if WORKLOADS[name].shape == shape]
        names = [name for name in shape_names if side in WORKLOADS[name].image_counts]
        if not names:
            return
        # An engine sizes its cache from the free memory, so only one side may hold the GPU at a time.
        gc.collect()
        torch.cuda.empty_cache()
        try:
            if side == "generate":
                self._run_generate(model_path, names)
            else:
                self._run_worker(model_path, side, names)
        except RuntimeError as error:
            self.errors.append(f"{model_path.name}, {side}: {error}")

    def _run_worker(self, model_path, side, names):
        settings = {"model": model_path, "dtype": "bfloat16", "device": self._device}
        warm_up_indices = range(self._scale_count(WARM_UP_IMAGE_COUNTS[side]))
        with Worker(self._sources[side], settings) as worker:
            warm_up = worker.measure_run(self._synthetic_workloads.create_workload(warm_up_indices, 3))
            print_timing_row(f"warm-up of {model_path.name}", side, warm_up)
            flop_counter = FlopCounter(model_path) if side == "current" else None
            for name in names:
                measurement = worker.measure_run(self._create_workload(name, side), **WORKLOADS[name].sampling)
                self._measurements[name][side] = measurement
                print_timing_row(name, side, measurement)
                if flop_counter:
                    self._record_utilization(name, measurement, flop_counter)

    def _record_utilization(self, name, measurement, flop_counter):
        flops = flop_counter.count_cost(measurement.samples).flops
        limit_seconds = flops / self._peak_flops
        self._utilizations[name] = limit_seconds / measurement.reply_seconds
        description = f"{flops / len(measurement.samples) / 1e12:.3g} TFLOP per question"
        rate = f"{len(measurement.samples) / limit_seconds:.2f}"
        print_row(name, "limit", len(measurement.samples), f"{limit_seconds:.2f} s", "", rate, "", description)

    def _run_generate(self, model_path, names):
        """Run the prompts of another side at each batch size, and keep the fastest measurement."""
        baseline = GenerateBaseline(model_path, {}, torch.bfloat16, self._device)
        baseline.enable_tower_flash_attention()
        for name in names:
            if not self._measurements[name]:  # The other sides failed, so there are no prompts.
                continue
            spec = WORKLOADS[name]
            samples = next(iter(self._measurements[name].values())).samples
            samples = samples[: self._scale_count(spec.image_counts["generate"]) * spec.questions_per_image]
            baseline.measure_run(samples[:8], 2, batch_size=8)
            measurements = []
            for batch_size in GENERATE_BATCH_SIZES:
                full_batch_count = max(len(samples) // batch_size, 1)
                selected_samples = samples[: full_batch_count * batch_size]
                try:
                    measurement = baseline.measure_run(selected_samples, MAX_TOKENS, batch_size)
                except torch.OutOfMemoryError:
                    break
                measurements.append(measurement)
                print_timing_row(name, "generate", measurement)
            if measurements:
                self._measurements[name]["generate"] = max(measurements, key=lambda item: item.questions_per_second)

    def _scale_count(self, image_count):
        return max(round(image_count * self._scale), 2)

    def _create_workload(self, name, side):
        spec = WORKLOADS[name]
        first_index = (1 + list(WORKLOADS).index(name)) * IMAGE_INDEX_STRIDE
        image_indices = range(first_index, first_index + self._scale_count(spec.image_counts[side]))
        if not spec.has_long_replies:
            return self._synthetic_workloads.create_workload(image_indices, spec.questions_per_image)
        min_length, max_length = REPLY_LENGTH_RANGE
        lengths = make_reply_lengths(len(image_indices), min_length, 200 if self._arguments.tiny else max_length)
        lengths_by_index = dict(zip(image_indices, lengths, strict=True))
        if side == "release" and spec.sampling:
            image_indices = [index for index in image_indices if lengths_by_index[index] <= RELEASE_MAX_SAMPLED_LENGTH]
        lengths = [lengths_by_index[index] for index in image_indices]
        return self._synthetic_workloads.create_workload(image_indices, spec.questions_per_image, lengths)

    def print_ratios(self):
        ratio_columns = ("Against the release", "Against `generate`", "Time over greedy", "Same first token")
        print_header("Workload", "Questions/s", "Output tokens/s", "Utilization", *ratio_columns)
        greedy = self._measurements.get("greedy", {}).get("current")
        for name, measurements in self._measurements.items():
            current = measurements.get("current")
            if current is None:
                continue
            is_sampled = bool(WORKLOADS[name].sampling)
            baselines = {side: measurements[side] for side in SIDES[1:] if side in measurements}
            agreements = [f"{side} {format_agreement(current, baseline)}" for side, baseline in baselines.items()]
            print_row(
                name,
                f"{current.questions_per_second:.1f}",
                f"{current.output_tokens_per_second:,.0f}",
                f"{self._utilizations[name]:.1%}",
                format_speedup(current, baselines.get("release")),
                format_speedup(current, baselines.get("generate")),
                f"{current.reply_seconds / greedy.reply_seconds - 1:+.1%}" if is_sampled and greedy else "",
                "" if is_sampled else ", ".join(agreements),
            )


def format_speedup(current, baseline):
    return f"{current.output_tokens_per_second / baseline.output_tokens_per_second:.2f}×" if baseline else ""


def format_agreement(current, baseline):
    """Compare first words, which are single tokens. In bfloat16, rounding changes some where two logits are close."""
    pairs = pair_replies(current, baseline)
    return f"{sum(left.split()[:1] == right.split()[:1] for left, right in pairs)} of {len(pairs)}"


def parse_arguments():
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--directory", type=Path, help="keep the checkpoints and images here for later commands")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every image count")
    parser.add_argument("--compile", choices=("always", "never", "auto"), help="default: always, or never with --tiny")
    parser.add_argument("--tiny", action="store_true", help="use tiny models and few images")
    arguments = parser.parse_args()
    arguments.workloads = arguments.workloads or list(WORKLOADS)
    if unknown_names := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {min(unknown_names)}; choose from {', '.join(WORKLOADS)}")
    if set(arguments.sides) == {"generate"}:
        parser.error("--sides generate takes its prompts from another side; add current or release")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --tiny runs small models on the CPU")
    return arguments


def main():
    arguments = parse_arguments()
    os.environ["EYECHART_COMPILE"] = arguments.compile or ("never" if arguments.tiny else "always")
    with tempfile.TemporaryDirectory() as scratch_directory:
        benchmark = GpuBenchmark(arguments, Path(scratch_directory))
        benchmark.run_workloads()
    benchmark.print_ratios()
    if benchmark.errors:
        raise SystemExit("\n".join(benchmark.errors))


if __name__ == "__main__":
    main()
