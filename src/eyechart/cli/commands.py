"""The subcommands. Each calls the function of the same name and prints its result."""

from typing import Annotated, Any

from typer import Argument, Option

import eyechart
from eyechart.cli.options import add_setting_flags
from eyechart.cli.output import exit_with_status, print_message, print_result, print_runs
from eyechart.config.build import AuditSettings, BuildSettings
from eyechart.config.common import BenchmarkSettings, ReportCommandSettings, ScoringSettings
from eyechart.config.encoder import EncoderSettings, RetrievalSettings
from eyechart.config.run import RunSettings
from eyechart.config.synthesis import SynthesisSettings

_MODEL_HELP = "A Hub id, a directory, openai:MODEL, azure:DEPLOYMENT, gemini:MODEL or package.module:Class."
_ENCODER_HELP = "A Hub id, a directory, timm:NAME, open_clip:ARCHITECTURE/TAG or package.module:Class."
_DATASET_HELP = "Benchmark files, directories or hf:owner/name."
_SPLIT_HELP = "A directory with train.csv and test.csv, or with a subdirectory for each class."
_DISAGREEMENTS_HELP = "List the questions on which runs disagree in a new .csv or .xlsx file."
_Encoder = Annotated[str, Option("--model", metavar="NAME", help=_ENCODER_HELP)]
_RunDirectory = Annotated[str | None, Option(metavar="DIR", help="The run directory. Default: a new one under runs/.")]
_Runs = Annotated[list[str], Argument(metavar="RUN...", help="Run directories or result files.")]
_ReportPath = Annotated[str | None, Option(metavar="FILE", help="Default: report.html in the run, or comparison.html.")]
_Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def demo(out: _RunDirectory = None) -> None:
    """Run a small bundled benchmark on a small local model."""
    print_runs([eyechart.demo(out=out)])


@add_setting_flags(RunSettings)
def run(
    paths: Annotated[list[str], Argument(metavar="NAME_OR_PATH...", help=_DATASET_HELP)],
    model: Annotated[str, Option("--model", metavar="NAME", help=_MODEL_HELP)],
    out: _RunDirectory = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the first prompts and count the calls.")] = False,
    **settings: Any,
) -> None:
    """Evaluate a model on a benchmark and write a run directory."""
    if dry_run:
        print_result(eyechart.run(paths, model=model, dry_run=True, **settings))
    else:
        print_runs([eyechart.run(paths, model=model, out=out, dry_run=False, **settings)])


@add_setting_flags(ScoringSettings)
def score(runs: _Runs, as_json: _Json = False, **settings: Any) -> None:
    """Score runs or result files again, without a model."""
    results = eyechart.score(runs, **settings)
    print_runs(results if isinstance(results, list) else [results], as_json=as_json)


@add_setting_flags(BenchmarkSettings)
def compare(
    runs: _Runs,
    as_json: _Json = False,
    disagreements: Annotated[str | None, Option(metavar="FILE", help=_DISAGREEMENTS_HELP)] = None,
    **settings: Any,
) -> None:
    """Test which run is better, on the questions that the runs share."""
    result = eyechart.compare(runs, disagreements=disagreements, **settings)
    print_result(result.to_dict() if as_json else result, as_json=as_json)
    exit_with_status(result.complete)


@add_setting_flags(ReportCommandSettings)
def report(runs: _Runs, out: _ReportPath = None, **settings: Any) -> None:
    """Write a self-contained HTML report. Several runs are also compared."""
    result = eyechart.report(runs, out=out, **settings)
    print_result(result)
    exit_with_status(result.complete)


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run directory.")],
    format: Annotated[str, Option("--format", metavar="NAME", help="xlsx, csv or the name of the run's benchmark.")],
    out: Annotated[str | None, Option(metavar="PATH", help="A file or a directory; required by most formats.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that exist with other content.")] = False,
) -> None:
    """Write a run's answers as the benchmark's official result files, or as a table."""
    result = eyechart.export(run, format=format, out=out, overwrite=overwrite)
    for path in result.files:
        print_message(f"Wrote {path}")
    exit_with_status(result.complete)


@add_setting_flags(AuditSettings)
def audit(
    paths: Annotated[list[str], Argument(metavar="PATH...", help=f"{_DATASET_HELP} Or: {_SPLIT_HELP}")],
    as_json: _Json = False,
    **settings: Any,
) -> None:
    """Check a benchmark for errors, without a model. Exits with 1 if it has any."""
    result = eyechart.audit(paths, **settings)
    print_result(result, as_json=as_json)
    exit_with_status(result.passed)


@add_setting_flags(BuildSettings)
def build(
    source: Annotated[str, Argument(metavar="SOURCE", help=f"A recipe, a table or a catalogue. Or: {_SPLIT_HELP}")],
    out: Annotated[str, Option("--out", metavar="DIR", help="The directory of the new benchmark.")],
    as_json: _Json = False,
    **settings: Any,
) -> None:
    """Build a benchmark from a catalogue or from labeled images."""
    result = eyechart.build(source, out=out, **settings)
    print_result(result.record if as_json else result, as_json=as_json)


@add_setting_flags(SynthesisSettings)
def synthesize(
    images: Annotated[list[str] | None, Argument(help="Image files, directories or JSON lists of paths.")] = None,
    model: Annotated[str | None, Option("--model", metavar="NAME", help=_MODEL_HELP)] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The output directory. Reuse it to resume.")] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Search settings in a TOML or JSON file.")] = None,
    as_json: _Json = False,
    **settings: Any,
) -> None:
    """Search images for perception, bridge and connotation chains, and write them as training data."""
    result = eyechart.synthesize(images or (), model=model, out=out, config=config, **settings)
    print_result(result.summary if as_json else result, as_json=as_json)
    exit_with_status(result.summary.complete)


@add_setting_flags(EncoderSettings)
def probe(
    directories: Annotated[list[str], Argument(metavar="SPLIT_DIR...", help=f"{_SPLIT_HELP} Several make one probe.")],
    model: _Encoder,
    out: _RunDirectory = None,
    **settings: Any,
) -> None:
    """Fit a linear probe on a vision encoder's features, and evaluate it."""
    print_runs([eyechart.probe(directories, model=model, out=out, **settings)])


@add_setting_flags(RetrievalSettings)
def retrieve(
    directory: Annotated[str, Argument(metavar="SPLIT_DIR", help=_SPLIT_HELP)],
    model: _Encoder,
    out: _RunDirectory = None,
    **settings: Any,
) -> None:
    """Rank the train images for each test image with a vision encoder, and score the rankings."""
    print_runs([eyechart.retrieve(directory, model=model, out=out, **settings)])


COMMANDS = (demo, run, score, compare, report, export, audit, build, synthesize, probe, retrieve)
