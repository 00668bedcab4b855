"""The CLI as a subprocess: exit statuses, output, and recovery from signals and from a full disk."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import CLI_COMMAND, read_rows, run_cli, write_color_benchmark, write_rows

SLOW_MODEL_SOURCE = """
import os, time

class Model:
    version = "1"

    def generate(self, requests):
        for request in requests:
            time.sleep(float(os.environ.get("DELAY_SECONDS", 0)))
            with open("requests.log", "a") as log:
                log.write(request.compute_key().hex() + "\\n")
            yield "No"
"""
BASE_ARGUMENTS = ["run", "colors.jsonl", "--model", "slow:Model", "--batch-size", "1"]
RUN_ARGUMENTS = [*BASE_ARGUMENTS, "--out", "run"]


@pytest.fixture(autouse=True)
def benchmark(isolated_environment):
    Path("slow.py").write_text(SLOW_MODEL_SOURCE)
    Path("requests.log").touch()
    return write_color_benchmark(".", image_count=60)


def read_request_keys():
    return Path("requests.log").read_text().split()


def start_cli(*arguments, delay_seconds=0.01):
    environment = {**os.environ, "DELAY_SECONDS": str(delay_seconds)}
    return subprocess.Popen([*CLI_COMMAND, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def wait_for_requests(request_count, process):
    while len(read_request_keys()) < request_count and process.poll() is None:
        time.sleep(0.005)


def test_successful_run_exits_with_0_and_score_prints_json():
    assert run_cli(*RUN_ARGUMENTS).returncode == 0
    assert json.loads(run_cli("score", "run", "--json").stdout)["correct"] == 120


def test_invalid_input_exits_with_2_and_names_row():
    Path("bad.jsonl").write_text('{"question": "?", "answer": "yes"}\n{"question":\n')
    process = run_cli("run", "bad.jsonl", "--model", "slow:Model")
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert "bad.jsonl, row 2" in process.stderr


def test_markup_and_escape_sequences_are_printed_literally():
    text = "[red]\x1b]0;title\x07[/nothing]"
    write_rows("colors.jsonl", [{"question": text, "answer": "no", "tags": {"t": tag}} for tag in ("a", text)])
    for arguments in (RUN_ARGUMENTS, [*RUN_ARGUMENTS, "--dry-run"]):
        output = run_cli(*arguments).stdout
        assert "[red]\\x1b]0;title\\x07[/nothing]" in output
        assert "\x1b" not in output


def test_sigkill_at_random_times_loses_only_requests_in_flight():
    start_time = time.monotonic()
    run_cli(*RUN_ARGUMENTS, "--dry-run")
    startup_seconds = time.monotonic() - start_time
    rng = random.Random(0)
    kill_count = 20
    for kill_index in range(kill_count):
        process = start_cli(*RUN_ARGUMENTS)
        if kill_index % 2:  # during generation
            wait_for_requests(len(read_request_keys()) + rng.randint(1, 30), process)
            time.sleep(rng.uniform(0, 0.02))
        else:  # during or just after startup
            time.sleep(rng.uniform(0, 1.2 * startup_seconds))
        process.kill()
        process.communicate()
    assert run_cli(*RUN_ARGUMENTS).returncode == 0
    assert [row["reply"] for row in read_rows("run/answers.jsonl")] == ["No"] * 180
    assert len(set(read_request_keys())) == 180
    assert len(read_request_keys()) <= 180 + kill_count


def test_sigint_preserves_every_reply():
    process = start_cli(*RUN_ARGUMENTS, delay_seconds=0.05)
    wait_for_requests(5, process)
    process.send_signal(signal.SIGINT)
    assert b"INCOMPLETE" in process.communicate()[0]
    assert process.returncode == 1
    assert sum(row["reply"] is not None for row in read_rows("run/answers.jsonl")) == len(read_request_keys())
    assert run_cli(*RUN_ARGUMENTS).returncode == 0
    assert len(read_request_keys()) == 180


def test_concurrent_runs_share_new_reply_store():
    processes = [
        start_cli(*BASE_ARGUMENTS, "--out", f"run{index}", "--max-tokens", str(1 + index % 2), delay_seconds=0.002)
        for index in range(3)
    ]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [(b"", 0)] * 3
    assert [len(read_rows(f"run{index}/answers.jsonl")) for index in range(3)] == [180] * 3


@pytest.mark.parametrize("max_file_bytes", [1_000, 200_000])
def test_full_disk_is_reported_and_run_resumes(max_file_bytes):
    """RLIMIT_FSIZE makes writes fail as on a full disk, and needs no privileges."""
    limits = (max_file_bytes, max_file_bytes)
    process = run_cli(*RUN_ARGUMENTS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert "cannot be" in process.stderr
    assert run_cli(*RUN_ARGUMENTS).returncode == 0
    assert len(read_request_keys()) <= 181


def test_unwritable_output_directory_is_reported_before_any_request():
    Path("file").touch()
    process = run_cli(*BASE_ARGUMENTS, "--out", "file/run")
    assert process.returncode == 2
    assert "cannot be written" in process.stderr
    assert read_request_keys() == []


def test_large_dependencies_are_imported_lazily():
    script = (
        "import sys, eyechart.cli\n"
        "assert not {'polars', 'numpy', 'PIL', 'openai'} & set(sys.modules)\n"
        "import eyechart, eyechart.models.openai_api\n"
        "[getattr(eyechart, name) for name in dir(eyechart)]\n"
        "eyechart.run('colors.jsonl', model='slow:Model')\n"
        "assert not {'torch', 'transformers', 'ray'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
