"""Time `compare` and `report` on runs of a million questions, relative to summarizing one run.

python benchmarks/report_scale.py [QUESTION_COUNT]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

import eyechart
from eyechart.dataframes import to_frame
from eyechart.files import compute_file_digest
from eyechart.runner.summary import summarize_answers
from eyechart.types import Answer

IMAGE_PATH = Path(eyechart.__file__).parent / "demo_data" / "coffee.jpg"
IMAGE_COUNT = 2000


def make_answers(directory: Path, question_count: int, accuracy: float, seed: int) -> pl.DataFrame:
    """Return answers with 4 questions per image, 1,000 classes and 5 datasets."""
    template = Answer(id="", prompt="", kind="choice", gold="A", options=("rose", "iris", "lily", "aster"))
    numbers = pl.DataFrame(
        {"n": np.arange(question_count), "is_correct": np.random.default_rng(seed).random(question_count) < accuracy}
    )
    image = pl.col("n") // 4
    prediction = pl.when("is_correct").then(pl.lit("A")).otherwise(pl.lit("B"))
    rows = to_frame([template], Answer).join(numbers, how="cross")
    return rows.with_columns(
        id=pl.format("q{}", "n"),
        images=pl.concat_list(pl.format(f"{directory}/{{}}.jpg", image % IMAGE_COUNT)),
        image_digests=pl.lit([compute_file_digest(directory / "0.jpg")]),
        prompt=pl.format("Which flower is number {}?\nA. rose\nB. iris\nC. lily\nD. aster\nGive a letter.", "n"),
        cluster=pl.format("image {}", image),
        tags=pl.format('{{"class":"class {}","dataset":"set {}"}}', image % 1000, image % 5),
        reply=prediction,
        prediction=prediction,
        score=pl.col("is_correct").cast(pl.Float64),
        status=pl.when("is_correct").then(pl.lit("correct")).otherwise(pl.lit("wrong")),
    ).drop("n", "is_correct")


def time_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main(question_count: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        Image.open(IMAGE_PATH).resize((640, 480)).save(directory / "0.jpg")
        for index in range(1, IMAGE_COUNT):
            (directory / f"{index}.jpg").symlink_to("0.jpg")
        first, second = (
            make_answers(directory, question_count, 0.7, 0),
            make_answers(directory, question_count, 0.71, 1),
        )
        summary, baseline_seconds = time_call(lambda: summarize_answers(first, "first"))
        runs = [eyechart.Result(summary, first), eyechart.Result(summarize_answers(second, "second"), second)]
        print(f"summarize one run: {baseline_seconds:.1f} s")
        _, seconds = time_call(lambda: eyechart.compare(runs).to_dict())
        print(f"compare two: {seconds:.1f} s, {seconds / baseline_seconds:.1f}x baseline")
        for count in (1, 2):
            report, seconds = time_call(lambda count=count: eyechart.report(runs[:count], out=directory))
            size = report.path.stat().st_size / 1e6
            print(f"report on {count}: {seconds:.1f} s, {seconds / baseline_seconds:.1f}x baseline; {size:.1f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
