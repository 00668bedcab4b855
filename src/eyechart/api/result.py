"""The results of `run`, `score`, `probe` and `retrieve`."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import polars as pl
from rich.console import Group, RenderableType

from eyechart.benchmarks.reporting import list_badges
from eyechart.dataframes import get_tag_columns
from eyechart.errors import format_exception
from eyechart.reports.execution import format_execution
from eyechart.reports.html import render_notebook_html, write_report
from eyechart.reports.terminal import build_overview_table, escape_terminal_text, format_headline, render_summary
from eyechart.runner.lifecycle import RunData
from eyechart.types import ExecutionStatistics, Request

logger = logging.getLogger(__name__)


class Result(RunData):
    """A scored run: its `summary`, its `answers` as a data frame, and its run directory, `folder`."""

    @property
    def execution(self) -> ExecutionStatistics | None:
        """The modes, token counts and seconds of the last command in which a local model ran, if any did."""
        return self.manifest.execution if self.manifest else None

    def to_frame(self) -> pl.DataFrame:
        """Return a row for each answer, with a column `tag:NAME` for each tag."""
        tags = [value.alias(f"tag:{name}") for name, value in get_tag_columns(self.answers).items()]
        return self.answers.with_columns(tags).drop("tags")

    def __repr__(self) -> str:
        return f"<Result {', '.join([format_headline(self.summary), *self._badges])}>"

    def _repr_html_(self) -> str:
        tables = [build_overview_table(self.summary), *self.summary.tables]
        notes = [*self.summary.notes, *self._execution_lines]
        return render_notebook_html(format_headline(self.summary), self._badges, tables, notes)

    def __rich__(self) -> RenderableType:
        lines = self._execution_lines
        if self.folder:
            lines.append(f"Run directory: {self.folder}")
        return Group(render_summary(self.summary), *map(escape_terminal_text, lines))

    @property
    def _badges(self) -> list[str]:
        return list_badges(self.summary.complete, self.summary.sample is not None)

    @property
    def _execution_lines(self) -> list[str]:
        return [format_execution(self.execution)] if self.execution else []


def publish_run(run: RunData) -> Result:
    """Write the report of a saved run into its directory, and return the run as a Result even if that fails."""
    if run.folder and run.manifest:
        path = run.folder / "report.html"
        try:
            write_report(path, [run], thumbnails=run.manifest.has_thumbnails)
        except Exception as error:
            with suppress(OSError):
                path.unlink(missing_ok=True)  # it would show the previous scores
            logger.warning("The scores are saved, but %s was not written (%s).", path, format_exception(error))
    return Result(**vars(run))


@dataclass(frozen=True)
class Plan:
    """The result of a dry run."""

    questions: int
    calls: int  # still to make
    first_requests: list[Request]

    def __rich__(self) -> RenderableType:
        lines = []
        for number, request in enumerate(self.first_requests, start=1):
            lines.append(escape_terminal_text(f"Prompt {number}", "bold"))
            for message in request.turns:
                parts = (part if isinstance(part, str) else f"<image {part.path}>" for part in message.parts)
                lines.append(escape_terminal_text(f"{message.role}: " + "\n".join(parts) + "\n"))
        totals = f"{self.questions:,} questions; {self.calls:,} calls still to make."
        return Group(*lines, escape_terminal_text(totals, "bold"))
