"""--margin: sampling until the primary metric's interval is narrow enough."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import write_rows
from published_fixtures import ScriptedModel, get_hvcu_gold, get_hvcu_position, write_hvcu_data, write_image
from simulated_answers import run_margin_trials

import eyechart
from eyechart import InputError, ModelError, Reply

IMAGE_COUNT = 300


@pytest.fixture
def benchmark():
    rows = []
    for image_index in range(IMAGE_COUNT):
        image_path = f"p/{image_index}.png"
        write_image(Path(image_path))
        for question_id in (f"{image_index}-0", f"{image_index}-1"):
            rows.append(
                {"id": question_id, "images": [image_path], "question": f"Is {question_id} so?", "answer": "yes"}
            )
    return write_rows("q.jsonl", rows)


def make_hashed_reply(request):
    """Return the gold for about 70% of the prompts."""
    return "yes" if zlib.crc32(request.text.encode()) % 10 < 7 else "no"


@pytest.mark.parametrize("accuracy", [0.5, 0.97])
@pytest.mark.slow
def test_interval_covers_full_run_score(accuracy):
    trials = run_margin_trials(accuracy, image_count=2000, margin=5, trial_count=100)
    sample_sizes, is_covered = np.array(list(trials)).T
    assert is_covered.mean() >= 0.9  # a loose bound for 100 trials; benchmarks/margin.py runs thousands
    assert sample_sizes.max() < 900


def test_one_point_margin_samples_at_most_two_percent_of_a_million_questions():
    trials = run_margin_trials(0.5, image_count=250_000, margin=1, trial_count=3)
    assert max(sample_size for sample_size, _ in trials) <= 20_000


def test_sample_is_recorded_and_smaller_margin_reuses_its_replies(benchmark):
    model = ScriptedModel(make_hashed_reply)
    wide_result = eyechart.run(benchmark, model=model, margin=10)
    summary = wide_result.summary
    assert 32 < summary.sample.clusters < 100
    assert len(model.requests) == 2 * summary.sample.clusters
    assert np.abs(np.array(summary.interval) - summary.accuracy).max() <= 10
    assert json.loads((wide_result.folder / "summary.json").read_text())["sample"]["of"] == IMAGE_COUNT
    assert eyechart.score(wide_result.folder).summary == summary

    limited_result = eyechart.run(benchmark, model=model, limit=summary.sample.clusters)
    assert limited_result.answers.equals(wide_result.answers)
    assert limited_result.summary.sample.margin is None
    assert limited_result.summary.sample.interval == summary.interval

    narrow_result = eyechart.run(benchmark, model=model, margin=5)
    assert len(model.requests) == narrow_result.summary.questions > summary.questions

    full_summary = eyechart.run(benchmark, model=model, margin=0.1).summary
    assert (full_summary.sample, full_summary.questions) == (None, 2 * IMAGE_COUNT)
    assert summary.interval[0] < full_summary.accuracy < summary.interval[1]


def test_only_sampled_images_are_read_and_fingerprinted(benchmark):
    settings = {"model": ScriptedModel(make_hashed_reply), "margin": 10, "blind": True, "out": "run"}
    first_result = eyechart.run(benchmark, **settings)
    sampled_paths = set(first_result.answers["cluster"])
    for path in Path("p").iterdir():
        if str(path.absolute()) not in sampled_paths:
            path.unlink()
    assert eyechart.run(benchmark, **settings).answers.equals(first_result.answers)
    Path(min(sampled_paths)).write_bytes(Path(max(sampled_paths)).read_bytes())
    with pytest.raises(InputError, match="other image content"):
        eyechart.run(benchmark, **settings)


def test_interrupted_run_is_marked_incomplete_and_resumes(benchmark):
    def fail_after_80_requests(request):
        if len(model.requests) > 80:
            raise ModelError("unavailable")
        return make_hashed_reply(request)

    model = ScriptedModel(fail_after_80_requests)
    summary = eyechart.run(benchmark, model=model, margin=5, out="run").summary
    assert not summary.complete
    assert "not yet within ±5" in summary.notes[0]
    assert eyechart.run(benchmark, model=ScriptedModel(make_hashed_reply), margin=5, out="run").summary.complete


def test_run_stops_after_first_round_if_every_request_fails(benchmark):
    summary = eyechart.run(benchmark, model=ScriptedModel(lambda _: Reply(error="refused")), margin=1).summary
    assert summary.errors == 64


def test_margin_applies_to_primary_metric(tmp_path):
    def make_reply(request):
        item, level = get_hvcu_position(request)
        return get_hvcu_gold(item, level) if item % 2 or level < 3 else "none"

    summary = eyechart.run(write_hvcu_data(tmp_path, (60, 40, 30)), model=ScriptedModel(make_reply), margin=9).summary
    assert summary.sample.clusters < 130
    assert summary.intervals["score"] == summary.sample.interval
    assert 7 < np.abs(np.array(summary.sample.interval) - summary.metrics["score"]).max() <= 9


def test_sample_never_mixes_versions_of_served_model(benchmark):
    def make_model(version):
        return ScriptedModel(lambda request: Reply(make_hashed_reply(request), reasoning=version, served_by=version))

    eyechart.run(benchmark, model=make_model("old"), limit=32)
    assert set(eyechart.run(benchmark, model=make_model("new"), margin=10).answers["reasoning"]) == {"new"}


def test_dry_run_counts_calls_of_next_round(benchmark):
    assert eyechart.run(benchmark, model=ScriptedModel(), margin=1, blind=True, dry_run=True).calls == 2 * 64
