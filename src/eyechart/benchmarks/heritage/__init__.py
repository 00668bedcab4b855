"""ChinaHeritaQA: seven tasks on images of heritage sites, each question in Chinese and in English."""

from pathlib import Path

from eyechart.benchmarks.base import Benchmark, ReportSpec, ResultFileFormat
from eyechart.benchmarks.heritage import charts, metrics, questions, results


def _identify_run(path: Path) -> tuple[Path, str]:
    """One directory has the result files of one model."""
    return path.parent, path.parent.name


HERITAGE = Benchmark(
    name="heritage",
    title="ChinaHeritaQA",
    can_read=questions.can_read_questions,
    read_questions=questions.read_questions,
    prompt_templates=questions.PROMPT_TEMPLATES,
    analyze_answers=metrics.analyze_answers,
    result_format=ResultFileFormat(
        can_read=results.can_read_answers,
        read_answers=results.read_answers,
        write_answers=results.write_answers,
        identify_run=_identify_run,
    ),
    report=ReportSpec(
        highlights={"accuracy_cn": "In Chinese", "accuracy_en": "In English"},
        build_charts=charts.build_charts,
        charted_tags=("task", "lang"),
        compare_with_published=charts.compare_with_published,
    ),
)
