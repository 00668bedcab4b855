"""The ratio of a local model's run time with `--circular` to its run time without.

    python benchmarks/circular.py QUESTIONS --images DIR

Each run has a separate process and an empty reply store, and follows a warm-up that loads and checks the model.
"""

import argparse
import tempfile
from pathlib import Path

from harness import NO_TILING, SMOLVLM, Worker, Workload, print_timing_header, print_timing_row
from synthetic_workloads import MAX_TOKENS, SyntheticWorkloads


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--images")
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--limit", type=int, default=24)
    arguments = parser.parse_args()
    settings = {"images": arguments.images, "limit": arguments.limit, "max_tokens": MAX_TOKENS}
    workload = Workload(arguments.questions, settings)
    total_seconds = {}
    print_timing_header()
    with tempfile.TemporaryDirectory() as scratch_directory:
        warm_up = SyntheticWorkloads(Path(scratch_directory)).create_workload([0], 2)
        for side, is_circular in (("original", False), ("--circular", True)):
            with Worker(None, {"model": arguments.model, "processor": NO_TILING}) as worker:
                print_timing_row("warm-up", side, worker.measure_run(warm_up))
                measurement = worker.measure_run(workload, circular=is_circular)
            print_timing_row(arguments.questions.name, side, measurement)
            total_seconds[side] = measurement.total_seconds
    ratio = total_seconds["--circular"] / total_seconds["original"]
    print(f"\nThe run takes {ratio:.2f}× as long with --circular.")


if __name__ == "__main__":
    main()
