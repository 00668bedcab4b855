"""`eyechart.report`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from rich.console import RenderableType

from eyechart.api.compare import Runs, read_runs
from eyechart.api.keywords import ReportCommandKeywords
from eyechart.config.common import ReportCommandSettings
from eyechart.errors import InputError
from eyechart.reports.html import is_report, write_report
from eyechart.reports.terminal import escape_terminal_text
from eyechart.runner.run_directory import RunDirectory


@dataclass(frozen=True)
class ReportResult:
    path: Path
    complete: bool  # False if a run in it is incomplete

    def __fspath__(self) -> str:
        return str(self.path)

    def __rich__(self) -> RenderableType:
        return escape_terminal_text(f"Report: {self.path}")


def report(*runs: Runs, out: str | Path | None = None, **settings: Unpack[ReportCommandKeywords]) -> ReportResult:
    """Write one HTML page on runs. Several are also compared. Raises InputError.

    Args:
        runs: Run directories, result files or Results.
        out: A file or a directory. Default: the run's report.html, or comparison.html for several runs. Only a
            previous report is ever replaced.
        settings: `thumbnails=False` omits the images, as does any run that was made so. `benchmark` is as in `compare`.
    """
    report_settings = ReportCommandSettings.from_keywords(settings)
    results = read_runs(runs, report_settings.benchmark)
    if not results:
        raise InputError("pass at least one run directory or result file")
    name, run_directory = ("report.html", results[0].folder) if len(results) == 1 else ("comparison.html", None)
    path = Path(out or run_directory or ".").expanduser()
    if path.is_dir() or not path.suffix:
        path /= name
    _validate_destination(path, run_directory)
    is_private = any(result.manifest and not result.manifest.has_thumbnails for result in results)
    write_report(path, results, thumbnails=report_settings.thumbnails and not is_private)
    return ReportResult(path, all(result.summary.complete for result in results))


def _validate_destination(path: Path, run_directory: Path | None) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError.from_location(path, None, "--out must be a directory, or a file that ends in .html")
    if path.exists() and not is_report(path):
        message = "the file exists and is not a report of eyechart's; use another --out"
        raise InputError.from_location(path, None, message, "output_conflict")
    is_run_report = path.name == "report.html" and RunDirectory(path.parent).has_manifest()
    if is_run_report and not (run_directory and run_directory.samefile(path.parent)):
        raise InputError.from_location(path, None, "it is that run's own report; use another --out", "output_conflict")
