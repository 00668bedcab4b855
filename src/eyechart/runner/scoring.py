"""Scoring of a run's answers, and the record of how they were scored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct

from eyechart.benchmarks.base import Benchmark, Benchmarks
from eyechart.benchmarks.registry import BENCHMARKS, load_benchmark
from eyechart.dataframes import CHUNK_ROWS
from eyechart.errors import SettingError
from eyechart.scoring.extraction import Vocabulary
from eyechart.scoring.scorers.base import SCORERS, Scorer, ScoringContext, apply_scorer, make_scorer
from eyechart.scoring.scorers.default import DEFAULT_SCORER
from eyechart.text import split_reasoning
from eyechart.types import LETTERS, Answer, Score


class AnswerScorer:
    """Scores each answer in place with the scorer of its benchmark."""

    def __init__(self, benchmarks: Benchmarks, vocabularies: Mapping[str, Sequence[str]]) -> None:
        self._scorers = {name: make_scorer(benchmark.scorer) for name, benchmark in benchmarks.items()}
        self._context = ScoringContext({name: Vocabulary(names) for name, names in vocabularies.items()})

    def score_batch(self, answers: Iterable[Answer]) -> None:
        for name, group in groupby(answers, attrgetter("format")):
            apply_scorer(self._scorers.get(name, DEFAULT_SCORER), list(group), self._context)

    def iter_scored(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        for batch in batched(answers, CHUNK_ROWS, strict=False):
            self.score_batch(batch)
            yield from batch


def format_history_answer(answer: Answer) -> str:
    """Return the assistant message that later steps of a chain see: the prediction or the reply, never the gold."""
    if answer.kind == "choice" and answer.option_style == "named":
        options_by_letter = dict(zip(LETTERS, answer.options, strict=False))
        if answer.prediction in options_by_letter:
            return options_by_letter[answer.prediction]
    # A short answer's prediction is spelled as the gold is, so the reply is shown instead.
    prediction = None if answer.kind == "short" else answer.prediction
    return prediction or split_reasoning(answer.reply or "")[1].strip() or "(no answer)"


class BenchmarkRecord(Struct, kw_only=True, omit_defaults=True):
    """A benchmark and its scorer in run.json. The references are those of `Benchmark`."""

    version: int | str
    reference: str
    scorer: dict[str, Any]  # its name, version and arguments
    scorer_reference: str | None = None

    @property
    def is_builtin(self) -> bool:
        return self.reference in BENCHMARKS.builtins and self.scorer_reference in (None, *SCORERS.builtins)


def record_benchmarks(benchmarks: Benchmarks) -> dict[str, BenchmarkRecord]:
    records = {}
    for name, benchmark in benchmarks.items():
        try:
            identity = msgspec.json.decode(msgspec.json.encode(benchmark.get_scorer_identity()))
        except TypeError as error:
            raise SettingError(f"the identity of {name}'s scorer must be JSON data ({error})") from error
        records[name] = BenchmarkRecord(
            version=benchmark.version,
            reference=benchmark.reference,
            scorer=identity,
            scorer_reference=benchmark.scorer_reference,
        )
    return records


@dataclass(frozen=True)
class StoredScorer:
    """Stands for the scorer that wrote a run's scores, where its code is not loaded."""

    identity: Mapping[str, Any]
    missing_flag: str
    reference: str | None

    @property
    def name(self) -> str:
        return str(self.identity.get("name"))

    def get_identity(self) -> Mapping[str, Any]:
        return self.identity

    def score_answers(self, answers: Sequence[Answer], context: ScoringContext) -> Sequence[Score]:
        flag = f"{self.missing_flag} {self.reference or 'package.module:name'}"
        raise SettingError(f"this run was scored by {self.name}; pass {flag} to import it")


def restore_benchmark(name: str, record: BenchmarkRecord, requested: Benchmark | None, is_rescoring: bool) -> Benchmark:
    """Return the benchmark that a run recorded as `name`, importing only code that the user has requested.

    A benchmark or scorer that is not imported is replaced by a placeholder whose scorer is a StoredScorer.
    A custom scorer is imported only if `is_rescoring`.
    """
    reference, scorer_reference = record.reference, record.scorer_reference
    if requested and requested.name == name:
        benchmark = requested
    elif reference and BENCHMARKS.is_approved(reference):
        benchmark = replace(load_benchmark(reference), name=name)
    else:
        placeholder = StoredScorer(record.scorer, "--benchmark", reference)
        return Benchmark(name=name, version=record.version, reference=reference, scorer=placeholder)
    scorer: Scorer = StoredScorer(record.scorer, "--scorer", scorer_reference)
    if is_rescoring or record.is_builtin:
        if scorer_reference is None:
            return benchmark
        if scorer_reference and SCORERS.is_approved(scorer_reference):
            scorer = make_scorer(scorer_reference)
    return replace(benchmark, scorer=scorer, scorer_reference=scorer_reference)


def is_placeholder(benchmark: Benchmark) -> bool:
    """Whether `restore_benchmark` did not import the benchmark, so that its metrics are unknown."""
    return isinstance(benchmark.scorer, StoredScorer) and benchmark.scorer.missing_flag == "--benchmark"
