"""The template environment, which escapes, truncates and redacts every string that it renders."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

import jinja2
from markupsafe import Markup
from msgspec.structs import replace

from eyechart.charts import MAX_CHART_ROWS
from eyechart.estimates import Cell, ResultTable
from eyechart.reports.html.facets import format_link
from eyechart.reports.html.rankings import build_ranking
from eyechart.reports.html.text import format_label
from eyechart.reports.terminal import format_cell, format_number

_MAX_NOTEBOOK_ROWS = 24
_MAX_NARROW_TABLE_WIDTH = 72  # characters; half of the page


@cache
def get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eyechart.reports.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_redact_value,
    )
    environment.filters.update(cell=format_cell, number=format_number, label=format_label, by_width=_group_by_width)
    environment.filters.update(link=format_link, ranking=build_ranking)
    # A p-value is a string, but is aligned as a number.
    environment.tests["text"] = lambda cell: isinstance(cell, str) and not re.fullmatch(r"<?\d+\.\d+", cell)
    environment.globals["MAX_CHART_ROWS"] = MAX_CHART_ROWS
    return environment


def render_notebook_html(title: str, badges: Sequence[str], tables: Sequence[ResultTable], notes: Sequence[str]) -> str:
    template = get_template_environment().get_template("notebook.html")
    tables = [truncate_table(table, _MAX_NOTEBOOK_ROWS) for table in tables]
    return template.render(title=title, badges=badges, tables=tables, notes=notes)


def truncate_table(table: ResultTable, max_rows: int) -> ResultTable:
    """Return the first and last rows of a table that exceeds `max_rows`, since a long table is often a ranking."""
    if len(table.rows) <= max_rows:
        return table
    end_count = max_rows // 2
    note = f"{table.note} Shown: the first and last {end_count:,} of {len(table.rows):,} rows.".lstrip()
    return replace(table, rows=[*table.rows[:end_count], ["…"], *table.rows[-end_count:]], note=note)


def _redact_value(value: object) -> object:
    return format_label(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _group_by_width(tables: Sequence[ResultTable]) -> list[list[ResultTable]]:
    """Return one group of the narrow tables, which share the page's width, and a group for each wide table."""
    groups: dict[int | None, list[ResultTable]] = {}
    for index, table in enumerate(tables):
        rows: list[Sequence[Cell]] = [table.columns, *table.rows[:_MAX_NOTEBOOK_ROWS]]
        width = sum(3 + max(len(format_cell(cell or "")) for cell in column) for column in zip_longest(*rows))
        groups.setdefault(index if width > _MAX_NARROW_TABLE_WIDTH else None, []).append(table)
    return list(groups.values())
