"""The default scorer against the official verdicts on recorded replies of real models, and its speed.

    python benchmarks/recorded_replies.py DIRECTORY [--files blink mathvista] [--half development] [--release DIR]

DIRECTORY has one JSONL file for each benchmark and model, with the keys `id`, `question`, `options`, `gold`, `reply`
and `official_correct` or `official_score`. The CRC-32 of a row's id puts it in the development or the held-out half.
`+` counts the rows that score higher here than officially, and `-` those that score lower. BLINK is the mean over its
tasks. disagreements.jsonl has model-labelled rows: where `at_fault` is `product` the official verdict is right, and
where it is `official` it is wrong.
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

Row = dict[str, Any]
HALVES = ("development", "held-out")
YES_NO_FILES = ("mme-", "pope-", "hallusionbench-")
INLINE_OPTION = re.compile(r"(?:Options: |, )[A-F]: |\n\([A-F]\) ")
LONG_REPLY_SENTENCE = "The bar for {0} shows {1} + 3 = {2} units, so it is not the otter or option B. "


def create_answer(row: Row, file_name: str) -> Any:
    """Return the Answer of the imported source tree for a recorded `row`."""
    try:
        from eyechart.types import Answer
    except ImportError:
        from eyechart.records import Answer

    prompt = row.get("question") or ""
    gold = row["gold"]
    options = row.get("options") or []
    if options:
        labeled_options = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
        prompt = "\n".join([prompt, *labeled_options])
    elif file_name.startswith("mmstar-"):
        options = INLINE_OPTION.split(prompt)[1:]
        options += [""] * (4 - len(options))
    elif file_name.startswith("blink-"):
        options = [""] * 4
    if isinstance(gold, str) and file_name.startswith("mmmu-") and gold.startswith("['"):
        gold = ast.literal_eval(gold)
    golds = [str(value) for value in gold] if isinstance(gold, list) else [str(gold)]
    kind = "choice" if options else "short"
    if file_name.startswith(YES_NO_FILES):
        kind = "yesno"
        golds = [golds[0].lower()]
    elif options and file_name.startswith("mathvista-"):
        golds = [ascii_uppercase[options.index(gold)]]
    return Answer(
        id=str(row["id"]),
        prompt=prompt,
        kind=kind,
        gold=golds[0],
        accepted=tuple(golds[1:]),
        options=tuple(map(str, options)),
        reply=row["reply"] or "",
    )


def score_answers(answers: Sequence[Any], names: Sequence[str] = ()) -> list[tuple[float, bool]]:
    """Return each answer's score and whether it is unreadable. `names` are the benchmark's known names."""
    try:
        from eyechart.scoring.scorers.default import DefaultScorer
    except ImportError:
        from eyechart.scoring.grading import Grader

        graded_answers = map(Grader({"": names} if names else {}).grade, answers)
        return [(float(answer.status == "correct"), answer.status == "unreadable") for answer in graded_answers]
    from eyechart.scoring.extraction import Vocabulary
    from eyechart.scoring.scorers.base import ScoringContext

    scores = DefaultScorer().score_answers(answers, ScoringContext({"": Vocabulary(names)} if names else {}))
    return [(score.value or 0.0, score.is_unreadable) for score in scores]


def read_rows(path: Path, half: str) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return [row for row in rows if HALVES[zlib.crc32(str(row["id"]).encode()) % 2] == half]


def get_official_score(row: Row) -> float:
    return float(row.get("official_correct", row.get("official_score", "nan")))


def compute_task_mean(rows: Sequence[Row], values: Sequence[float]) -> float:
    values_by_task = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        values_by_task[row.get("sub_task")].append(value)
    return 100 * fmean(map(fmean, values_by_task.values()))


def print_file_scores(paths: Sequence[Path], halves: Sequence[str]) -> None:
    print(f"{'file':34}{'half':12}{'rows':>6}{'ours':>8}{'official':>9}{'+':>5}{'-':>5}{'unreadable':>11}")
    for path in paths:
        for half in halves:
            rows = read_rows(path, half)
            values, unreadable = zip(*score_answers([create_answer(row, path.stem) for row in rows]), strict=True)
            official_values = [get_official_score(row) for row in rows]
            differences = [value - official for value, official in zip(values, official_values, strict=True)]
            print(
                f"{path.stem:34}{half:12}{len(rows):6}{compute_task_mean(rows, values):8.2f}"
                f"{compute_task_mean(rows, official_values):9.2f}{sum(value > 0.01 for value in differences):5}"
                f"{sum(value < -0.01 for value in differences):5}{sum(unreadable):11}",
                flush=True,
            )


def print_disagreements(path: Path, halves: Sequence[str]) -> None:
    print(f"\n{'at fault':12}{'kind':8}{'half':12}{'rows':>6}{'as official':>13}{'credited here only':>20}")
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for half in halves:
        rows = read_rows(path, half)
        answers = [create_answer(row, row["file"]) for row in rows]
        for row, answer, (value, _) in zip(rows, answers, score_answers(answers), strict=True):
            is_credited = value >= 0.5
            is_officially_credited = get_official_score(row) >= 0.5
            counts[row["at_fault"].partition(":")[0], answer.kind, half].update(
                rows=1, equal=is_credited == is_officially_credited, credited=is_credited > is_officially_credited
            )
    for (at_fault, kind, half), count in sorted(counts.items()):
        print(f"{at_fault:12}{kind:8}{half:12}{count['rows']:6}{count['equal']:13}{count['credited']:20}")


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def print_timings(reply_count: int = 200_000) -> None:
    names = [f"{first}{second}ish warbler" for first in "bcdfghklmn" for second in "aeiou"]
    terse_rows: dict[str, Callable[[int], Row]] = {
        "choice": lambda index: {"gold": "A", "options": names[:4], "reply": "ABCD"[index % 4]},
        "pope-yes-no": lambda index: {"gold": "yes", "reply": ("Yes", "No")[index % 2]},
        "name": lambda index: {"gold": names[index % 50], "reply": names[index % 50 if index % 2 else index % 49]},
        "number": lambda index: {"gold": str(index), "reply": str(index + index % 2)},
    }
    print("\nprocess time for a terse reply")
    for name, create_row in terse_rows.items():
        rows = ({"id": index, "question": "What is shown?", **create_row(index)} for index in range(reply_count))
        answers = [create_answer(row, name) for row in rows]
        seconds = measure_seconds(partial(score_answers, answers, names))
        print(f"{name:12}{1e6 * seconds / reply_count:8.2f} µs")
    print("\nprocess time for a reply of 10 kB, 100 kB and 1 MB")
    text = "".join(LONG_REPLY_SENTENCE.format(names[index % 50], index, index + 3) for index in range(12_000))
    for name, create_row in terse_rows.items():
        rows = ({"id": 0, "question": "What is shown?", **create_row(0), "reply": text[: 10**n]} for n in (4, 5, 6))
        timings = [measure_seconds(partial(score_answers, [create_answer(row, name)], names)) for row in rows]
        print(f"{name:12}" + "".join(f"{seconds:8.3f} s" for seconds in timings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--files", nargs="*", default=[""], help="prefixes of the file names; by default all")
    parser.add_argument("--half", choices=HALVES, help="by default both")
    parser.add_argument("--no-timings", action="store_true")
    parser.add_argument("--release", type=Path, help="another source tree, measured afterwards in a subprocess")
    arguments = parser.parse_args()
    halves = [arguments.half] if arguments.half else HALVES
    disagreements_path = arguments.directory / "disagreements.jsonl"
    paths = sorted(set(arguments.directory.glob("*.jsonl")) - {disagreements_path})
    print_file_scores([path for path in paths if path.name.startswith(tuple(arguments.files))], halves)
    print_disagreements(disagreements_path, halves)
    if not arguments.no_timings:
        print_timings()
    if arguments.release:
        print(f"\n{arguments.release}", flush=True)
        command = [sys.executable, __file__, arguments.directory, "--files", *arguments.files]
        command += ["--half", arguments.half] if arguments.half else []
        command += ["--no-timings"] if arguments.no_timings else []
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(arguments.release / "src")}, check=True)


if __name__ == "__main__":
    main()
