"""FG-BMK's human-oriented benchmark (arXiv 2504.14988)."""

from eyechart.benchmarks.base import Benchmark, ReportSpec, ResultFileFormat
from eyechart.benchmarks.fgbmk import charts, metrics, questions, results, rows

FGBMK = Benchmark(
    name="fgbmk",
    title="FG-BMK",
    can_read=rows.can_read_questions,
    read_questions=questions.read_questions,
    analyze_answers=metrics.analyze_answers,
    result_format=ResultFileFormat(
        can_read=rows.can_read_answers, read_answers=results.read_answers, write_answers=results.write_answers
    ),
    report=ReportSpec(build_charts=charts.build_charts, charted_tags=("level",)),
)
