"""Results as HTML: the report, one file that opens offline, and tables for a notebook."""

from eyechart.reports.html.page import is_report, write_report
from eyechart.reports.html.rendering import render_notebook_html

__all__ = ["is_report", "render_notebook_html", "write_report"]
