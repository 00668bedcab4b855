"""Time and peak memory of each command, from 1,000 to 1,000,000 questions, with a zero-latency model.

    python benchmarks/scale.py [QUESTIONS...] [--only STEP...] [--python] [--keep DIR]

The questions have FG-BMK's format and proportions: 3.6 questions per image.
"""

import argparse
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import permutations
from pathlib import Path

from PIL import Image

QUESTIONS_PER_IMAGE = 3.6
QUESTION_PATH = "questions/hierarchical_granularity_recognition/birds/species/species_question_{}.jsonl"
CHOICE_PROMPT = (
    'Which species does this bird in the photo belong to? Choose one answer from the following list: "{}". '
    "Answer the question using a single word or phrase."
)
YES_NO_PROMPT = "Is the bird species in this photo a {}? Answer with yes or no."
SHORT_PROMPT = "What species of the bird is shown in the image? Directly answer with species names."
ADJECTIVES = ("grey", "red", "black", "white", "spotted", "crested", "lesser", "great")
BIRDS = ("heron", "tern", "finch", "owl", "wren")
SPECIES_NAMES = [f"{first} {second} {bird}" for first, second in permutations(ADJECTIVES, 2) for bird in BIRDS]


class ZeroLatencyModel:
    version = os.environ.get("MODEL_VERSION", "1")

    def generate(self, requests):
        if os.environ.get("EXIT_AT_FIRST_REQUEST"):
            os._exit(0)
        return [self._make_reply(request.text) for request in requests]

    def _make_reply(self, prompt):
        if prompt.endswith("no."):
            return "Yes." if len(prompt) % (1 + int(self.version)) else "No."
        return prompt.split('"')[1] + "." if '"' in prompt else "Grey heron."


def make_choice_question(rng, species):
    distractors = [name for name in rng.sample(SPECIES_NAMES, 4) if name != species][:3]
    return CHOICE_PROMPT.format('", "'.join(rng.sample([species, *distractors], 4))), species


def make_yes_no_question(rng, species):
    candidate = rng.choice([species, rng.choice(SPECIES_NAMES)])
    return YES_NO_PROMPT.format(candidate), "yes" if candidate == species else "no"


def write_benchmark(directory, question_count):
    rng = random.Random(0)
    Image.new("RGB", (16, 16)).save(directory / "seed.png")
    png_bytes = (directory / "seed.png").read_bytes()
    image_count = round(question_count / QUESTIONS_PER_IMAGE)
    images = [(f"images/{index // 1000}/{index}.png", rng.choice(SPECIES_NAMES)) for index in range(image_count)]
    for index, (image_path, _) in enumerate(images):
        if index % 1000 == 0:
            (directory / image_path).parent.mkdir(parents=True)
        (directory / image_path).write_bytes(png_bytes + str(index).encode())  # The suffix makes the digest unique.

    for kind, make_question, selected_images in (
        ("choice", make_choice_question, images),
        ("true_false", make_yes_no_question, (2 * images)[: question_count - 2 * image_count]),
        ("short_answer", lambda rng, species: (SHORT_PROMPT, species), images),
    ):
        path = directory / QUESTION_PATH.format(kind)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            for row_id, (image_path, species) in enumerate(selected_images, start=1):
                text, gold = make_question(rng, species)
                row = {"question_id": row_id, "image": image_path, "text": text, "class": gold, "category": "generic"}
                file.write(json.dumps(row) + "\n")


def measure_command(directory, uses_python_api, command, *paths, variables=None, **flags):
    """Run a command, or its Python function, in a subprocess. Return its wall time and peak RSS as text."""
    if uses_python_api:
        arguments = ["-c", f"import eyechart; eyechart.{command}(*{paths!r}, **{flags!r})"]
    else:
        arguments = ["-m", "eyechart", command, *paths, *(f"--{flag}={value}" for flag, value in flags.items())]
    script_directory = str(Path(__file__).parent.absolute())
    environment = {**os.environ, "EYECHART_CACHE": "cache", "PYTHONPATH": script_directory, **(variables or {})}
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    exit_status = os.waitstatus_to_exitcode(wait_status)
    if exit_status not in ((0, 1) if command == "audit" else (0,)):  # An audit that finds errors exits with 1.
        sys.exit(f"eyechart {command} exited with status {exit_status}")
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def measure_run(directory, uses_python_api, out="first", **variables):
    flags = {"images": ".", "model": "scale:ZeroLatencyModel", "out": out}
    return measure_command(directory, uses_python_api, "run", "questions", variables=variables, **flags)


def measure_step(step, directory, uses_python_api):
    match step:
        case "run":
            for name in ("cache", "first"):
                shutil.rmtree(directory / name, ignore_errors=True)
            return measure_run(directory, uses_python_api)
        case "resume":  # The time to the first request, when only one reply is missing from the store.
            with closing(sqlite3.connect(directory / "cache/replies.sqlite")) as connection, connection:
                max_key_query = "SELECT max(key) FROM replies WHERE model = 1"
                connection.execute(f"DELETE FROM replies WHERE model = 1 AND key = ({max_key_query})")
            return measure_run(directory, uses_python_api, EXIT_AT_FIRST_REQUEST="1")
        case "score" | "report":
            return measure_command(directory, uses_python_api, step, "first")
        case "compare":
            if not (directory / "second").exists():
                measure_run(directory, uses_python_api, "second", MODEL_VERSION="2")
            return measure_command(directory, uses_python_api, step, "first", "second")
        case "audit":
            return measure_command(directory, uses_python_api, step, "questions")
        case "export":
            shutil.rmtree(directory / "exported", ignore_errors=True)
            return measure_command(directory, uses_python_api, step, "first", format="fgbmk", out="exported")


def main():
    steps = ["run", "resume", "score", "report", "compare", "audit", "export"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question_counts", nargs="*", type=int, default=[1_000, 100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    parser.add_argument("--python", action="store_true", help="time the Python functions instead of the commands")
    parser.add_argument("--keep", type=Path, help="keep the generated files in this directory, and reuse them")
    arguments = parser.parse_args()
    for question_count in arguments.question_counts:
        with tempfile.TemporaryDirectory() as scratch_directory:
            directory = Path(arguments.keep or scratch_directory, str(question_count))
            if not directory.exists():
                directory.mkdir(parents=True)
                write_benchmark(directory, question_count)
                time.sleep(2)  # The store does not cache the digest of a file that is less than 2 s old.
            for step in arguments.only:
                print(f"{question_count:>9,} {step:8} {measure_step(step, directory, arguments.python)}", flush=True)


if __name__ == "__main__":
    main()
