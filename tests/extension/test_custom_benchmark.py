"""A benchmark from one file outside the package gets the statistics, the variations, `compare` and the report."""

import importlib
import json
import pickle
import re
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from helpers import StubModel, read_rows, run_cli

import eyechart
from eyechart import Benchmark, InputError, Metric, Question
from eyechart.benchmarks.registry import get_builtin_benchmarks

pytestmark = pytest.mark.usefixtures("counting_directory")
REFERENCE = "counting_benchmark:COUNTING"


def run_counting(out, model="Counter", benchmark=REFERENCE, **settings):
    return eyechart.run("counts.csv", benchmark=benchmark, model=f"counting_models:{model}", out=out, **settings)


def load_counting():
    return importlib.import_module("counting_benchmark").COUNTING


def compute_true_closeness(max_error):
    counts = [(1 + index % 9, index * 7 % 251 % (max_error + 1)) for index in range(400)]
    return 10 * fmean(count / (count + error) for count, error in counts)


def test_one_file_gets_intervals_margin_blind_comparison_and_report():
    assert len(Path("counting_benchmark.py").read_text().splitlines()) < 40
    for name, model in (("exact", "Counter"), ("noisy", "NoisyCounter")):
        arguments = ("--benchmark", REFERENCE, "--model", f"counting_models:{model}", "--out", name)
        process = run_cli("run", "counts.csv", *arguments, "--margin", 0.5, "--blind")
        assert process.returncode == 0, process.stderr
        assert re.search(r"closeness \d\.\d\d \[\d\.\d\d, \d\.\d\d\]", process.stdout)

    summary = json.loads(Path("noisy/summary.json").read_text())
    value, (low, high) = summary["metrics"][summary["headline"]], summary["intervals"]["closeness"]
    assert summary["sample"]["clusters"] < 200
    assert max(value - low, high - value) <= 0.5
    assert low < compute_true_closeness(6) < high
    blind = json.loads(Path("exact/summary.json").read_text())["metrics"]["variations"]["blind"]["closeness"]
    assert -10 < blind["difference_interval"][0] < blind["difference"] < blind["difference_interval"][1] < 0

    difference = json.loads(run_cli("compare", "exact", "noisy", "--json").stdout)["differences"][0]
    assert (difference["measure"], difference["better"]) == ("closeness", "counting_models:Counter")
    assert difference["interval"][0] < compute_true_closeness(1) - compute_true_closeness(6) < difference["interval"][1]

    assert run_cli("report", "exact", "noisy").returncode == 0
    assert "points of closeness" in Path("comparison.html").read_text()
    page = Path("noisy/report.html").read_text()
    assert f'id="headline">{value:.2f}</p>' in page
    assert "Object counting" in page
    assert "Off by 2." in page


def test_scores_are_stored_with_the_scorer_identity():
    result = run_counting("run")
    assert result.summary.metrics["closeness"] == pytest.approx(compute_true_closeness(1))
    assert result.summary.accuracy == pytest.approx(10 * compute_true_closeness(1))
    row = read_rows("run/answers.jsonl")[1]
    assert (row["gold"], row["prediction"], row["status"], row["score"]) == ("2", "3", "wrong", 2 / 3)
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["benchmarks"]["counting"]["scorer"]["name"] == "score_count"
    assert manifest["settings"]["max_tokens"] == 16
    assert manifest["format_version"] == 2
    assert eyechart.score("run").summary == result.summary


def test_explicit_setting_overrides_the_benchmark_default():
    assert run_counting("run", limit=2, max_tokens=5).manifest.settings["max_tokens"] == 5


@pytest.mark.slow
def test_code_named_by_a_foreign_run_is_not_imported(tmp_path, monkeypatch):
    expected = run_counting("exact", limit=60).summary
    run_counting("noisy", "NoisyCounter", limit=60)
    foreign_directory = shutil.copytree(".", tmp_path / "download")
    with (foreign_directory / "counting_benchmark.py").open("a") as file:
        file.write("open('imported', 'w').close()\n")
    monkeypatch.chdir(foreign_directory)

    process = run_cli("compare", "exact", "noisy", "--json")
    assert [item["measure"] for item in json.loads(process.stdout)["differences"]] == ["accuracy"]
    assert "--benchmark" in process.stderr
    assert run_cli("report", "exact", "--out", "page.html").returncode == 0
    assert f'id="headline">{expected.metrics["closeness"]:.2f}<' in Path("page.html").read_text()
    assert run_cli("export", "exact", "--format", "csv", "--out", "answers.csv").returncode == 0
    process = run_cli("score", "exact")
    assert process.returncode == 2
    assert f"pass --benchmark {REFERENCE}" in process.stderr
    assert not Path("imported").exists()

    process = run_cli("compare", "exact", "noisy", "--json", "--benchmark", REFERENCE)
    assert json.loads(process.stdout)["differences"][0]["measure"] == "closeness"


def test_benchmark_object_with_a_source_needs_no_path():
    benchmark = replace(load_counting(), source="counts.csv")
    results = [
        eyechart.run(benchmark, model=f"counting_models:{name}", out=name, limit=50)
        for name in ("Counter", "NoisyCounter")
    ]
    assert eyechart.compare(results).differences[0].measure == "closeness"
    assert eyechart.score("Counter", benchmark=benchmark).summary == results[0].summary
    with pytest.raises(InputError, match=r"pass --benchmark package\.module:name"):
        eyechart.score("Counter")


def test_entry_point_registers_a_name_and_an_existing_path_wins():
    with Path("counting_benchmark.py").open("a") as file:
        file.write("import dataclasses\nNAMED = dataclasses.replace(COUNTING, source='counts.csv')\n")
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text("[eyechart.benchmarks]\nbirds = counting_benchmark:NAMED\n")
    assert eyechart.run("birds", model=StubModel("3"), limit=5).summary.headline == "closeness"
    with pytest.raises(InputError, match="unknown benchmark 'bird'; did you mean birds"):
        run_counting("run", benchmark="bird")
    Path("birds").mkdir()
    Path("birds/questions.jsonl").write_text('{"question": "Is it?", "answer": "yes"}\n')
    assert eyechart.run("birds", model=StubModel("yes")).summary.headline == "accuracy"


def test_changed_questions_make_a_different_run():
    run_counting("run", limit=3)
    benchmark = load_counting()
    changed = replace(benchmark, convert_row=lambda row: benchmark.convert_row(row | {"object": "geese"}))
    with pytest.raises(InputError, match="different run") as raised:
        run_counting("run", benchmark=changed, limit=3)
    assert raised.value.code == "output_conflict"


def test_benchmark_metric_takes_precedence_over_a_generic_one():
    Path("questions.jsonl").write_text('{"question": "A?", "answer": "yes"}\n{"question": "B?", "answer": "no"}\n')
    benchmark = Benchmark(name="custom", primary_metric=Metric("f1", value_range=(0, 1)))
    assert eyechart.run("questions.jsonl", benchmark=benchmark, model=StubModel("yes")).summary.metrics["f1"] == 0.5


@pytest.mark.parametrize(
    ("convert_row", "message"),
    [
        (lambda row: row["absent"], "KeyError: 'absent'"),
        (lambda row: Question(id=1, prompt="?", kind="short", gold="1"), r"Expected `str`, got `int` - at `\$.id`"),
        (lambda row: Question(id="1", prompt="?", kind="yesno", gold="Yes"), "must be 'yes' or 'no', not 'Yes'"),
        (lambda row: "text", "convert_row failed"),
    ],
)
def test_invalid_row_is_reported_with_its_location(convert_row, message):
    with pytest.raises(InputError, match=message) as raised:
        run_counting("run", benchmark=Benchmark(name="custom", convert_row=convert_row))
    assert (raised.value.path.name, raised.value.row) == ("counts.csv", 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"benchmark": "absent_module:NAME"}, "cannot import the benchmark absent_module:NAME"),
        ({"benchmark": "counting_benchmark:score_count"}, "must be an eyechart.Benchmark, not function"),
        ({"margin": 6}, "--margin must be at most 5, half the range of closeness"),
    ],
)
def test_invalid_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run_counting("run", **settings)
    assert not Path("run").exists()


def test_reserved_metric_name_is_refused():
    with pytest.raises(InputError, match="`accuracy` is reserved"):
        Benchmark(name="custom", primary_metric=Metric("accuracy", value_range=(0, 1)))


def test_results_and_builtin_benchmarks_can_be_pickled():
    result = run_counting("run", limit=40)
    restored = pickle.loads(pickle.dumps(result))
    assert eyechart.compare(result, restored).differences[0].measure == "closeness"
    benchmarks = pickle.loads(pickle.dumps(get_builtin_benchmarks()))
    assert [replace(benchmark).name for benchmark in benchmarks.values()] == list(get_builtin_benchmarks())
