"""From scored answers to their Summary."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import attrgetter

import msgspec
import polars as pl

from eyechart.benchmarks.base import Benchmark, Benchmarks, get_run_metrics
from eyechart.benchmarks.registry import is_builtin, select_builtin_benchmarks
from eyechart.dataframes import IS_ORIGINAL, get_tag_columns, iter_answers
from eyechart.estimates import AccuracyStatistics, Estimate, MetricReport, ResultTable, SamplingInfo, Summary
from eyechart.models.cost import Prices
from eyechart.runner.run_directory import RunManifest
from eyechart.runner.scoring import format_history_answer
from eyechart.scoring.clusters import compute_content_clusters
from eyechart.scoring.metrics.accuracy import compute_accuracy, compute_accuracy_by
from eyechart.scoring.metrics.base import ACCURACY, compute_units, estimate_metric
from eyechart.scoring.metrics.calibration import compute_calibration_metrics
from eyechart.scoring.metrics.chains import compute_chain_metrics
from eyechart.scoring.metrics.diagnostics import compute_baseline_metrics, compute_position_metrics
from eyechart.scoring.metrics.distractors import compute_distractor_metrics
from eyechart.scoring.metrics.variations import compute_variation_metrics, drop_repeated_rotations
from eyechart.scoring.metrics.yes_no import compute_yes_no_metrics
from eyechart.scoring.user_code import convert_struct, translate_errors
from eyechart.stats.intervals import correct_for_population

MAX_GROUP_VALUES = 20_000  # a tag with more values is an identifier, not a group
_MAX_LISTED_ERRORS = 3


def summarize_run(answers: pl.DataFrame, manifest: RunManifest, benchmarks: Benchmarks) -> Summary:
    """Return the summary of the answers, with the cost and sampling information that only the manifest has."""
    settings = manifest.settings
    summary = summarize_answers(answers, manifest.model, benchmarks, is_circular=settings.get("circular", False))
    if prices := Prices.from_settings(settings):
        cached_tokens = int(answers["cached_tokens"].cast(pl.Int64).sum())
        summary.cost = prices.compute_cost(summary.input_tokens, summary.output_tokens, cached_tokens)
        summary.currency = prices.currency
    summary.new_replies, summary.reused_replies = manifest.new_replies, manifest.reused_replies
    if manifest.clusters_asked < manifest.clusters:
        _add_sampling_info(summary, manifest)
    elif settings.get("margin"):
        summary.notes.append(f"--margin {settings['margin']:g} took every image, so this is the full run.")
    if settings.get("hint") and not (answers["variant"] == "hint").any():
        summary.notes.append("--hint changes nothing here: no question has a known wrong answer.")
    if len(manifest.served_by) > 1:
        summary.notes.append(f"The server answered with several versions: {', '.join(manifest.served_by)}.")
    return summary


def _add_sampling_info(summary: Summary, manifest: RunManifest) -> None:
    sample_size, seed, margin = manifest.clusters_asked, manifest.settings["seed"], manifest.settings.get("margin")
    estimate = correct_for_population(summary.primary_estimate, sample_size / manifest.clusters)
    summary.sample = SamplingInfo(
        clusters=sample_size, of=manifest.clusters, seed=seed, margin=margin, interval=estimate.interval
    )
    note = f"A random sample: {sample_size:,} of {manifest.clusters:,} images, seed {seed}."
    if margin and estimate.interval:
        if summary.headline == ACCURACY.name:
            summary.interval = estimate.interval
        else:
            summary.intervals[summary.headline] = estimate.interval
        precision = "within" if estimate.half_width <= margin else "and is not yet within"
        note += f" The headline's interval is for the full run's {summary.headline}, {precision} ±{margin:g}."
    summary.notes.insert(0, note)


def summarize_answers(
    answers: pl.DataFrame, model: str, benchmarks: Benchmarks | None = None, *, is_circular: bool = False
) -> Summary:
    """Return the summary of scored answers. `benchmarks` defaults to the built-in ones that the answers name."""
    benchmarks = benchmarks or select_builtin_benchmarks(answers["format"].unique())
    answers = answers.with_columns(compute_content_clusters(answers))
    originals = answers.filter(IS_ORIGINAL)
    metrics = get_run_metrics(benchmarks, originals)
    summary = Summary(
        **msgspec.structs.asdict(compute_accuracy(originals)),
        model=model,
        complete=not (answers["status"] == "error").any(),
        ungraded=int((originals["status"] == "ungraded").sum()),
        cut=int((originals["finish_reason"] == "length").sum()),
        input_tokens=int(answers["input_tokens"].cast(pl.Int64).sum()),
        output_tokens=int(answers["output_tokens"].cast(pl.Int64).sum()),
        headline=metrics[0].name,
        value_range=metrics[0].value_range,
        groups=_compute_groups(originals),
    )
    summary.notes += _iter_warnings(answers, summary)
    reports = {
        name: _analyze_benchmark(item, originals.filter(format=name)) for name, item in sorted(benchmarks.items())
    }
    _qualify_duplicate_names(reports)
    generic_reports = [
        _analyze_files(originals, benchmarks),
        compute_chain_metrics(originals),
        compute_yes_no_metrics(originals),
        compute_variation_metrics(answers, metrics, is_circular=is_circular),
        compute_position_metrics(drop_repeated_rotations(answers.filter(variant=""))),
        compute_distractor_metrics(originals),
        compute_baseline_metrics(originals),
        compute_calibration_metrics(originals),
        _find_stale_histories(answers),
    ]
    for report in (*reports.values(), *generic_reports):
        # A benchmark's own metric, such as its `f1`, takes precedence over a generic one of the same name.
        summary.intervals |= {name: value for name, value in report.intervals.items() if name not in summary.metrics}
        summary.metrics |= {name: value for name, value in report.metrics.items() if name not in summary.metrics}
        summary.tables += report.tables
        summary.notes += report.notes
    return summary


def _analyze_benchmark(benchmark: Benchmark, answers: pl.DataFrame) -> MetricReport:
    """Return the benchmark's own analysis, with a table of the declared metrics that the analysis lacks."""
    report = MetricReport()
    if benchmark.analyze_answers and is_builtin(benchmark):
        report = benchmark.analyze_answers(answers)
    elif benchmark.analyze_answers:
        with translate_errors(f"analyze_answers of the benchmark {benchmark.name}"):
            report = convert_struct(benchmark.analyze_answers(answers), MetricReport)
    table = ResultTable(benchmark.title or benchmark.name, ["Metric", "Value [95% interval]", "Range", "Units"], [])
    for metric in benchmark.get_metrics(answers):
        if not metric.is_builtin_accuracy and metric.name not in report.metrics:
            units = compute_units(metric, answers)
            estimate = estimate_metric(metric, units)
            report.add_estimate(metric.name, estimate)
            value_range = "{:g} to {:g}".format(*metric.value_range)
            table.rows.append([metric.title or metric.name, estimate, value_range, units["value"].count()])
    if table.rows:
        report.tables.insert(0, table)
    return report


def _qualify_duplicate_names(reports: Mapping[str, MetricReport]) -> None:
    """Rename each metric that several benchmarks report to `benchmark:metric`."""
    counts = Counter(name for report in reports.values() for name in report.metrics)
    for benchmark_name, report in reports.items():
        new_names = {name: f"{benchmark_name}:{name}" for name in report.metrics if counts[name] > 1}
        report.metrics = {new_names.get(name, name): value for name, value in report.metrics.items()}
        report.intervals = {new_names.get(name, name): value for name, value in report.intervals.items()}


def _analyze_files(answers: pl.DataFrame, benchmarks: Benchmarks) -> MetricReport:
    """Return each file's own primary metric and F1, which the pooled figures mix."""
    files = answers.filter(pl.col("file") != "").partition_by("file", "format", as_dict=True)
    table = ResultTable("Files", ["File", "Questions", "Metric", "Value", "F1 of yes/no"], [])
    metrics = {}
    for (name, benchmark_name), rows in files.items():
        metric = benchmarks[benchmark_name].get_metrics(rows)[0]
        estimate = estimate_metric(metric, compute_units(metric, rows))
        yes_no = compute_yes_no_metrics(rows)
        f1 = Estimate(yes_no.metrics.get("f1"), yes_no.intervals.get("f1"))
        table.rows.append([name, rows.height, metric.name, estimate, f1])
        metrics[name] = {
            "f1": f1.value,
            "f1_interval": estimate.interval if metric.name == "f1" else f1.interval,
            metric.name: estimate.value,
            "interval": estimate.interval,
        }
    return MetricReport(metrics={"files": metrics}, tables=[table]) if metrics else MetricReport()


def _compute_groups(answers: pl.DataFrame) -> dict[str, dict[str, AccuracyStatistics]]:
    groups = {}
    columns = {"kind": pl.col("kind")}
    if (answers["file"] != "").any():
        columns["file"] = pl.col("file")
    columns |= {f"tag:{tag}" if tag in columns else tag: value for tag, value in get_tag_columns(answers).items()}
    for tag, value in columns.items():
        rows = answers.select("cluster", "status", "score", group=value).drop_nulls("group")
        if rows["group"].n_unique() <= MAX_GROUP_VALUES:
            groups[tag] = {name: statistics for (name,), statistics in compute_accuracy_by(rows, "group").items()}
    return groups


def _iter_warnings(answers: pl.DataFrame, summary: Summary) -> Iterator[str]:
    errors = answers["error"].filter(answers["status"] == "error").fill_null("no reply")
    if len(errors):
        yield f"Incomplete: {len(errors):,} of {answers.height:,} questions have an error and count in no score."
        counts = errors.value_counts().sort("count", "error", descending=[True, False])
        for message, count in counts.head(_MAX_LISTED_ERRORS).iter_rows():
            yield f"{count:,} × {message}"
    if summary.cut:
        yield f"Truncated by the token limit: {summary.cut:,} of {summary.questions:,} replies. --max-tokens raises it."
    if summary.ungraded:
        yield f"Without a gold answer, so only predicted: {summary.ungraded:,} of {summary.questions:,} questions."


def _find_stale_histories(answers: pl.DataFrame) -> MetricReport:
    """Report the chains whose later steps were shown an earlier answer that is now extracted differently."""
    chains_with_history = answers["chain"].filter(answers["history"].list.len() > 0)
    conversation_key = ("chain", "variant", "rotation")
    steps = answers.filter(pl.col("chain").is_in(chains_with_history.implode())).sort(*conversation_key, "step")
    stale_chains = set()
    for _, conversation in groupby(iter_answers(steps.drop("cluster")), attrgetter(*conversation_key)):
        history: list[str] = []
        for answer in conversation:
            if answer.history and answer.history != tuple(history):
                stale_chains.add(str(answer.chain))
            history.append(format_history_answer(answer))
    if not stale_chains:
        return MetricReport()
    note = (
        f"In {len(stale_chains):,} chains an earlier answer is now read differently than later steps saw it; run again."
    )
    return MetricReport(metrics={"chains_with_stale_history": sorted(stale_chains)}, notes=[note])
