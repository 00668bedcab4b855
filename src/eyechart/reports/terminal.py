"""Results and messages in the terminal. Text from files and models is never interpreted as markup or escape codes."""

import math
import re

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eyechart.estimates import PERCENT_RANGE, AccuracyStatistics, Cell, Estimate, Interval, ResultTable, Summary

MAX_GROUP_VALUES = 12
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_terminal_text(text: object, style: str = "") -> Text:
    return Text(escape_control_characters(str(text)), style)


def format_cell(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        text = format_number(cell.value, cell)
        if cell.value is None or cell.interval is None:
            return text
        return f"{text} [{format_number(cell.interval[0], cell)}, {format_number(cell.interval[1], cell)}]"
    if isinstance(cell, int | float):
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:.1f}"
    return "–" if cell is None else cell


def format_number(number: float | None, estimate: Estimate) -> str:
    """Format the value of `estimate`, or a limit of its interval, with its number of decimal places."""
    return "–" if number is None else f"{number:.{estimate.digits or 1}f}"


def format_metric_name(name: str, value_range: Interval) -> str:
    """Return `name`, followed by the metric's range unless it is a percentage."""
    return name if value_range == PERCENT_RANGE else "{} ({:g} to {:g})".format(name, *value_range)


def format_headline(summary: Summary) -> str:
    return f"{summary.model}: {summary.headline} {format_cell(summary.primary_estimate)}"


def count_graded(statistics: AccuracyStatistics) -> int:
    return statistics.correct + statistics.wrong + statistics.unreadable


def has_partial_credit(summary: Summary) -> bool:
    return not math.isclose((summary.accuracy or 0) * count_graded(summary), 100 * summary.correct)


def describe_usage(summary: Summary) -> dict[str, str]:
    """Return those of `Replies`, `Tokens` and `Cost` that the summary records."""
    usage = {}
    if summary.new_replies is not None and summary.reused_replies is not None:
        usage["Replies"] = f"{summary.new_replies:,} new, {summary.reused_replies:,} reused from the reply store"
    if summary.input_tokens or summary.output_tokens:
        usage["Tokens"] = f"{summary.input_tokens:,} in, {summary.output_tokens:,} out"
    if summary.cost is not None:
        usage["Cost"] = f"{summary.cost:,.4f} {summary.currency or ''}".rstrip()
    return usage


def build_overview_table(summary: Summary) -> ResultTable:
    """Return the accuracy of the whole run, then that of each group of the tags that have few values."""
    groups = [("all", summary.estimate, summary.questions, summary.unreadable, summary.errors)]
    for tag, statistics in summary.groups.items():
        for value, group in statistics.items() if 1 < len(statistics) <= MAX_GROUP_VALUES else ():
            groups.append((f"{tag}: {value}", group.estimate, group.questions, group.unreadable, group.errors))
    columns = ["", "% [95% interval]", "Questions", "Unreadable", "Errors"]
    note = "Answers get partial credit, so accuracy is their mean score." if has_partial_credit(summary) else ""
    return ResultTable("Accuracy", columns, [list(group) for group in groups], note)


def render_table(table: ResultTable, max_rows: int | None = 16) -> RenderableType:
    """Return the table with its title and note. Above `max_rows`, the middle rows are omitted."""
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.columns):
        is_text = all(isinstance(row[index], str) for row in table.rows)
        rich_table.add_column(escape_terminal_text(name), justify="left" if is_text else "right", overflow="fold")
    rows = table.rows
    if max_rows and len(rows) > max_rows:
        rows = [*rows[: max_rows // 2], [f"({len(rows) - max_rows:,} more)"], *rows[-max_rows // 2 :]]
    for row in rows:
        rich_table.add_row(*(escape_terminal_text(format_cell(cell)) for cell in row))
    notes = [escape_terminal_text(table.note, "dim")] if table.note else []
    return Group("", escape_terminal_text(table.title, "bold"), rich_table, *notes)


def render_summary(summary: Summary) -> RenderableType:
    title = escape_terminal_text(format_metric_name(format_headline(summary), summary.value_range), "bold")
    if not summary.complete:
        title.append("  INCOMPLETE", "bold red")
    if summary.sample:
        title.append("  SAMPLE", "bold yellow")
    notes = [*summary.notes, *(f"{name}: {text}." for name, text in describe_usage(summary).items())]
    tables = [render_table(build_overview_table(summary), None), *map(render_table, summary.tables)]
    return Group(title, *tables, "", *map(escape_terminal_text, notes))
