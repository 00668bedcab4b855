"""`synthesize` end to end: resuming, failures, cost limits and real backends."""

import itertools
import json
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from fake_synthesis_model import FakeSynthesisModel, compute_hash, get_prompt_name, parse_candidates
from helpers import CLI_COMMAND, DEMO_IMAGES, read_rows, run_cli
from scripted_server import HANG, ScriptedServer, make_error_response

import eyechart
from eyechart import InputError, ModelError, Reply
from eyechart.config.model import WorkerConfig
from eyechart.files import compute_file_digest
from eyechart.models import session
from eyechart.models.local.engine.encoder_runner import EncoderRunner
from eyechart.models.openai_api import image_encoding

IMAGES = DEMO_IMAGES[1:4]
SMALL_SEARCH = {"budget": 12, "top_k": 3}


def read_data_files(directory):
    """Return the JSONL files and the trees by name. The manifest is omitted, since it names the model."""
    paths = [*Path(directory).glob("*.jsonl"), *Path(directory).glob("trees/[!.]*.json")]
    return {path.name: path.read_bytes() for path in paths}


def read_trees(directory):
    return [json.loads(path.read_text()) for path in sorted(Path(directory, "trees").iterdir())]


def synthesize_with_server(server, out, **keywords):
    return eyechart.synthesize(IMAGES, model="openai:m", base_url=server.url, out=out, **SMALL_SEARCH | keywords)


def test_server_receives_strict_schemas_and_each_image_is_encoded_once(monkeypatch):
    encoded_paths = []
    original_encode = image_encoding.encode_image

    def record_path(image, max_bytes):
        encoded_paths.append(image.path)
        return original_encode(image, max_bytes)

    monkeypatch.setattr(image_encoding, "encode_image", record_path)
    with ScriptedServer(FakeSynthesisModel().serve) as server:
        summary = synthesize_with_server(server, "out").summary
    assert summary.complete
    assert sorted(encoded_paths) == list(map(str, IMAGES))
    assert summary.calls + summary.item_calls == len(server.calls) == summary.input_tokens / 100
    prompt_names = set()
    for call in server.calls:
        response_format = call.body["response_format"]
        assert response_format["type"] == "json_schema"
        assert response_format["json_schema"]["strict"]
        assert "maxLength" not in json.dumps(response_format)
        assert len(call.images) == 1
        prompt_names.add(get_prompt_name(response_format["json_schema"]["schema"]))
    assert prompt_names == {"generate", "judge", "distract", "check"}


def test_output_is_independent_of_concurrency(monkeypatch):
    def serve_with_jitter(call):
        time.sleep(int(compute_hash(call.digest)[:1], 16) / 2000)
        return FakeSynthesisModel().serve(call)

    max_in_flight = {}
    for parallel, divisor in ((1, 10**6), (16, 8)):
        monkeypatch.setenv("EYECHART_CACHE", f"cache-{parallel}")
        monkeypatch.setattr("eyechart.synthesis.scheduler._WINDOW_DIVISOR", divisor)  # one image at a time, or all
        with ScriptedServer(serve_with_jitter) as server:
            synthesize_with_server(server, f"out-{parallel}", parallel=parallel)
        max_in_flight[parallel] = server.max_in_flight_count
    assert max_in_flight[1] == 1 < max_in_flight[16]
    assert read_data_files("out-1") == read_data_files("out-16")
    assert len(read_rows("out-1/sharegpt_train.jsonl")) == 6


def test_different_seed_produces_different_chains():
    with ScriptedServer(FakeSynthesisModel().serve) as server:
        for seed in (0, 1):
            synthesize_with_server(server, f"out-{seed}", seed=seed, test_share=0)
    first_ids, second_ids = ({row["id"] for row in read_rows(f"out-{seed}/messages_train.jsonl")} for seed in (0, 1))
    assert first_ids
    assert first_ids.isdisjoint(second_ids)


@pytest.mark.slow
def test_killed_search_resumes_without_repeating_calls(monkeypatch):
    call_indices = itertools.count()
    is_hanging = threading.Event()

    def hang_once(call):
        if next(call_indices) == 17:
            is_hanging.set()
            return HANG
        return FakeSynthesisModel().serve(call)

    with ScriptedServer(hang_once) as server:
        flags = ["--model", "openai:m", "--base-url", server.url, "--parallel", "1", "--budget", "12", "--top-k", "3"]
        with subprocess.Popen([*CLI_COMMAND, "synthesize", *IMAGES, *flags, "--out", "out"]) as process:
            assert is_hanging.wait(120)
            time.sleep(0.5)  # for the previous reply to reach the store
            process.kill()
        assert not read_data_files("out")
        assert not json.loads(Path("out/synthesis.json").read_text())["complete"]
        summary = synthesize_with_server(server, "out").summary
        bodies = [json.dumps(call.body) for call in server.calls]
        # Only the call that was in flight is repeated.
        assert len(set(bodies)) == len(bodies) - 1 == summary.calls + summary.item_calls
        monkeypatch.setenv("EYECHART_CACHE", "another-cache")
        synthesize_with_server(server, "uninterrupted")
    assert read_data_files("out") == read_data_files("uninterrupted")


def test_saved_trees_resume_without_store_and_extend_with_larger_budget(monkeypatch):
    def sum_final_scores(tree):
        return sum(sum(tree["nodes"][node_id]["scores"].values()) for node_id in tree["chains"])

    first_model, repeat_model, extension_model = (FakeSynthesisModel() for _ in range(3))
    first_summary = eyechart.synthesize(IMAGES, model=first_model, out="out", answers="free", budget=10).summary
    first_files = read_data_files("out")
    first_trees = read_trees("out")
    monkeypatch.setenv("EYECHART_CACHE", "another-cache")
    eyechart.synthesize(IMAGES, model=repeat_model, out="out", answers="free", budget=10)
    assert repeat_model.call_count == 0
    assert read_data_files("out") == first_files
    summary = eyechart.synthesize(IMAGES, model=extension_model, out="out", answers="free", budget=48).summary
    assert first_model.call_count + extension_model.call_count == summary.calls <= 3 * 48
    assert sum(first_summary.chains.values()) < sum(summary.chains.values()) == 30
    for extended_tree, first_tree in zip(read_trees("out"), first_trees, strict=True):
        assert sum_final_scores(extended_tree) > sum_final_scores(first_tree)


@pytest.mark.parametrize("change", [{"seed": 1}, {"focus": "joy"}, {"depth": 2}, {"version": "2"}], ids=str)
def test_incompatible_saved_trees_are_rejected(change):
    eyechart.synthesize(IMAGES, model=FakeSynthesisModel(), out="out", **SMALL_SEARCH)
    previous_files = read_data_files("out")
    keywords = dict(change)
    model = FakeSynthesisModel()
    model.version = keywords.pop("version", "1")
    with pytest.raises(InputError, match=r"saved trees have a different .*use another --out"):
        eyechart.synthesize(IMAGES, model=model, out="out", **SMALL_SEARCH, **keywords)
    assert read_data_files("out") == previous_files


def test_foreign_file_in_output_directory_is_reported():
    Path("foreign").mkdir()
    Path("foreign/dataset_info.json").write_text("{}")
    with pytest.raises(InputError, match=r"contains a dataset_info\.json"):
        eyechart.synthesize(IMAGES, model=FakeSynthesisModel(), out="foreign")


def test_corrupt_tree_is_reported_and_rebuilt_from_store():
    eyechart.synthesize(IMAGES, model=FakeSynthesisModel(), out="out", **SMALL_SEARCH)
    previous_files = read_data_files("out")
    tree_path = next(Path("out/trees").iterdir())
    tree_path.write_bytes(tree_path.read_bytes()[:500])
    with pytest.raises(InputError, match=f"{tree_path.name}.*delete the file"):
        eyechart.synthesize(IMAGES, model=FakeSynthesisModel(), out="out", **SMALL_SEARCH)
    tree_path.unlink()
    model = FakeSynthesisModel()
    eyechart.synthesize(IMAGES, model=model, out="out", **SMALL_SEARCH)
    assert model.call_count == 0
    assert read_data_files("out") == previous_files


@pytest.mark.slow
def test_invalid_images_are_listed_and_do_not_stop_others():
    Path("truncated.jpg").write_bytes(DEMO_IMAGES[0].read_bytes()[:900])
    Path("text.png").write_text("not an image")
    shutil.copy(Path(__file__).parents[1] / "fake_synthesis_model.py", ".")
    invalid_names = ["missing.jpg", "text.png", "truncated.jpg"]
    flags = ["--model", "fake_synthesis_model:FakeSynthesisModel", "--out", "out", "--budget", 8, "--json"]
    process = run_cli("synthesize", *IMAGES, *invalid_names, *flags)
    summary = json.loads(process.stdout)
    assert process.returncode == 1
    assert not summary["complete"]
    assert sum(summary["images"].values()) == 3
    assert sorted(Path(path).name for path in summary["failed"]) == invalid_names
    assert "Images that failed (3)" in process.stderr
    assert "truncated.jpg" in Path("out/report.html").read_text()


def test_judge_error_fails_one_image_and_is_retried_on_resume():
    class FailingJudge(FakeSynthesisModel):
        is_failing = True

        def generate(self, requests):
            for request in requests:
                if self.is_failing and request.images[0].path == str(IMAGES[0]):
                    yield Reply(error="HTTP 500")
                else:
                    yield from super().generate([request])

    generator = FakeSynthesisModel()
    judge = FailingJudge()
    judge.get_identity = lambda: None  # it is the same model after its outage
    summary = eyechart.synthesize(IMAGES, model=generator, judge=judge, out="out", **SMALL_SEARCH).summary
    assert not summary.complete
    assert summary.failed == {str(IMAGES[0]): "the judge returned no reply: HTTP 500"}
    assert not generator.received_requests["judge"]
    assert not judge.received_requests["generate"]
    assert sum(summary.images.values()) == 2
    (failed_tree,) = [tree for tree in read_trees("out") if tree["image"] == str(IMAGES[0])]
    assert {(node["status"], "scores" in node) for node in failed_tree["nodes"][1:]} == {("waiting", False)}
    judge.is_failing = False
    assert eyechart.synthesize(IMAGES, model=generator, judge=judge, out="out", **SMALL_SEARCH).summary.complete
    request_keys = [request.compute_key() for request in generator.received_requests["generate"]]
    assert len(set(request_keys)) == len(request_keys)


def test_authentication_error_raises_and_preserves_previous_output():
    with ScriptedServer(FakeSynthesisModel().serve) as server:
        synthesize_with_server(server, "out")
        previous_files = read_data_files("out")
        previous_manifest = Path("out/synthesis.json").read_text()
        server.script = lambda call: make_error_response(401, "bad key")
        with pytest.raises(ModelError):
            synthesize_with_server(server, "out", budget=30)
    assert read_data_files("out") == previous_files
    assert Path("out/synthesis.json").read_text() == previous_manifest


def test_judge_of_same_provider_inherits_base_url():
    with ScriptedServer(FakeSynthesisModel().serve) as server:
        synthesize_with_server(server, "out", judge="openai:big", answers="free", judge_settings={"max-tokens": 900})
    actual = set()
    for call in server.calls:
        role = "judge" if parse_candidates(call.text) else "generator"
        actual.add((role, call.body["model"], call.body["temperature"], call.body.get("max_tokens")))
    assert actual == {("generator", "m", 0.8, None), ("judge", "big", 0.2, 900)}


def test_max_cost_covers_both_models_and_search_resumes(monkeypatch):
    model_settings = {"price_in": 1000, "price_out": 0, "batch_size": 1}  # a call costs 1
    generator = FakeSynthesisModel()
    judge = FakeSynthesisModel()
    judge.version = "judge"
    keywords = {"model": generator, "judge": judge, "judge_settings": model_settings, **model_settings, **SMALL_SEARCH}
    summary = eyechart.synthesize(IMAGES, out="out", max_cost=20, **keywords).summary
    assert generator.call_count + judge.call_count == 20
    assert judge.call_count > 0
    assert not summary.complete
    assert "--max-cost" in summary.stopped
    assert summary.unfinished == 3
    assert not read_rows("out/sharegpt_train.jsonl")  # an unfinished search writes no chains
    summary = eyechart.synthesize(IMAGES, out="out", **keywords).summary
    assert summary.complete
    assert generator.call_count + judge.call_count == summary.calls + summary.item_calls
    monkeypatch.setenv("EYECHART_CACHE", "another-cache")
    eyechart.synthesize(IMAGES, out="uninterrupted", **keywords)
    assert read_data_files("out") == read_data_files("uninterrupted")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_cost": 1}, "requires --price-in"),
        ({"max_cost": 1, "price_in": 1, "price_out": 1, "judge": "openai:big"}, "requires --judge-setting price_in"),
        ({"max_cost": 0, "price_in": 1, "price_out": 1}, "above 0"),
        ({"judge_settings": {"budget": 3}}, "not `budget`"),
        ({"workers": 2}, "raise --parallel"),
        ({"gpus_per_worker": 1}, "requires --workers"),
        (
            {"workers": 2, "judge": "other", "judge_settings": {"workers": 2}},
            "set workers and gpus_per_worker for each",
        ),
    ],
)
def test_invalid_model_settings_are_rejected_before_any_call(keywords, message):
    with ScriptedServer() as server, pytest.raises(InputError, match=message):
        synthesize_with_server(server, "out", **keywords)
    assert not server.calls
    assert not Path("out").exists()


def test_model_with_both_roles_is_opened_once(monkeypatch):
    worker_configs = []
    original_open_model = session.open_model

    def open_without_workers(model, settings, store, worker_config):
        worker_configs.append(worker_config)
        return original_open_model(model, settings, store)

    monkeypatch.setattr(session, "open_model", open_without_workers)
    worker_settings = {"workers": 2, "ray": "head:6379", "gpus_per_worker": 0.5}
    keywords = {"judge_settings": {"max_tokens": 99}, **worker_settings, **SMALL_SEARCH}
    eyechart.synthesize(IMAGES, model=FakeSynthesisModel(), out="out", **keywords)
    assert worker_configs == [WorkerConfig(**worker_settings)]


@pytest.mark.slow
def test_local_model_with_random_weights_follows_schemas(tiny_checkpoint_factory, monkeypatch):
    encoded_digests = []
    original_encode_images = EncoderRunner.encode_images

    def record_digests(runner, images):
        encoded_digests.extend(image.digest for image in images)
        return original_encode_images(runner, images)

    monkeypatch.setattr(EncoderRunner, "encode_images", record_digests)
    for name in ("_QUESTION_LIMIT", "_REASON_LIMIT"):  # the model fills each string to its limit
        monkeypatch.setattr(f"eyechart.synthesis.search.{name}", 8)
    monkeypatch.setattr("eyechart.synthesis.search.find_text_error", lambda *_: None)
    levels = [{"name": "fact", "description": "A fact.", "words": 1}] * 2
    prompts = {"generate": "{chain} {level}", "judge": "{candidates}"}
    keywords = {"levels": levels, "prompts": prompts, "budget": 4, "siblings": 1, "acceptance": 0, "answers": "free"}
    summary = eyechart.synthesize(
        IMAGES[:2], model=tiny_checkpoint_factory("smolvlm"), out="out", device="cpu", **keywords
    ).summary
    assert summary.complete
    assert summary.steps == {"accepted": 4}
    assert summary.calls == 8
    assert [encoded_digests.count(compute_file_digest(path)) for path in IMAGES[:2]] == [1, 1]
