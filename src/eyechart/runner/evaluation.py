"""`eyechart run`, from the arguments to scored answers."""

import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from eyechart.benchmarks.base import Benchmark
from eyechart.benchmarks.dataset import Dataset, filter_by_tag, read_dataset
from eyechart.benchmarks.discovery import resolve_source
from eyechart.benchmarks.read_options import make_read_options, read_prompt_templates
from eyechart.benchmarks.registry import is_builtin, load_benchmark, replace_scorers
from eyechart.cancellation import cancel_on_interrupt
from eyechart.config.run import RunSettings
from eyechart.dataframes import add_tag_columns, iter_json_lines, iter_records
from eyechart.errors import SettingError, format_flag
from eyechart.files import compute_digest
from eyechart.models.registry import AnyModel, get_provider
from eyechart.models.session import ModelSession
from eyechart.runner.image_confinement import is_remote_model, require_confined_dataset
from eyechart.runner.lifecycle import RunRecorder
from eyechart.runner.runner import Runner
from eyechart.runner.sampling import QuestionSampler
from eyechart.runner.scoring import AnswerScorer
from eyechart.runner.variations import uses_masks
from eyechart.types import NEUTRAL_SAMPLING, Question, Request

logger = logging.getLogger(__name__)

_PREVIEW_COUNT = 3


class Evaluation:
    """The validated settings and the questions of one run."""

    def __init__(
        self, arguments: Sequence[str | Path | Benchmark], model: AnyModel, keywords: Mapping[str, Any]
    ) -> None:
        keywords = {name: value for name, value in keywords.items() if value is not None}
        benchmark = load_benchmark(keywords["benchmark"]) if "benchmark" in keywords else None
        sources = [resolve_source(argument, benchmark) for argument in arguments]
        named_benchmarks = {item.name: item for _, item in sources if item}
        settings = RunSettings.from_keywords(_merge_default_settings(list(named_benchmarks.values()), keywords))
        uses_masks(settings)
        if get_provider(model):
            _warn_of_unsent_settings(keywords, settings)
        options = make_read_options(settings)
        if settings.wording:
            options = replace(options, prompt_templates=read_prompt_templates(Path(settings.wording), named_benchmarks))
        dataset = read_dataset(sources, options, settings.allow_images)
        if is_remote_model(model, settings.base_url):
            require_confined_dataset(dataset, sources, options, settings)
        _validate_group_tags(dataset)
        questions = filter_by_tag(dataset.questions, "lang", settings.lang, "--lang")
        questions = filter_by_tag(questions, "task", settings.questions, "--questions")
        benchmarks = {name: dataset.benchmarks[name] for name in questions["format"].unique().sort()}
        self._model = model
        self._settings = settings
        self._dataset = replace(dataset, questions=questions, benchmarks=replace_scorers(benchmarks, settings.scorer))
        file_digests = [file.sha256 for file in dataset.files]
        self._content = [file_digests, options.prompt_templates, options.columns, options.answer_as]

    def plan_requests(self) -> tuple[int, int, list[Request]]:
        """Return the question count, the count of calls still to make and the first requests. No model is called."""
        with ModelSession() as session:
            sampler, runner = self._open_runner(session)
            session.cancellation.reason = "a dry run"
            runner.client.ignore_replies_before(time.time() if self._settings.fresh else 0)
            answers = sampler.collect_answers(runner.answer_questions, runner)
        if self._settings.margin and runner.skipped_count:
            logger.warning("--margin works in rounds, and these counts reach only to the end of the next one.")
        questions = iter_records(sampler.first_questions.head(_PREVIEW_COUNT), Question)
        return answers.height, runner.skipped_count, list(map(sampler.request_factory.make_request, questions))

    def generate_answers(self, recorder: RunRecorder) -> pl.DataFrame:
        """Start the run in `recorder` and return its scored answers. Raises ModelError if the model gave no reply."""
        settings, dataset = self._settings, self._dataset
        with ModelSession(settings.max_cost) as session:
            sampler, runner = self._open_runner(session)
            client = runner.client
            fingerprint_fields = settings.get_fingerprint_fields() | _identify_custom_code(dataset)
            manifest = recorder.start_run(
                dataset.benchmarks,
                dataset.names,
                sampler.image_digests,
                model=client.name,
                identity=client.identity,
                settings=settings.to_manifest_dict(),
                inputs=dataset.files,
                fingerprint=compute_digest([self._content, client.identity, fingerprint_fields]),
                clusters=dataset.questions["cluster"].n_unique(),
                clusters_asked=sampler.first_questions["cluster"].n_unique(),
                fresh_since=time.time() if settings.fresh else None,
            )
            client.ignore_replies_before(manifest.fresh_since or 0)

            def answer_questions(questions: pl.DataFrame) -> pl.DataFrame:
                with session.show_progress(questions.height):
                    return runner.answer_questions(questions)

            with cancel_on_interrupt(session.cancellation):
                answers = sampler.collect_answers(answer_questions, runner)
            statistics = client.backend.get_statistics()
        session.raise_if_failed()
        session.log_cost()
        if statistics and any(statistics.modes.values()):
            manifest.execution = statistics
        manifest.new_replies, manifest.reused_replies = client.received_count, client.reused_count
        manifest.served_by = sorted(client.versions)
        if settings.margin:
            manifest.clusters_asked = answers["cluster"].n_unique()
        return answers

    def _open_runner(self, session: ModelSession) -> tuple[QuestionSampler, Runner]:
        _warn_of_ignored_settings(self._dataset.questions, self._settings)
        sampler = QuestionSampler(self._dataset, self._settings, session.store)
        client = session.open_client(self._model, self._settings)
        scorer = AnswerScorer(self._dataset.benchmarks, self._dataset.names)
        return sampler, Runner(client, sampler.request_factory, scorer, context_mode=self._settings.context_mode)


def _merge_default_settings(benchmarks: Sequence[Benchmark], keywords: Mapping[str, Any]) -> dict[str, Any]:
    defaults = [{**benchmark.default_settings, **keywords} for benchmark in benchmarks] or [dict(keywords)]
    if any(values != defaults[0] for values in defaults):
        raise SettingError("these benchmarks have different default settings; run them separately")
    return defaults[0]


def _validate_group_tags(dataset: Dataset) -> None:
    """A misspelled `group_tag` would turn a mean over groups into a mean over questions."""
    for name, benchmark in dataset.benchmarks.items():
        if is_builtin(benchmark):
            continue
        questions = dataset.questions.filter(format=name)
        for metric in benchmark.get_metrics(questions):
            tag = metric.group_tag
            if tag and add_tag_columns(questions, tag)[f"tag:{tag}"].is_null().all():
                raise SettingError(f"the metric {metric.name} has group_tag={tag!r}, but no question has that tag")


def _identify_custom_code(dataset: Dataset) -> dict[str, Any]:
    """Return the fingerprint fields for custom benchmarks and scorers. A scorer counts by name alone."""
    fields: dict[str, Any] = {}
    for name, benchmark in dataset.benchmarks.items():
        if benchmark.scorer_reference not in (None, "default"):
            fields["scorer"] = benchmark.get_scorer_identity()["name"]
        if not is_builtin(benchmark):
            digest = hashlib.sha256()
            for lines in iter_json_lines(dataset.questions.select("id", "prompt", "system", "options", "gold")):
                digest.update(lines.encode())
            fields[f"benchmark {name}"] = [benchmark.version, digest.hexdigest()]
    return fields


def _warn_of_unsent_settings(keywords: Mapping[str, Any], settings: RunSettings) -> None:
    """A neutral value has the request key of an unset one, so it cannot be sent to override a server's default."""
    for name, neutral_value in NEUTRAL_SAMPLING.items():
        if name in keywords and getattr(settings, name) == neutral_value:
            logger.warning(
                "%s %g is the default and is not sent, except to vLLM, SGLang and llama.cpp. --api-field can send it.",
                format_flag(name),
                neutral_value,
            )


def _warn_of_ignored_settings(questions: pl.DataFrame, settings: RunSettings) -> None:
    if settings.context_mode and questions["chain"].is_null().all():
        logger.warning("--context-mode changes nothing here: no question is part of a chain.")
    if settings.method != "likelihood":
        return
    if count := questions["kind"].is_in(["short", "multiselect"]).sum():
        logger.warning(
            "%s short-answer or multi-select questions have no single option, so they are generated.", f"{count:,}"
        )
    if names := settings.to_sampling_params().get_sampling_parameters():
        logger.warning("--method likelihood compares the options without %s.", ", ".join(map(format_flag, names)))
