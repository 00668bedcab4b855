"""`eyechart.export`"""

from dataclasses import dataclass
from pathlib import Path

from eyechart.api.result import Result
from eyechart.errors import InputError
from eyechart.runner.export import export_run
from eyechart.runner.run_directory import RunDirectory


@dataclass(frozen=True)
class ExportResult:
    files: list[Path]
    complete: bool  # False if a question in the files has no score


def export(
    run: str | Path | Result, *, format: str, out: str | Path | None = None, overwrite: bool = False
) -> ExportResult:
    """Write a run's answers as its benchmark's official result files, or as a table. Raises InputError.

    Args:
        run: A run directory, or the Result of one.
        format: The name of the benchmark, `xlsx` or `csv`.
        out: A file or a directory. Some benchmarks have a default.
        overwrite: Replace files that exist with other content. A run's own files are never replaced.
    """
    path = run.folder if isinstance(run, Result) else run
    if path is None:
        raise InputError("only a run can be exported, and this result is of a result file")
    return ExportResult(*export_run(RunDirectory(path), format.lower(), out, overwrite))
