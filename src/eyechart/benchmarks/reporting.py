"""Helpers for the charts of a benchmark and for the comparison with its published results."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources

from eyechart.benchmarks.base import ScoredRun
from eyechart.charts import Chart
from eyechart.errors import format_flag
from eyechart.estimates import Estimate

COMMON_PROTOCOL_DIFFERENCES = (
    "The instructions around each question are in eyechart's own words, which may shift scores.",
    "eyechart's answer extraction finds answers that the authors' rule misses or misreads.",
    "A request that fails is excluded here and marks the run incomplete. The authors count it as wrong, or drop it.",
)
_PROTOCOL_SETTINGS = ("temperature", "max_tokens", "system", "wording", "collage", "processor", "adapter")


def list_badges(is_complete: bool, is_sample: bool) -> list[str]:
    """Return the qualifiers that must accompany a run's score."""
    return [badge for badge, applies in (("incomplete", not is_complete), ("sample", is_sample)) if applies]


def add_badges(name: str, is_complete: bool, is_sample: bool) -> str:
    return " ".join([name, *(f"[{badge}]" for badge in list_badges(is_complete, is_sample))])


def get_series_name(runs: Sequence[ScoredRun], run: ScoredRun, suffix: str = "") -> str:
    """Return the legend entry of `run`. A single run is not named, since the page's heading names it."""
    name = add_badges(run.name, run.summary.complete, run.is_sample) if len(runs) > 1 else ""
    return " · ".join(filter(None, (name, suffix)))


def get_published_row_name(run: ScoredRun) -> str:
    """Return a name that differs from that of a published row for the same model."""
    return add_badges(f"{run.name} (yours)", run.summary.complete, run.is_sample)


def read_published_rows(package: str) -> list[dict[str, str]]:
    text = (resources.files(package) / "published.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def build_heat_map(
    title: str, rows: Mapping[str, Mapping[str, Estimate]], published_names: Sequence[str], digits: int = 1
) -> Chart:
    annotations = dict.fromkeys(published_names, "published")
    return Chart("heat", title, rows, muted=published_names, annotations=annotations, digits=digits)


def iter_protocol_differences(run: ScoredRun, count: int, published_count: int, unit: str) -> Iterator[str]:
    """Yield a sentence if the run's number of units, or one of its settings, may differ from the authors'."""
    if count != published_count:
        yield f"{run.name} was asked {count:,} {unit}; the published rows are based on {published_count:,}."
    settings = run.settings or {}
    flags = [format_flag(name) for name in _PROTOCOL_SETTINGS if settings.get(name)]
    if settings.get("method") == "likelihood":
        flags.append("--method likelihood")
    if flags:
        yield f"{run.name} ran with {', '.join(flags)}, which may not match the authors' settings."
