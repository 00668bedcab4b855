"""`eyechart.compare`"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import msgspec
import polars as pl
from rich.console import RenderableType

from eyechart.api.arguments import flatten_paths
from eyechart.api.keywords import BenchmarkKeywords
from eyechart.benchmarks.registry import load_benchmark
from eyechart.comparison.results import Comparison, LeaderboardRow, PairwiseDifference, compare_runs
from eyechart.comparison.warnings import find_setting_differences, iter_pair_warnings
from eyechart.config.common import BenchmarkSettings
from eyechart.errors import InputError
from eyechart.reports.comparison import (
    build_comparison_tables,
    format_verdicts,
    get_display_names,
    list_disagreements,
    render_comparison,
)
from eyechart.reports.html import render_notebook_html
from eyechart.reports.runs import name_runs
from eyechart.runner.export import TABLE_WRITERS
from eyechart.runner.lifecycle import RunData
from eyechart.runner.loading import load_runs

Runs = str | Path | RunData | Iterable[str | Path | RunData]

_MAX_JSON_DISAGREEMENTS = 1000


@dataclass(frozen=True, repr=False)
class ComparisonResult:
    comparison: Comparison

    @property
    def leaderboard(self) -> list[LeaderboardRow]:
        return self.comparison.leaderboard

    @property
    def differences(self) -> list[PairwiseDifference]:
        return self.comparison.differences

    @property
    def complete(self) -> bool:
        return all(row.complete for row in self.leaderboard)

    def to_frame(self) -> pl.DataFrame:
        """Return the leaderboard."""
        return pl.DataFrame(msgspec.json.decode(msgspec.json.encode(self.leaderboard)))

    def disagreements(self) -> pl.DataFrame:
        """Return, for each pair of runs, every question that exactly one of them answered correctly."""
        return pl.concat(list_disagreements(self.comparison, pair) for pair in self.comparison.disagreements)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        names = ("leaderboard", "differences", "ranking", "settings", "notes")
        result = {name: msgspec.to_builtins(getattr(self.comparison, name)) for name in names}
        result["disagreements"] = []
        for pair in self.comparison.disagreements:
            questions = list_disagreements(self.comparison, pair, _MAX_JSON_DISAGREEMENTS).drop("first", "second")
            counts = {name: value for name, value in msgspec.structs.asdict(pair).items() if name != "rows"}
            result["disagreements"].append(counts | {"questions": questions.to_dicts()})
        return result

    def __repr__(self) -> str:
        return f"<Comparison {', '.join(get_display_names(self.comparison).values())}>"

    def _repr_html_(self) -> str:
        title = " ".join(format_verdicts(self.comparison))
        return render_notebook_html(title, [], build_comparison_tables(self.comparison), self.comparison.notes)

    def __rich__(self) -> RenderableType:
        return render_comparison(self.comparison)


def compare(
    *runs: Runs, disagreements: str | Path | None = None, **settings: Unpack[BenchmarkKeywords]
) -> ComparisonResult:
    """Compare runs on the questions that they share. No run is changed. Raises InputError.

    Args:
        runs: At least two run directories, result files or Results.
        disagreements: A new .csv or .xlsx file for the questions on which runs disagree.
        settings: `benchmark` supplies the code of the runs' custom benchmark, and so its metrics.
    """
    path = None if disagreements is None else Path(disagreements).expanduser()
    write_table = TABLE_WRITERS.get(path.suffix.lower()[1:]) if path else None
    if path and (write_table is None or path.exists()):
        raise InputError.from_location(path, None, "--disagreements takes a .csv or .xlsx file that does not exist yet")
    results = read_runs(runs, BenchmarkSettings.from_keywords(settings).benchmark)
    if len(results) < 2:
        raise InputError("pass at least two runs to compare")
    result = ComparisonResult(compare_runs(name_runs(results)))
    if not result.comparison.disagreements:
        (first,), (second,), *_ = result.comparison.benchmarks
        sentences = ["no two runs asked the same question.", *iter_pair_warnings(first, second)]
        if names := find_setting_differences([first.run, second.run]):
            sentences.append(f"Settings that differ: {', '.join(names)}.")
        raise InputError(" ".join(sentences))
    if path and write_table:
        write_table(path, result.disagreements())
    return result


def read_runs(runs: Iterable[Runs], benchmark: object) -> list[RunData]:
    """Load each run that is a path. Nothing is written."""
    loaded_benchmark = None if benchmark is None else load_benchmark(benchmark)
    results = []
    for run in flatten_paths(runs):
        results += [run] if isinstance(run, RunData) else load_runs([run], loaded_benchmark)
    return results
