"""HVCU-Bench: for each image a chain of questions, from perception through a bridge to connotation."""

from pathlib import Path

from eyechart.benchmarks.base import Benchmark, ReportSpec, ResultFileFormat
from eyechart.benchmarks.hvcu import metrics, published, questions, results


def _identify_run(path: Path) -> tuple[Path, str]:
    """The layout is RESULTS_DIR/<Task>/<mode>/<model>.json."""
    return path.parent.parent.parent, f"{path.stem} ({path.parent.name})"


HVCU = Benchmark(
    name="hvcu",
    title="HVCU-Bench",
    can_read=questions.can_read_questions,
    read_questions=questions.read_questions,
    prompt_templates=questions.PROMPT_TEMPLATES,
    primary_metric=metrics.SCORE,
    analyze_answers=metrics.analyze_answers,
    result_format=ResultFileFormat(
        can_read=results.can_read_answers,
        read_answers=results.read_answers,
        write_answers=results.write_answers,
        identify_run=_identify_run,
        directory_variable="RESULTS_DIR",
    ),
    report=ReportSpec(level_names=published.LEVEL_NAMES, compare_with_published=published.compare_with_published),
)
