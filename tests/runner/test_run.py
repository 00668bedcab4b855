"""`run` and `score`: the run directory, reuse of stored replies, sampling and resumption."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from helpers import OracleModel, StubModel, read_rows, write_color_benchmark, write_rows
from PIL import Image

import eyechart
from eyechart import InputError, Reply
from eyechart.runner.scoring import AnswerScorer


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path)


def test_run_directory_contains_answers_summary_and_manifest(benchmark):
    replies = {"Is it 1?": "I cannot tell.", "Is it 2?": Reply("Yes", "length")}
    eyechart.run(benchmark, model=StubModel(lambda request: replies.get(request.text[:8], "no")), out="run")
    rows = read_rows("run/answers.jsonl")
    summary = json.loads(Path("run/summary.json").read_text())
    assert [row["id"] for row in rows] == [row["id"] for row in read_rows(benchmark)]
    assert list(rows[0])[:8] == ["id", "images", "prompt", "reply", "prediction", "gold", "status", "tags"]
    assert [row["status"] for row in rows[:3]] == ["wrong", "unreadable", "wrong"]
    counts = [summary[name] for name in ("questions", "correct", "wrong", "unreadable", "errors", "cut")]
    assert counts == [18, 10, 6, 2, 0, 3]
    assert summary["interval"][0] < summary["accuracy"] == pytest.approx(100 * 10 / 18)
    assert json.loads(Path("run/run.json").read_text())["inputs"][0]["name"] == "colors.jsonl"


def test_complete_run_sends_no_requests_unless_fresh(benchmark):
    model = OracleModel()
    first, second = (eyechart.run(benchmark, model=model) for _ in range(2))
    assert (len(model.received_requests), first.summary.accuracy) == (18, 100)
    assert second.folder == first.folder
    assert second.summary == msgspec.structs.replace(first.summary, new_replies=0, reused_replies=18)
    for expected_count in (36, 54):
        eyechart.run(benchmark, model=model, fresh=True)
        assert len(model.received_requests) == expected_count


def test_incomplete_fresh_run_resumes_and_preserves_previous_results(benchmark, monkeypatch):
    monkeypatch.setattr(OracleModel, "get_identity", StubModel.get_identity, raising=False)
    eyechart.run(benchmark, model=OracleModel(), out="run")
    flaky_model = StubModel(lambda request: Reply(error="down") if "Is it 0" in request.text else "no")
    # The class name is part of the model's identity.
    flaky_model.__class__ = type("OracleModel", (StubModel,), {"__module__": OracleModel.__module__})
    assert not eyechart.run(benchmark, model=flaky_model, out="run", fresh=True).summary.complete
    assert eyechart.score("run").summary.accuracy == 100
    model = OracleModel()
    assert eyechart.run(benchmark, model=model, out="run", fresh=True).summary.correct == 13
    assert len(model.received_requests) == 1


@pytest.mark.parametrize(
    "change", [{"max_tokens": 5}, {"temperature": 0.5}, {"system": "Be brief."}, {"version": "2"}], ids=str
)
@pytest.mark.slow
def test_changed_setting_resends_requests_and_never_overwrites_run(benchmark, change):
    eyechart.run(benchmark, model=OracleModel(), out="run")
    original_content = Path("run/answers.jsonl").read_bytes()
    settings = dict(change)
    model = OracleModel(settings.pop("version", "1"))
    with pytest.raises(InputError, match="a different run"):
        eyechart.run(benchmark, model=model, out="run", **settings)
    assert Path("run/answers.jsonl").read_bytes() == original_content
    eyechart.run(benchmark, model=model, **settings)
    assert len(model.received_requests) == 18


def test_only_requests_with_changed_prompt_or_image_are_resent(benchmark, tmp_path):
    eyechart.run(benchmark, model=OracleModel())
    copy_directory = Path(shutil.copytree(tmp_path, "copy"))
    Image.new("RGB", (8, 8), (200, 0, 0)).save(copy_directory / "0.png")
    (copy_directory / benchmark.name).write_text(benchmark.read_text().replace("Is it 7?", "Is it seven?"))
    model = OracleModel()
    assert eyechart.run(copy_directory, model=model).summary.wrong == 1
    assert len(model.received_requests) == 4


def test_directory_with_unrelated_files_is_not_overwritten(benchmark):
    Path("summary.json").write_text("user content")
    with pytest.raises(InputError, match="did not write"):
        eyechart.run(benchmark, model=OracleModel(), out=".")
    assert Path("summary.json").read_text() == "user content"


def test_questions_are_grouped_by_image_across_files(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr("eyechart.models.request_stream.LOOKUP_SIZE", 4)
    rows = read_rows(benchmark)
    write_rows(tmp_path / "more.jsonl", [{**row, "question": f"Now: {row['question']}"} for row in rows])
    write_rows(tmp_path / "same.jsonl", rows)
    model = OracleModel()
    result = eyechart.run(tmp_path, model=model)
    groups = itertools.groupby(request.images for request in model.received_requests)
    assert [len(list(group)) for _, group in groups] == [6] * 6
    assert result.answers["id"].n_unique() == result.summary.correct == 54


def test_all_missing_images_are_listed_before_model_is_opened(benchmark, tmp_path):
    for name in ("1.png", "4.png"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match=r"(?s)2 of 6.*1\.png.*4\.png"):
        eyechart.run(benchmark, model="no.such.module:Model")


def test_corrupt_image_is_an_error_until_it_is_replaced(benchmark, tmp_path):
    valid_content = (tmp_path / "2.png").read_bytes()
    (tmp_path / "2.png").write_bytes(b"corrupt")
    summary = eyechart.run(benchmark, model=OracleModel(), out="run").summary
    assert (summary.errors, summary.accuracy, summary.complete) == (3, 100, False)
    assert "2.png" in read_rows("run/answers.jsonl")[6]["error"]
    assert not eyechart.score("run").summary.complete
    (tmp_path / "2.png").write_bytes(valid_content)
    model = OracleModel()
    assert eyechart.run(benchmark, model=model, out="run").summary.complete
    assert len(model.received_requests) == 3


def test_limit_selects_seeded_random_sample_of_images(tmp_path):
    benchmark = write_color_benchmark(tmp_path, image_count=60)

    def sample_image_indices(path, limit, seed):
        ids = eyechart.run(path, model=OracleModel(), limit=limit, seed=seed).answers["id"]
        assert len(ids) == 3 * limit
        return {int(question_id.split("-")[0]) for question_id in ids}

    indices = sample_image_indices(benchmark, limit=10, seed=0)
    assert max(indices) > 30
    assert sample_image_indices(benchmark, limit=5, seed=0) < indices
    assert sample_image_indices(benchmark, limit=10, seed=1) != indices
    assert sample_image_indices(shutil.copytree(tmp_path, "copy"), limit=10, seed=0) == indices


def test_vocabulary_is_collected_before_sampling_and_stored_for_rescoring(benchmark, tmp_path):
    rows = [
        {"images": ["0.png"], "question": "Which?", "answer": "rose"},
        {"images": ["1.png"], "question": "Which?", "answer": "desert rose"},
    ]
    path = write_rows(tmp_path / "roses.jsonl", rows)
    results = [eyechart.run(path, model=StubModel("A desert rose."), limit=1, seed=seed) for seed in range(8)]
    rose_result = next(result for result in results if result.answers["gold"].item() == "rose")
    path.unlink()
    assert rose_result.summary.wrong == eyechart.score(rose_result.folder).summary.wrong == 1


def test_score_rescores_stored_replies(benchmark):
    result = eyechart.run(benchmark, model=OracleModel(), out="run")
    assert eyechart.score("run").summary == result.summary
    rows = read_rows("run/answers.jsonl")
    write_rows("run/answers.jsonl", [{**rows[0], "reply": "No."}, *rows[1:]])
    assert eyechart.score("run").summary.wrong == json.loads(Path("run/summary.json").read_text())["wrong"] == 1
    write_rows("run/answers.jsonl", rows[1:])
    with pytest.raises(InputError, match="has 17 rows, but the run had 18"):
        eyechart.score("run")


def test_run_directory_with_newer_format_version_is_rejected(benchmark):
    eyechart.run(benchmark, model=OracleModel(), out="run")
    Path("run/run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer eyechart"):
        eyechart.score("run")


def test_dry_run_counts_remaining_calls_and_writes_nothing(benchmark):
    eyechart.run(benchmark, model=OracleModel(), limit=2, out="partial")
    model = OracleModel()
    plan = eyechart.run(benchmark, model=model, dry_run=True, out="run")
    assert (plan.questions, plan.calls, model.received_requests) == (18, 12, [])
    assert plan.first_requests[0].text.startswith("Is it 0?")
    assert not Path("run").exists()


def test_max_cost_stops_run_and_same_command_resumes(benchmark):
    model = StubModel(Reply("no", input_tokens=900_000, output_tokens=50_000))
    settings = {"model": model, "out": "run", "price_in": 1, "price_out": 2, "max_cost": 10, "batch_size": 2}
    summary = eyechart.run(benchmark, **settings).summary
    assert (summary.cost, summary.errors, summary.complete) == (10, 8, False)
    summary = eyechart.run(benchmark, **settings).summary
    assert (summary.cost, len(model.received_requests), summary.complete) == (18, 18, True)


def test_requests_are_resent_when_served_version_changes(benchmark):
    eyechart.run(benchmark, model=StubModel(Reply("yes", served_by="january")), limit=3)
    result = eyechart.run(benchmark, model=StubModel(Reply("no", served_by="june")))
    assert set(result.answers["reply"]) == {"no"}


def test_context_mode_sends_previous_predictions_and_score_flags_stale_history(benchmark, tmp_path):
    step = {"images": ["0.png"], "chain": "c", "options": ["x", "y"], "answer": "A"}
    path = write_rows(tmp_path / "chain.jsonl", [{**step, "question": f"Step {index}?"} for index in range(3)])
    model = StubModel(lambda request: "Hard to say." if "Step 1" in request.text else "The answer is B.")
    eyechart.run(path, model=model, context_mode=True, out="run")
    history = [message.parts for message in model.received_requests[-1].turns if message.role == "assistant"]
    assert history == [("B",), ("Hard to say.",)]
    assert "chains_with_stale_history" not in eyechart.score("run").summary.metrics
    rows = read_rows("run/answers.jsonl")
    write_rows("run/answers.jsonl", [{**rows[0], "reply": "A"}, *rows[1:]])
    assert eyechart.score("run").summary.metrics["chains_with_stale_history"] == ["c"]


def test_collage_request_has_one_image_and_one_text_part(benchmark, tmp_path):
    row = {"images": ["0.png", "1.png"], "question": "Is <image 1> like <image 2>?", "answer": "no"}
    model = StubModel("no")
    eyechart.run(write_rows(tmp_path / "pair.jsonl", [row]), model=model, collage=True)
    image, text = model.received_requests[0].turns[-1].parts
    assert len(image.tiles) == 2
    assert text.startswith("Is [image A] like [image B]?")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limit": 0}, "limit"),
        ({"limt": 3}, "limt"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_cost": 1}, "--price-in"),
        ({"images": "nowhere"}, "no such directory"),
        ({"lang": "en"}, "no question has a `lang` tag"),
        ({"processor": {"size": 1}}, "does not apply"),
    ],
)
def test_invalid_setting_is_named_in_error(benchmark, settings, message):
    with pytest.raises(InputError, match=message):
        eyechart.run(benchmark, model=OracleModel(), **settings)


def test_disabled_thumbnails_stay_disabled_in_later_reports(benchmark):
    def has_thumbnails(path):
        return "data:image" in Path(path).read_text()

    eyechart.run(benchmark, model=OracleModel(), out="public")
    eyechart.run(benchmark, model=OracleModel(), out="private", thumbnails=False)
    assert has_thumbnails("public/report.html")
    assert not has_thumbnails("private/report.html")
    eyechart.run(benchmark, model=OracleModel(), out="private")
    eyechart.score("private")
    assert not has_thumbnails("private/report.html")
    assert not has_thumbnails(eyechart.report("private", "public"))


@pytest.mark.parametrize("context_mode", [False, True])
@pytest.mark.parametrize("stored_count", [0, 1, 40, 41, 59])
@pytest.mark.slow
def test_resumed_run_sends_missing_requests_before_scoring_stored_replies(
    tmp_path, monkeypatch, stored_count, context_mode
):
    monkeypatch.setattr("eyechart.runner.runner.CHUNK_ROWS", 6)
    monkeypatch.setattr("eyechart.models.request_stream.LOOKUP_SIZE", 1)
    rows = read_rows(write_color_benchmark(tmp_path, image_count=20))
    benchmark = write_rows(tmp_path / "chains.jsonl", [row | {"chain": row["images"][0]} for row in rows])
    replies = itertools.chain(["no"] * stored_count, itertools.repeat(Reply(error="down")))
    eyechart.run(benchmark, model=StubModel(lambda _: next(replies)), context_mode=context_mode, out="run")

    scored_counts_at_request = []
    with mock.patch.object(AnswerScorer, "score_batch", autospec=True, side_effect=AnswerScorer.score_batch) as spy:

        def make_reply(request):
            scored_counts_at_request.append(sum(len(call.args[1]) for call in spy.call_args_list))
            return "no"

        resumed_result = eyechart.run(benchmark, model=StubModel(make_reply), context_mode=context_mode, out="run")
    assert len(scored_counts_at_request) == 60 - stored_count
    assert scored_counts_at_request[0] < 6
    uninterrupted_result = eyechart.run(benchmark, model=StubModel("no", version="2"), context_mode=context_mode)
    assert resumed_result.answers.equals(uninterrupted_result.answers)
