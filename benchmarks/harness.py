"""Measure `eyechart.run` on a local model, in one subprocess for each source tree, and print the results."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

RELEASE_COMMIT = "3e55799"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_TILING = {"do_image_splitting": False}
SHUTDOWN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Workload:
    path: Path  # the questions
    settings: dict = field(default_factory=dict)  # keywords of `eyechart.run`
    reply_lengths: dict[str, int] = field(default_factory=dict)  # `max_tokens` by image path


@dataclass(frozen=True)
class Sample:
    question_id: str
    messages: list[dict]  # in the format of transformers' chat templates, with images as paths
    reply: str
    input_tokens: int
    output_tokens: int

    @property
    def image_paths(self):
        return [part["path"] for message in self.messages for part in message["content"] if part["type"] == "image"]


@dataclass(frozen=True)
class Measurement:
    samples: list[Sample]
    reply_seconds: float  # until the last reply is stored
    total_seconds: float  # all of `eyechart.run`, with scoring and the report
    execution: dict = field(default_factory=dict)  # the fields of `ExecutionStatistics` that the side reports
    operation_counts: dict[str, int] = field(default_factory=dict)

    @property
    def questions_per_second(self):
        return len(self.samples) / self.reply_seconds

    @property
    def output_tokens_per_second(self):
        return sum(sample.output_tokens for sample in self.samples) / self.reply_seconds

    def format_execution(self):
        details = [*self.execution.get("modes", []), *self.execution.get("optimizations", [])]
        details += [f"{name} disabled ({reason})" for name, reason in self.execution.get("disabled", {}).items()]
        if startup_seconds := self.execution.get("startup_seconds"):
            details.append(f"{startup_seconds:.1f} s of startup")
        return ", ".join(details)


class Worker:
    """A subprocess that loads the model in its first run and keeps it loaded.

    The engine caches image features and prefixes between runs, so give each run images that no previous run used.
    `source_directory` goes first on PYTHONPATH; None selects the installed source. `settings` apply to every run.
    """

    def __init__(self, source_directory, settings, *, gpu_batch_limits=False):
        environment = dict(os.environ)
        if source_directory is not None:
            search_paths = [str(source_directory), os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
        command = [sys.executable, Path(__file__).with_name("worker.py")]
        if gpu_batch_limits:
            command.append("--gpu-batch-limits")
        self._settings = settings
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def measure_run(self, workload, *, count_operations=False, **settings):
        job = {
            "paths": [workload.path],
            "settings": self._settings | workload.settings | settings,
            "reply_lengths": workload.reply_lengths,
            "count_operations": count_operations,
        }
        print(json.dumps(job, default=os.fspath), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"the worker exited with status {self._process.wait()} while running {workload.path}")
        fields = json.loads(line)
        samples = [Sample(**sample) for sample in fields.pop("samples")]
        return Measurement(samples, **fields)


def create_parser(description):
    """Return an argument parser with the --release option."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    release_help = f"the directory that contains the release's eyechart package (default: commit {RELEASE_COMMIT})"
    parser.add_argument("--release", type=parse_source_directory, metavar="DIR", help=release_help)
    return parser


def parse_source_directory(text):
    directory = Path(text).absolute()
    if not (directory / "eyechart/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{directory} contains no eyechart package")
    return directory


def resolve_sources(release_directory, scratch_directory):
    """Return each side's `source_directory`. Extract the release from git if `release_directory` is None."""
    if release_directory is None:
        command = ["git", "archive", RELEASE_COMMIT, "src"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch_directory / "release", filter="data")
        release_directory = scratch_directory / "release/src"
    return {"current": None, "release": release_directory}


def pair_replies(left, right):
    """Return both measurements' replies to each question that both contain."""
    right_replies = {sample.question_id: sample.reply for sample in right.samples}
    return [
        (sample.reply, right_replies[sample.question_id])
        for sample in left.samples
        if sample.question_id in right_replies
    ]


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_timing_header():
    columns = ("Questions", "To last reply", "Total time", "Questions/s", "Output tokens/s", "Execution")
    print_header("Workload", "Side", *columns)


def print_timing_row(workload_name, side, measurement):
    print_row(
        workload_name,
        side,
        len(measurement.samples),
        f"{measurement.reply_seconds:.2f} s",
        f"{measurement.total_seconds:.2f} s",
        f"{measurement.questions_per_second:.2f}",
        f"{measurement.output_tokens_per_second:,.0f}",
        measurement.format_execution(),
    )
