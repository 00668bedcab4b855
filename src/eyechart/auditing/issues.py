"""The result of an audit. Field names are keys of `audit --json`."""

from collections.abc import Iterator
from typing import Literal

import polars as pl
from msgspec import Struct
from rich.console import Group, RenderableType

from eyechart.estimates import Cell, Estimate, ResultTable
from eyechart.reports.terminal import escape_terminal_text, render_table

MAX_EXAMPLES = 5
STRATEGIES = {
    "commonest": "the most common answer",
    "position": "the most common letter",
    "longest": "the longest option",
    "never_right": "any option that is correct elsewhere",
}
_MAX_EXAMPLE_LENGTH = 300
_MAX_TABLE_ROWS = 100
_COLUMNS = ["Group", "Questions", "Chance", "Commonest", "Letter", "Longest", "Never right"]
_NOTE = "Cross-validated by image, so evenly distributed answers score below chance."

Severity = Literal["fault", "warning"]


class AuditIssue(Struct):
    severity: Severity
    check: str
    group: str
    message: str
    count: int
    examples: list[str] = []


class BlindBaseline(Struct):
    """A group's accuracy without images for each of `STRATEGIES`, in percent."""

    group: str
    questions: int
    chance: float
    scores: dict[str, Estimate]


class AuditResult(Struct, kw_only=True):
    passed: bool
    questions: int
    photos: int
    photos_checked: int
    faults: list[AuditIssue]
    warnings: list[AuditIssue]
    guessing: list[BlindBaseline]
    notes: list[str]

    def __rich__(self) -> RenderableType:
        lines: list[RenderableType] = []
        rows: list[list[Cell]] = []
        for baseline in self.guessing:
            scores = [baseline.scores.get(name, Estimate(None)).value for name in STRATEGIES]
            rows.append([baseline.group, baseline.questions, baseline.chance, *scores])
        if rows:
            table = ResultTable("Guessing without the image, %", _COLUMNS, rows, _NOTE)
            lines += [render_table(table, _MAX_TABLE_ROWS), ""]
        seen_checks = set()
        for issue in (*self.warnings, *self.faults):
            is_fault = issue.severity == "fault"
            prefix = escape_terminal_text(f"{issue.severity.capitalize()}: ", "bold red" if is_fault else "yellow")
            message = f"{issue.group}: {issue.message}" if issue.group else issue.message
            lines.append(prefix + escape_terminal_text(message, "not bold default"))
            if is_fault or issue.check not in seen_checks:
                lines += [escape_terminal_text(f"    {example}", "dim") for example in issue.examples[:3]]
            seen_checks.add(issue.check)
        summary = (
            f"{'Passed' if self.passed else 'Failed'} ({self.questions:,} questions, {self.photos_checked:,} of "
            f"{self.photos:,} images checked; faults: {len(self.faults):,}, warnings: {len(self.warnings):,})"
        )
        return Group(*lines, *map(escape_terminal_text, self.notes), escape_terminal_text(summary, "bold"))


def make_issues(cases: pl.DataFrame, severity: Severity, check: str, description: str) -> Iterator[AuditIssue]:
    """Yield an issue with the first `example` values for each `group` of `cases`. The `group` column is optional."""
    group = pl.col("group") if "group" in cases else pl.repeat("", pl.len()).alias("group")
    first_examples = pl.col("example").head(MAX_EXAMPLES).str.slice(0, _MAX_EXAMPLE_LENGTH)
    for name, count, examples in cases.group_by(group, maintain_order=True).agg(pl.len(), first_examples).iter_rows():
        yield AuditIssue(severity, check, name, f"{description}: {count:,}", count, examples)
