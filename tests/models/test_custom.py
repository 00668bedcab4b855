"""Runs with a custom model object that fails or violates the protocol."""

import pytest
from helpers import StubModel, write_color_benchmark

import eyechart


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path, image_count=12)


def test_failing_request_does_not_affect_its_batch(benchmark):
    model = StubModel(lambda request: 1 / 0 if "Is it 0?" in request.text else "no")
    answers = eyechart.run(benchmark, model=model).answers.filter(status="error")
    assert answers.select("id", "error").rows() == [("0-0", "ZeroDivisionError: division by zero")]


def test_consecutive_failures_stop_run_without_output_directory(benchmark, tmp_path):
    with pytest.raises(eyechart.ModelError, match="20 consecutive requests: ZeroDivisionError"):
        eyechart.run(benchmark, model=StubModel(lambda request: 1 / 0), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("container", [list, iter])
def test_batch_with_missing_reply_is_not_stored(benchmark, container):
    class MissingReplyModel:
        version = "1"

        def generate(self, requests):
            return container(["no"] * (len(requests) - 1))

    with pytest.raises(eyechart.ModelError, match="one reply for each"):
        eyechart.run(benchmark, model=MissingReplyModel())
    assert eyechart.run(benchmark, model=MissingReplyModel(), dry_run=True).calls == 36


def test_model_requires_version(benchmark):
    with pytest.raises(eyechart.InputError, match="version"):
        eyechart.run(benchmark, model=StubModel("no", version=None))


def test_likelihood_requires_probabilities(benchmark):
    with pytest.raises(eyechart.ModelError, match="probability"):
        eyechart.run(benchmark, model=StubModel("no"), method="likelihood")
    model = StubModel(eyechart.Reply("no", probabilities=(0.25, 0.75)))
    answers = eyechart.run(benchmark, model=model, method="likelihood").answers
    assert answers.select("prediction", "probabilities").row(0) == ("no", [0.25, 0.75])
