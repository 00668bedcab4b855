"""`eyechart.build`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from rich.console import Group, RenderableType

from eyechart.api.keywords import BuildKeywords
from eyechart.building.output_directory import BuildManifest
from eyechart.building.pipeline import build_benchmark
from eyechart.config.build import BuildSettings
from eyechart.estimates import Cell, ResultTable
from eyechart.files import make_absolute
from eyechart.reports.terminal import escape_terminal_text, render_table


@dataclass(frozen=True)
class BuildResult:
    folder: Path
    record: BuildManifest
    images: Path | None  # the --images value that `run` needs, if any

    def __rich__(self) -> RenderableType:
        rows: list[list[Cell]] = [
            [task.task, task.about, task.kind, task.questions, *map(_format_counts, (task.fallbacks, task.skipped))]
            for task in self.record.tasks
        ]
        columns = ["Task", "Subject", "Kind", "Questions", "Distractor fallbacks", "Skipped images"]
        title = f"{self.record.total:,} questions in {self.folder}"
        languages = self.record.languages
        note = f"Rows count one language of {', '.join(languages)}." if len(languages) > 1 else ""
        images_flag = f" --images {self.images}" if self.images else ""
        return Group(
            render_table(ResultTable(title, columns, rows, note), 60),
            escape_terminal_text(f"Next: eyechart audit {self.folder}{images_flag}"),
        )


def _format_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in counts.items())


def build(source: str | Path, *, out: str | Path, **settings: Unpack[BuildKeywords]) -> BuildResult:
    """Write a benchmark to the directory `out` from a catalogue, a recipe, class directories or split files.

    Each flag of `eyechart build` is a keyword. `hard` is an encoder as
    in `eyechart.probe`, and `translate` a model as in `eyechart.run`. After an InputError or a ModelError, `out` is
    unchanged.
    """
    output_directory = make_absolute(out)
    manifest, images = build_benchmark(make_absolute(source), output_directory, BuildSettings.from_keywords(settings))
    return BuildResult(output_directory, manifest, images)
