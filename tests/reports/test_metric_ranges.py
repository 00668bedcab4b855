"""Numbers, axes and units of a metric whose range is not 0 to 100, in the terminal and the report."""

import re

import pytest
from compared_runs import write_quiz
from published_fixtures import ScriptedModel
from report_helpers import get_panel_text, render_report, render_terminal

import eyechart


@pytest.mark.parametrize(("maximum", "digits"), [(1, 3), (10, 2), (2800, 1)])
def test_every_number_is_in_the_range_of_its_metric(tmp_path, maximum, digits):
    def run_model(name, score):
        model = ScriptedModel(lambda request: str(score if request.images else 0.125), name)
        return eyechart.run(quiz, benchmark=benchmark, model=model, out=name, blind=True, corrupt=["blur=1"])

    def format_score(score):
        return f"{score * maximum:.{digits}f}"

    quiz = write_quiz(tmp_path, range(8), lambda number, row: row | {"tags": {"dataset": f"set {number % 2}"}})
    metric = eyechart.Metric("merit", value_range=(0, maximum))
    benchmark = eyechart.Benchmark(name="custom", scorer=lambda answer: float(answer.reply), primary_metric=metric)
    strong, weak = run_model("strong", 0.75), run_model("weak", 0.5)
    label = f"merit (0 to {maximum})"
    number = rf"-?\d+\.\d{{{digits}}}"

    terminal_text = render_terminal(strong)
    assert re.search(rf"merit {format_score(0.75)} \[{number}, {number}\] \(0 to {maximum}\)", terminal_text)
    assert "partial credit" in terminal_text
    page = render_report(strong)
    assert f'id="headline">{format_score(0.75)}</p>' in page
    assert f"Without the images (0 to {maximum})</dt><dd>{format_score(0.125)} <small>" in page
    assert "partly correct or wrong" in page
    bars = get_panel_text(page, f"Variations: {label}")
    assert bars.endswith(f"{format_score(0.75)} blind all 8 questions {format_score(0.125)}")
    assert "width:12.5%" in page
    assert f"{maximum / 2:g} {maximum * 0.75:g} {maximum} " in get_panel_text(page, "Robustness: blur")
    assert re.search(rf"{format_score(0.75)} \[{number}, {number}\]", get_panel_text(page, "custom"))

    page = render_report(strong, weak)
    assert "No chance level is defined" in page
    assert get_panel_text(page, f"Leaderboard: {label}").endswith(format_score(0.5))
    assert re.search(rf"In points \(0 to {maximum}\).* \+{format_score(0.25)}$", get_panel_text(page, "strong − weak"))
    assert "In percentage points" in page
    assert f"set 0 {format_score(0.75)} {format_score(0.5)}" in get_panel_text(page, "Scores by dataset")
    for text in (page, render_terminal(eyechart.compare(strong, weak))):
        assert f"{format_score(0.25)} points of {label}" in text
        assert "Rows without a range are in percent." in text
