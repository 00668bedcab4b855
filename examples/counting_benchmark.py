"""A benchmark with partial credit, in one file.

eyechart run counts.csv --benchmark counting_benchmark:COUNTING --model NAME --margin 0.5 --blind
"""

import re

from eyechart import Answer, Benchmark, Metric, Question, Score


def convert_row(row: dict) -> Question:
    """Each row has the columns `image`, `object` and `count`."""
    prompt = f"How many {row['object']} are there? Reply with a number."
    return Question(id=row["image"], images=(row["image"],), prompt=prompt, kind="short", gold=str(row["count"]))


def score_count(answer: Answer) -> Score:
    """Give the ratio of the smaller count to the larger one."""
    match = re.search(r"\d{1,9}", answer.reply)
    if match is None:
        return Score(0, is_unreadable=True)
    smaller, larger = sorted([int(match[0]), int(answer.gold)])
    return Score(smaller / larger if larger else 1, prediction=match[0], explanation=f"Off by {larger - smaller}.")


COUNTING = Benchmark(
    name="counting",
    title="Object counting",
    convert_row=convert_row,
    scorer=score_count,
    primary_metric=Metric("closeness", value_range=(0, 10)),
    default_settings={"max_tokens": 16},
)
