"""Runs for comparison and report tests: real runs of scripted models, and synthetic results built in memory."""

import json
import re

import numpy as np
import polars as pl
from published_fixtures import ScriptedModel, write_image

import eyechart
from eyechart.dataframes import to_frame
from eyechart.runner.summary import summarize_answers
from eyechart.types import Answer


def write_quiz(directory, numbers=range(40), transform_row=lambda number, row: row):
    """Write a multiple-choice question for each of `numbers`, with a separate image and the gold `right <number>`."""
    lines = []
    for number in numbers:
        write_image(directory / "photos" / f"{number}.png")
        options = ["left", "up", "down"]
        options.insert(number % 4, f"right {number}")
        row = {
            "id": f"q{number}",
            "images": [f"photos/{number}.png"],
            "question": f"Number {number}?",
            "options": options,
            "answer": "ABCD"[number % 4],
            "tags": {"parity": "odd" if number % 2 else "even"},
        }
        lines.append(json.dumps(transform_row(number, row)) + "\n")
    path = directory / "quiz.jsonl"
    path.write_text("".join(lines), encoding="utf-8")
    return path


def get_question_number(request):
    return int(re.search(r"Number (\d+)", request.text)[1])


def run_quiz(quiz_path, name, correct_numbers, failed_numbers=(), **settings):
    """Run a scripted model on a file from `write_quiz`, and return the run directory, `name`.

    The model answers the questions in `correct_numbers` correctly if the request has an image, and returns an error
    for the question numbers in `failed_numbers`.
    """

    def make_reply(request):
        number = get_question_number(request)
        if number in failed_numbers:
            return eyechart.Reply(error=f"cannot open {request.images[0].path}")
        option_text = "right" if number in correct_numbers and request.images else "left"
        return re.search(rf"([A-D])\. {option_text}", request.text)[1]

    return eyechart.run(quiz_path, model=ScriptedModel(make_reply, name), out=name, **settings).folder


def make_synthetic_result(model, is_correct, summary=None, **columns):
    """Return a Result with a yes/no answer for each Boolean in `is_correct`.

    `columns` replace the answers' columns. Expressions may use `n`, the row index, and `right`, its `is_correct`.
    """
    template = to_frame([Answer(id="", prompt="", kind="yesno", gold="yes", reply="yes", prediction="yes")], Answer)
    outcomes = pl.DataFrame({"n": np.arange(len(is_correct)), "right": np.asarray(is_correct, bool)})
    default_columns = {
        "id": pl.format("q{}", "n"),
        "prompt": pl.format("Is {} so?", "n"),
        "cluster": pl.format("c{}", "n"),
        "status": pl.when("right").then(pl.lit("correct")).otherwise(pl.lit("wrong")),
        "score": pl.col("right").cast(pl.Float64),
    }
    answers = template.join(outcomes, how="cross").with_columns(**default_columns | columns).drop(outcomes.columns)
    return eyechart.Result(summary or summarize_answers(answers, model), answers)
