"""A faulty custom benchmark gets an InputError that names the callable, and never a traceback or a wrong score."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import eyechart
from eyechart import Benchmark, Estimate, InputError, Metric, Question, Score
from eyechart.estimates import MetricReport
from eyechart.scoring.clusters import compute_content_clusters

BENCHMARK = Benchmark(name="first", source="first.jsonl")


class ConstantModel:
    version = "1"

    def generate(self, requests):
        return ["A"] * len(requests)


class FaultyScorer:
    name = "faulty"

    def get_identity(self):
        raise KeyError("missing")

    def score_answers(self, answers, context):
        return []


def raise_error(*arguments):
    raise KeyError("missing")


def make_metric(estimate):
    class ConstantMetric(Metric):
        def aggregate_units(self, units):
            return estimate

    return ConstantMetric("constant")


def make_reader(**fields):
    return lambda path, options: [
        (1, Question(**{"id": "1", "prompt": "What?", "kind": "short", "gold": "A"} | fields))
    ]


def write_questions(name, rows):
    defaults = {"options": ["cat", "dog", "fish"], "answer": "A"}
    lines = [json.dumps({"question": f"Question {index}?"} | defaults | row) for index, row in enumerate(rows)]
    Path(name).write_text("\n".join(lines))
    return name


def run_benchmarks(*sources, **settings):
    return eyechart.run(*sources, model=ConstantModel(), **settings)


@pytest.fixture(autouse=True)
def question_files():
    write_questions("first.jsonl", [{}, {}])
    write_questions("second.jsonl", [{}, {"answer": "B"}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"analyze_answers": raise_error}, "analyze_answers of the benchmark first failed .KeyError"),
        ({"analyze_answers": lambda answers: {}}, "expected a MetricReport, not dict"),
        ({"primary_metric": raise_error}, "primary_metric of the benchmark first failed"),
        ({"primary_metric": "f1"}, "must be a Metric instance"),
        ({"primary_metric": Metric}, "must be a Metric instance"),
        ({"primary_metric": lambda rows: None}, "must be a Metric instance"),
        ({"metrics": Metric("one")}, "must be a list"),
        ({"metrics": [Metric("one"), Metric("one", value_range=(0, 1))]}, "two metrics named `one`"),
        ({"metrics": [Metric("blind")]}, "is reserved"),
        ({"metrics": [Metric("one", group_tag="tsak")]}, "no question has that tag"),
        ({"metrics": [make_metric(Estimate(250))]}, "outside the value_range 0 to 100"),
        ({"metrics": [make_metric(0.5)]}, "Estimate, not float"),
        ({"read_questions": raise_error}, "first.jsonl: read_questions failed"),
        ({"read_questions": make_reader(gold=1)}, "read_questions failed.*gold"),
        ({"can_read": raise_error, "source": "."}, "can_read of the benchmark first failed"),
        ({"scorer": FaultyScorer()}, "get_identity of the scorer faulty failed"),
        ({"scorer": lambda answer: Score(1, span="text")}, "the scorer <lambda> failed"),
    ],
)
def test_faulty_field_raises_input_error(fields, message):
    with pytest.raises(InputError, match=message):
        run_benchmarks(replace(BENCHMARK, **fields))


def test_numpy_values_are_converted_and_nan_is_undefined():
    benchmark = replace(
        BENCHMARK,
        read_questions=make_reader(extra={"count": np.int64(1)}),
        primary_metric=make_metric(Estimate(np.float64(5), (np.float64(1), np.float64(9)))),
        analyze_answers=lambda answers: MetricReport(metrics={"mean": np.float32(0.5)}),
    )
    summary = run_benchmarks(benchmark).summary
    assert (summary.primary_estimate, summary.metrics["mean"]) == (Estimate(5, (1, 9)), 0.5)
    undefined_benchmark = replace(BENCHMARK, primary_metric=make_metric(Estimate(float("nan"))))
    assert run_benchmarks(undefined_benchmark).summary.primary_estimate == Estimate(None)


def test_images_of_custom_reader_are_relative_to_the_file():
    Path("data").mkdir()
    Image.new("RGB", (4, 4)).save("data/image.png")
    source = write_questions("data/questions.jsonl", [{}])
    result = run_benchmarks(replace(BENCHMARK, source=source, read_questions=make_reader(images=("image.png",))))
    assert result.answers["images"].to_list() == [[str(Path("data/image.png").absolute())]]


def test_two_benchmarks_cannot_share_a_file_or_a_name():
    with pytest.raises(InputError, match="first and second both read"):
        run_benchmarks(BENCHMARK, replace(BENCHMARK, name="second"))
    with pytest.raises(InputError, match="two different benchmarks are named first"):
        run_benchmarks(BENCHMARK, replace(BENCHMARK, source="second.jsonl", scorer=lambda answer: 0))
    assert run_benchmarks(BENCHMARK, replace(BENCHMARK, source="second.jsonl")).summary.questions == 4


def test_metric_of_two_benchmarks_is_stored_for_each():
    first = replace(BENCHMARK, primary_metric=Metric("quality"))
    summary = run_benchmarks(first, replace(first, name="second", source="second.jsonl")).summary
    assert (summary.metrics["first:quality"], summary.metrics["second:quality"]) == (100, 50)
    assert "quality" not in summary.metrics


def test_hint_suggests_a_wrong_option_of_a_multiselect_question():
    answers = run_benchmarks(write_questions("multiselect.jsonl", [{"answer": ["A", "C"]}]), hint=True).answers
    assert answers.filter(variant="hint")["prompt"].item().endswith('"B. dog".')
    summary = run_benchmarks(write_questions("all.jsonl", [{"answer": ["A", "B", "C"]}]), hint=True).summary
    assert any(note.startswith("--hint changes nothing") for note in summary.notes)


def test_copied_reference_after_a_shared_one_is_not_the_cluster():
    for index in range(6):
        Image.new("RGB", (4, 4), (index, 0, 0)).save(f"{index}.png")
    rows = [{"images": ["4.png", shutil.copy("5.png", f"copy{index}.png"), f"{index}.png"]} for index in range(4)]
    answers = run_benchmarks(write_questions("references.jsonl", rows)).answers
    assert compute_content_clusters(answers).n_unique() == 4
