"""The content of the HTML report, within its size limits."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import resources
from pathlib import Path

from markupsafe import Markup

from eyechart.benchmarks.base import PublishedResults, ScoredRun, get_run_metrics
from eyechart.benchmarks.reporting import list_badges
from eyechart.comparison.results import compare_runs
from eyechart.config.run import RunSettings
from eyechart.estimates import Cell, ResultTable
from eyechart.files import write_atomically
from eyechart.reports.comparison import build_comparison_tables, format_setting, format_verdicts
from eyechart.reports.execution import format_disabled, format_performance
from eyechart.reports.html.charts import (
    build_charts,
    build_comparison_charts,
    collect_benchmarks,
)
from eyechart.reports.html.gallery import Gallery, build_gallery
from eyechart.reports.html.highlights import build_primary_tile, compare_with_chance, iter_tiles
from eyechart.reports.html.rendering import get_template_environment, truncate_table
from eyechart.reports.html.text import get_file_name
from eyechart.reports.runs import name_runs
from eyechart.reports.terminal import build_overview_table, describe_usage, has_partial_credit
from eyechart.runner.lifecycle import RunData
from eyechart.runner.run_directory import RunManifest
from eyechart.scoring.scorers.default import DEFAULT_SCORER

_SIGNATURE = b'<meta name="generator" content="eyechart">'
_MAX_PAGE_BYTES, _MAX_GALLERY_BYTES = 19_000_000, 16_000_000
_MAX_LIST_BYTES = 3_000_000  # of the full lists under the ranked charts, together
_MAX_CELLS, _MAX_TABLES, _MAX_NOTES, _MAX_FILES, _MAX_TILES = 16_000, 40, 30, 12, 5


def write_report(path: Path | str, runs: Sequence[RunData], *, thumbnails: bool = True) -> None:
    """Write one page on `runs`, with their comparison if there are several."""
    scored_runs = name_runs(runs)
    comparison = compare_runs(scored_runs) if len(runs) > 1 else None
    groups = [[keyed.run for keyed in group] for group in comparison.benchmarks] if comparison else [scored_runs]
    directory = resources.files(__package__) / "templates"
    script = (directory / "gallery.js").read_text(encoding="utf-8")
    max_cells = _MAX_CELLS // (len(runs) + 1) if comparison else _MAX_CELLS
    comparison_section = comparison and {
        "verdicts": format_verdicts(comparison),
        "charts": [chart for chart in build_comparison_charts(comparison) if not chart.is_empty],
        "tables": _truncate_tables(build_comparison_tables(comparison), max_cells),
        "notes": _truncate_list(comparison.notes, _MAX_NOTES),
    }
    published: list[PublishedResults] = []
    for name, benchmark in collect_benchmarks(scored_runs).items():
        published += benchmark.report.compare_with_published([run for run in scored_runs if name in run.benchmarks])
    chart_groups = [build_charts(group, is_comparison=len(runs) > 1) for group in groups]
    list_count = sum(chart.kind in ("ranked", "top") for charts in chart_groups for chart in charts)
    render_page = partial(
        get_template_environment().get_template("page.html").render,
        runs=[_describe_run(run, data.manifest, max_cells) for run, data in zip(scored_runs, runs, strict=True)],
        comparison=comparison_section,
        chart_groups=chart_groups,
        max_list_bytes=_MAX_LIST_BYTES // max(list_count, 1),
        published=published,
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        style=Markup((directory / "report.css").read_text(encoding="utf-8")),
    )
    remaining_bytes = _MAX_PAGE_BYTES - len(render_page(gallery=Gallery(Markup(), "")).encode())
    previous_reports = {index: run.folder / "report.html" for index, run in enumerate(runs) if run.folder}
    max_bytes = min(_MAX_GALLERY_BYTES, remaining_bytes)
    gallery = build_gallery(scored_runs, comparison, max_bytes, previous_reports if thumbnails else None)
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(render_page(gallery=gallery).encode())


def is_report(path: Path) -> bool:
    """Return whether the file is a previous report or is empty, and so may be replaced."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1024)
        return _SIGNATURE in head or not head
    return False


def _describe_run(run: ScoredRun, manifest: RunManifest | None, max_cells: int) -> dict[str, object]:
    """Return the variables that page.html reads from an item of `runs`."""
    summary = run.summary
    metrics = get_run_metrics(run.benchmarks, run.answers)
    notes = dict.fromkeys([*summary.notes, *(manifest.notes if manifest else [])])
    return {
        "name": run.name,
        "summary": summary,
        "badges": list_badges(summary.complete, run.is_sample),
        "has_partial_credit": has_partial_credit(summary),
        "sources": _list_sources(run, manifest),
        "date": manifest and manifest.started[:10],
        "primary": build_primary_tile(summary, metrics[0]),
        "chance": compare_with_chance(summary),
        "tiles": [tile for tile in iter_tiles(run, metrics) if tile.estimate.value is not None][:_MAX_TILES],
        "notes": _truncate_list(list(notes), _MAX_NOTES),
        "tables": _truncate_tables([build_overview_table(summary), *summary.tables], max_cells),
        "settings": list(_iter_settings(run, manifest)),
    }


def _list_sources(run: ScoredRun, manifest: RunManifest | None) -> list[str]:
    """Return the titles of the run's benchmarks and datasets, or else the names of its question files."""
    titles = [benchmark.title for _, benchmark in sorted(run.benchmarks.items()) if benchmark.title]
    titles += _truncate_list(list(run.summary.groups.get("dataset", ())), 3)
    return titles or _truncate_list([get_file_name(file.name) for file in manifest.inputs] if manifest else [], 2)


def _iter_settings(run: ScoredRun, manifest: RunManifest | None) -> Iterator[tuple[str, str]]:
    summary = run.summary
    yield "Model", summary.model
    defaults = RunSettings().to_manifest_dict()
    for name, value in (run.settings or {}).items():
        if value is not None and value != defaults.get(name) and (value or name in defaults):
            yield name.replace("_", " ").capitalize(), format_setting(value)
    identities = [benchmark.get_scorer_identity() for benchmark in run.benchmarks.values()]
    yield from (("Scorer", format_setting(item)) for item in identities if item["name"] != DEFAULT_SCORER.name)
    yield from describe_usage(summary).items()
    if manifest and manifest.execution:
        yield "Engine", format_performance(manifest.execution)
        yield from (("Disabled", reason) for reason in format_disabled(manifest.execution))
    if manifest:
        files = [f"{file.name} (SHA-256 {file.sha256[:12]})" for file in manifest.inputs]
        yield from (("File", file) for file in _truncate_list(files, _MAX_FILES))
        yield "Started", manifest.started
        yield "Libraries", ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())


def _truncate_tables(tables: Sequence[ResultTable], max_cells: int) -> list[ResultTable]:
    """Keep the short tables complete, and divide the rest of `max_cells` equally among the long ones."""
    results = list(tables[:_MAX_TABLES])
    indices = sorted(range(len(results)), key=lambda index: len(results[index].rows) * len(results[index].columns))
    for done_count, index in enumerate(indices):
        width = len(results[index].columns) or 1
        results[index] = truncate_table(results[index], max(2, max_cells // (len(results) - done_count) // width))
        max_cells -= len(results[index].rows) * width
    if titles := _truncate_list([table.title for table in tables[_MAX_TABLES:]], _MAX_NOTES):
        rows: list[list[Cell]] = [[title] for title in titles]
        results.append(ResultTable("Further tables in summary.json", ["Title"], rows))
    return results


def _truncate_list(items: list[str], max_items: int) -> list[str]:
    return items if len(items) <= max_items else [*items[:max_items], f"and {len(items) - max_items:,} more"]
