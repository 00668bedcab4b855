"""The sample size that `--margin` needs, and how often its interval covers the full run's score.

    python benchmarks/margin.py

The answers are simulated: 4 questions per image, with a correlation of 0.3 within an image. Each trial applies
`EarlyStoppingRule` to a new permutation of the images.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_answers import run_margin_trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("accuracies", nargs="*", type=float, default=[50, 75, 90, 97, 99, 99.8], help="in percent")
    parser.add_argument("--questions", type=int, default=1_000_000)
    parser.add_argument("--margin", type=float, default=1)
    parser.add_argument("--trials", type=int, default=2000)
    arguments = parser.parse_args()
    print("accuracy  questions sampled (mean, max)  reduction factor (mean, min)  coverage ± standard error")
    for accuracy in arguments.accuracies:
        trials = run_margin_trials(
            accuracy / 100,
            image_count=arguments.questions // 4,
            margin=arguments.margin,
            trial_count=arguments.trials,
            seed=round(1000 * accuracy),
        )
        sample_sizes, is_covered = np.array(list(trials)).T
        mean_size, max_size = sample_sizes.mean(), sample_sizes.max()
        reduction = f"{arguments.questions / mean_size:20.1f} {arguments.questions / max_size:7.1f}"
        coverage = f"{100 * is_covered.mean():.1f} ± {100 * is_covered.std() / arguments.trials**0.5:.1f}"
        print(f"{accuracy:8g}  {mean_size:20,.0f} {max_size:8,}  {reduction}  {coverage}", flush=True)


if __name__ == "__main__":
    main()
