"""Lookup of benchmarks by name or by the content of a file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from eyechart.benchmarks.base import Benchmark, Benchmarks
from eyechart.errors import SettingError
from eyechart.files import read_file_head
from eyechart.registry import Registry
from eyechart.scoring.scorers.base import make_scorer

# The first built-in benchmark that can read a file reads it, so the most general ones come later.
BENCHMARKS = Registry(
    "benchmark",
    {
        "hvcu": "eyechart.benchmarks.hvcu:HVCU",
        "heritage": "eyechart.benchmarks.heritage:HERITAGE",
        "fgbmk": "eyechart.benchmarks.fgbmk:FGBMK",
        "native": "eyechart.benchmarks.table:NATIVE",
        "table": "eyechart.benchmarks.table:TABLE",
        "probe": "eyechart.benchmarks.probe:PROBE",
        "retrieval": "eyechart.benchmarks.retrieval:RETRIEVAL",
    },
)


def load_benchmark(benchmark: object) -> Benchmark:
    """Return a Benchmark, given one or a name in `BENCHMARKS`. Raises SettingError."""
    reference = benchmark if isinstance(benchmark, str) else ""
    if reference:
        benchmark = BENCHMARKS.load_object(reference)
    if not isinstance(benchmark, Benchmark):
        raise SettingError(
            f"{reference or '`benchmark`'} must be an eyechart.Benchmark, not {type(benchmark).__name__}"
        )
    return replace(benchmark, reference=reference)


@cache
def get_builtin_benchmarks() -> Benchmarks:
    return {name: load_benchmark(name) for name in BENCHMARKS.builtins}


def select_builtin_benchmarks(names: Iterable[str]) -> Benchmarks:
    """Return the built-in benchmarks of these names. Any other name gets a benchmark with only the defaults."""
    return {name: get_builtin_benchmarks().get(name) or Benchmark(name=name) for name in sorted(names)}


def is_builtin(benchmark: Benchmark) -> bool:
    return benchmark.reference in BENCHMARKS.builtins


def detect_benchmark(path: Path) -> Benchmark | None:
    """Return the built-in benchmark of which `path` is a question file, if any."""
    head = read_file_head(path)
    candidates = get_builtin_benchmarks().values()
    return next((benchmark for benchmark in candidates if benchmark.can_read and benchmark.can_read(path, head)), None)


def replace_scorers(benchmarks: Benchmarks, scorer: object) -> Benchmarks:
    """Return the benchmarks with `scorer`, as `make_scorer` takes it. None changes nothing."""
    if scorer is None:
        return benchmarks
    reference = scorer if isinstance(scorer, str) else ""
    instance = make_scorer(scorer)
    return {name: replace(item, scorer=instance, scorer_reference=reference) for name, item in benchmarks.items()}
