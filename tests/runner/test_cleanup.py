"""Commands remove what killed commands left behind, and nothing else."""

import os
import subprocess
import sys
import time
from pathlib import Path

from helpers import StubModel, write_color_benchmark

import eyechart
from eyechart.files import get_cache_directory
from eyechart.storage.output_directory import stage_output

STAGING_SCRIPT = """
from pathlib import Path
from eyechart.storage.output_directory import stage_output

with stage_output(Path("built")) as directory:
    (directory / "questions.jsonl").touch()
    print(directory, flush=True)
    input()
"""


def write_file(path, age_hours):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for entry in (path, path.parent):
        os.utime(entry, (time.time() - age_hours * 3600,) * 2)
    return path


def test_staging_directory_is_removed_only_after_its_process_ends():
    with subprocess.Popen(
        [sys.executable, "-c", STAGING_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        staged_path = Path(process.stdout.readline().strip(), "questions.jsonl")
        with stage_output(Path("other")):
            assert staged_path.exists()
        process.kill()
    assert staged_path.exists()
    with stage_output(Path("built")):
        pass
    assert list(Path().iterdir()) == []


def test_run_removes_only_stale_temporary_files(tmp_path):
    cache = get_cache_directory()
    stale_paths = [
        *(Path("out", name) for name in (".0123abcd.answers.jsonl", ".0123abcd.run.json", ".eyechart-k3_x9abc/a.png")),
        *(cache / directory / ".0123abcd.name" for directory in (".", "images/ab", "features/01", "approved-modules")),
    ]
    kept_paths = [Path("out", name) for name in (".0123abcd.notes.txt", ".gitignore", ".eyechart-settings/a")]
    for path in stale_paths + kept_paths:
        write_file(path, age_hours=48)
    for path in (Path("out/.4567abcd.answers.jsonl"), Path("out/.eyechart-k3_x9abd/a.png"), cache / ".4567abcd.name"):
        kept_paths.append(write_file(path, age_hours=0.1))
    eyechart.run(write_color_benchmark(tmp_path, 1, 1), model=StubModel("yes"), out="out")
    assert [path for path in stale_paths + kept_paths if path.exists()] == kept_paths
