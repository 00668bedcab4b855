"""Benchmark: a value that owns everything particular to one benchmark."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from eyechart.charts import Chart
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError
from eyechart.estimates import MetricReport, Summary
from eyechart.scoring.metrics.base import ACCURACY, Metric
from eyechart.scoring.scorers.base import ScoreFunction, Scorer, make_scorer
from eyechart.scoring.scorers.default import DEFAULT_SCORER
from eyechart.scoring.user_code import translate_errors
from eyechart.types import Answer, Question

# The summary's own entries, the keys of an entry in its `variations`, and the variations that `compare` lists.
_RESERVED_METRIC_NAMES = (
    *("variations", "unrotated", "files", "positions", "calibration", "distractors", "chains", "first_failing_level"),
    *("accuracy", "interval", "plain", "difference", "p_value", "questions", "incomplete", "rotated"),
    *("circular", "blind", "hint"),
)


@dataclass(frozen=True, kw_only=True)
class ResultFileFormat:
    """How to read and write a benchmark's official result files."""

    can_read: Callable[[Path, str], bool]  # given the path and the start of the file
    read_answers: Callable[[Path], Iterable[Answer]]  # with replies, which are scored afterwards
    write_answers: Callable[[pl.DataFrame, str, Path], list[Path]]  # (answers, model name, destination) -> files
    identify_run: Callable[[Path], tuple[Path, str]] | None = None  # a key and name shared by the files of one run
    directory_variable: str | None = None  # the environment variable with the default of `export --out`


@dataclass(frozen=True)
class PublishedResults:
    """The scores that a benchmark's authors published, beside the user's."""

    title: str
    credit: str
    charts: list[Chart]
    differences: list[str]  # between the protocols


def _add_nothing(runs: Sequence[ScoredRun]) -> Iterable[Any]:
    """A default that, unlike a lambda, lets a Result be pickled."""
    return ()


@dataclass(frozen=True, kw_only=True)
class ReportSpec:
    """What a benchmark adds to the HTML report. Each function receives runs that have questions of the benchmark."""

    highlights: Mapping[str, str] = field(default_factory=dict)  # titles of the metrics to show beside the primary one
    level_names: Mapping[str, str] = field(default_factory=dict)  # of its chains
    build_charts: Callable[[Sequence[ScoredRun]], Iterable[Chart]] = _add_nothing
    charted_tags: Collection[str] = ()  # the tags that those charts cover, which get no generic chart
    compare_with_published: Callable[[Sequence[ScoredRun]], Iterable[PublishedResults]] = _add_nothing


@dataclass(frozen=True, kw_only=True, eq=False)
class Benchmark:
    """Only `name` is required. By default the files are read, and the replies scored, as a user's own table's are.

    Attributes:
        name: Stored in each question's `format`.
        version: Increment it when questions or metrics change.
        title: The name in the report, if not `name`.
        source: The file, directory or `hf:owner/name` that `eyechart run NAME` reads.
        convert_row: Returns the Question for a row of a table, or None to skip it. Image paths may be relative.
        read_questions: For files that are not tables: yields the row number and Question of each question.
        can_read: Whether a file, given its path and the start of its text, is a question file of this benchmark.
        prompt_templates: The prompt text that `--wording` may replace.
        default_settings: Keywords of `eyechart.run`, such as `max_tokens`, that apply unless the user sets them.
        scorer: A Scorer, or a function from an Answer to a Score or to a number from 0 to 1.
        primary_metric: The headline, or a function that selects it from the questions.
        metrics: Further metrics for the summary, the variations and `compare`.
        analyze_answers: Returns further breakdowns of the answers to the original questions.
        result_format: The format of the official result files, for `score` and `export`.
        report: Its additions to the HTML report.
        reference: Set on loading: the registry name or `package.module:name` of this benchmark, if it has one.
        scorer_reference: The same for a scorer that replaces its own; None if none does.
    """

    name: str
    version: int | str = 1
    title: str = ""
    source: str | Path | None = None
    convert_row: Callable[[dict[str, Any]], Question | None] | None = None
    read_questions: Callable[[Path, ReadOptions], Iterable[tuple[int, Question]]] | None = None
    can_read: Callable[[Path, str], bool] | None = None
    prompt_templates: Mapping[str, str] = field(default_factory=dict)
    default_settings: Mapping[str, Any] = field(default_factory=dict)
    scorer: Scorer | ScoreFunction = DEFAULT_SCORER
    primary_metric: Metric | Callable[[pl.DataFrame], Metric] = ACCURACY
    metrics: Sequence[Metric] = ()
    analyze_answers: Callable[[pl.DataFrame], MetricReport] | None = None
    result_format: ResultFileFormat | None = None
    report: ReportSpec = field(default_factory=ReportSpec)
    reference: str = ""
    scorer_reference: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metrics, Sequence):
            raise InputError(f"`metrics` of the benchmark {self.name} must be a list, not {self.metrics!r:.80}")
        is_selected = callable(self.primary_metric) and not isinstance(self.primary_metric, type)
        self._validate_metrics(self.metrics if is_selected else [self.primary_metric, *self.metrics])

    def get_metrics(self, rows: pl.DataFrame) -> list[Metric]:
        """Return the metrics for these questions or answers, with the primary one first."""
        with translate_errors(f"primary_metric of the benchmark {self.name}"):
            primary = self.primary_metric if isinstance(self.primary_metric, Metric) else self.primary_metric(rows)
        self._validate_metrics([primary])
        return list(dict.fromkeys([primary, *self.metrics]))

    def get_scorer_identity(self) -> dict[str, Any]:
        scorer = make_scorer(self.scorer)
        with translate_errors(f"get_identity of the scorer {scorer.name}"):
            return {"name": scorer.name, **scorer.get_identity()}

    def _validate_metrics(self, metrics: Iterable[object]) -> None:
        metrics_by_name: dict[str, Metric] = {}
        for metric in metrics:
            if not isinstance(metric, Metric):
                raise InputError(f"a metric of the benchmark {self.name} must be a Metric instance, not {metric!r:.80}")
            if not metric.is_builtin_accuracy and metric.name in _RESERVED_METRIC_NAMES:
                raise InputError(f"the metric name `{metric.name}` is reserved; rename it in the benchmark {self.name}")
            if metrics_by_name.setdefault(metric.name, metric) is not metric and not metric.is_builtin_accuracy:
                raise InputError(f"the benchmark {self.name} has two metrics named `{metric.name}`; rename one")


Benchmarks = Mapping[str, Benchmark]  # those of one run, by name


def get_run_metrics(benchmarks: Benchmarks, rows: pl.DataFrame) -> list[Metric]:
    """Return a run's metrics, with the primary one first. A run of several benchmarks has only accuracy."""
    return next(iter(benchmarks.values())).get_metrics(rows) if len(benchmarks) == 1 else [ACCURACY]


@dataclass(frozen=True)
class ScoredRun:
    """One run in a comparison or a report."""

    name: str  # unique among the runs
    summary: Summary
    answers: pl.DataFrame = field(repr=False)
    benchmarks: Benchmarks = field(repr=False)
    settings: Mapping[str, Any] | None = None  # None for a result file, which records none

    @property
    def is_sample(self) -> bool:
        return self.summary.sample is not None
