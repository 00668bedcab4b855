"""A local model's execution statistics in run.json, the terminal, a notebook and the report."""

import json
from pathlib import Path

import pytest
from helpers import StubModel, write_color_benchmark
from report_helpers import render_terminal

import eyechart
from eyechart.models.custom import CustomBackend
from eyechart.reports.execution import format_execution
from eyechart.types import ExecutionStatistics

STATISTICS = ExecutionStatistics(
    modes={"packed": 18},
    optimizations=["flash_attention", "cuda_graphs"],
    disabled={"compilation": "the run is too short"},
    prompt_tokens=11_780,
    reused_prompt_tokens=7186,
    output_tokens=560,
    seconds=10,
)
PERFORMANCE = (
    "packed mode with flash attention and CUDA graphs; 1,234 tokens/s (56 generated); 61% of prompt tokens reused"
)


def run_with_statistics(benchmark, monkeypatch, statistics):
    monkeypatch.setattr(CustomBackend, "get_statistics", lambda self: statistics)
    return eyechart.run(benchmark, model=StubModel("no"), out="run")


def test_every_view_shows_the_statistics(tmp_path, monkeypatch):
    result = run_with_statistics(write_color_benchmark(tmp_path), monkeypatch, STATISTICS)
    assert result.execution == eyechart.score("run").execution == STATISTICS
    assert json.loads(Path("run/run.json").read_text())["execution"]["output_tokens"] == 560
    assert f"Engine: {PERFORMANCE}. Disabled: compilation (the run is too short).\n" in render_terminal(result)
    for page in (result._repr_html_(), Path("run/report.html").read_text()):
        assert PERFORMANCE in page
        assert "compilation (the run is too short)" in page


@pytest.mark.parametrize("rerun_statistics", [None, ExecutionStatistics()])
def test_rerun_without_requests_keeps_the_statistics_and_the_summary(tmp_path, monkeypatch, rerun_statistics):
    benchmark = write_color_benchmark(tmp_path)
    run_with_statistics(benchmark, monkeypatch, STATISTICS)
    expected_summary = json.loads(Path("run/summary.json").read_text()) | {"new_replies": 0, "reused_replies": 18}
    assert run_with_statistics(benchmark, monkeypatch, rerun_statistics).execution == STATISTICS
    assert json.loads(Path("run/summary.json").read_text()) == expected_summary


def test_run_without_a_local_model_has_no_statistics(tmp_path):
    result = eyechart.run(write_color_benchmark(tmp_path), model=StubModel("no"))
    assert result.execution is None
    assert "Engine" not in render_terminal(result)


def test_several_modes_are_counted_and_undefined_rates_are_omitted():
    statistics = ExecutionStatistics(modes={"plain": 1, "batched": 0, "packed": 1200}, optimizations=["onednn"])
    expected = "Engine: packed mode (1,200 requests) and plain mode (1 request) with oneDNN."
    assert format_execution(statistics) == expected
