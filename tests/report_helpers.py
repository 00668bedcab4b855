"""Render results as text, and read parts of a report."""

import json
import re

from rich.console import Console

import eyechart


def render_terminal(result):
    console = Console(width=400)
    with console.capture() as capture:
        console.print(result)
    return capture.get()


def render_report(*runs, **options):
    return eyechart.report(runs, **options).path.read_text(encoding="utf-8")


def parse_gallery(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def get_panel_text(page, title):
    """Return the text of the first chart or table with this title."""
    markup = re.search(rf"<h3>{re.escape(title)}</h3>(.*?)</figure>", page, re.DOTALL)[1]
    return " ".join(re.sub(r"<[^>]*>", " ", markup).split())
