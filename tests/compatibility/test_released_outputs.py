"""The stores, caches and directories that the release wrote are reused without a new model call."""

import json
from importlib import metadata
from pathlib import Path

import pytest

import eyechart
from compatibility import scenarios
from compatibility.observations import assert_superset, digest_columns, digest_directory
from compatibility.stubs import Author, Classifier, Encoder
from compatibility.workspace import (
    compute_identity_digest,
    read_json,
    read_json_lines,
    read_snapshot,
    read_stored_replies,
    restore_output,
    update_stored_identity,
)

TRANSFORMERS_VERSION = ".".join(metadata.version("transformers").split(".")[:2])
PUBLISHED_BENCHMARKS = ["hvcu", "heritage", "fgbmk"]


def assert_store_answers_every_request(store_name, **settings):
    stored_replies, snapshot = read_stored_replies(), read_snapshot(store_name)
    for name in scenarios.STORED_RUNS:
        assert scenarios.run_stored(name, dry_run=True, **settings).calls == 0, name
        scenarios.run_stored(name, out=name, **settings)
        assert_superset(digest_columns(read_json_lines(f"{name}/answers.jsonl")), snapshot[name])
    assert read_stored_replies() == stored_replies


def read_feature_files():
    return {path: path.read_bytes() for path in Path("cache/features").glob("*/*")}


def test_api_store_is_reused(server):
    restore_output("api-store", "cache")
    update_stored_identity(endpoint=server.url)
    assert_store_answers_every_request("api-store", base_url=server.url, **scenarios.API_SETTINGS)
    assert len(server.calls) == len(scenarios.STORED_RUNS)  # only the version check of each run


def test_local_store_is_reused():
    restore_output("local-store", "cache")
    update_stored_identity(transformers=TRANSFORMERS_VERSION)
    assert_store_answers_every_request("local-store", **scenarios.LOCAL_SETTINGS)


def test_custom_encoder_features_and_probe_directory_are_reused():
    restore_output("features", "cache/features")
    encoder, feature_files = Encoder(), read_feature_files()
    summary = eyechart.probe("flowers", model=encoder, out=restore_output("probe"), **scenarios.CACHED_PROBE).summary
    assert encoder.image_count == 0
    assert read_feature_files() == feature_files
    assert_superset([summary.accuracy, summary.interval], read_snapshot("features")["custom"])


def test_local_encoder_features_are_reused():
    for directory in list(restore_output("features", "cache/features").iterdir()):
        layout = read_json(directory / "layout.json")
        if "transformers" in layout:  # its version is part of the directory's name
            identity = {key: value for key, value in layout.items() if key not in ("encoder", "widths")}
            assert directory.name == compute_identity_digest(identity)[:32]
            identity["transformers"] = TRANSFORMERS_VERSION
            directory.rename(directory.with_name(compute_identity_digest(identity)[:32]))
    feature_files = read_feature_files()
    summary = eyechart.probe("flowers", model="checkpoint", device="cpu", **scenarios.CACHED_PROBE).summary
    assert read_feature_files() == feature_files
    assert_superset([summary.accuracy, summary.interval], read_snapshot("features")["local"])


@pytest.mark.parametrize(("name", "destination"), [("search", "search"), ("search-store", "cache")])
def test_finished_search_makes_no_call(name, destination):
    restore_output(name, destination)
    author = Author()
    scenarios.run_search(author, "search")
    assert author.call_count == 0
    assert_superset(scenarios.observe_search_directory("search"), read_snapshot("scenarios/synthesize")["finished"])


def test_search_of_a_model_without_get_identity_opens(monkeypatch):
    restore_output("search", "search")
    monkeypatch.delattr(Author, "get_identity")
    assert scenarios.run_search(Author(), "search").summary.complete


def test_interrupted_search_resumes():
    directory = restore_output("search-interrupted", "search")
    author = Author()
    summary = scenarios.run_search(author, directory).summary
    assert 0 < author.call_count < summary.calls + summary.item_calls
    assert_superset(scenarios.observe_search_directory("search"), read_snapshot("scenarios/synthesize")["finished"])


def test_search_extends_with_a_larger_budget():
    scenarios.run_search(Author(), restore_output("search"), budget=14)
    assert_superset(scenarios.observe_search_directory("search"), read_snapshot("scenarios/synthesize")["extended"])


def test_built_benchmarks_run():
    restore_output("built-catalogue")
    restore_output("built-labeled")
    assert_superset(scenarios.observe_built_runs(), read_snapshot("built"))


@pytest.mark.parametrize("name", ["catalogue", "labeled"])
def test_rebuild_overwrites_with_the_same_questions(name):
    directory = restore_output(f"built-{name}")
    expected = json.loads(json.dumps(digest_directory(directory)))
    source, settings = scenarios.BUILDS[name]
    eyechart.build(source, out=directory, overwrite=True, **settings)
    assert_superset(digest_directory(directory), expected)


@pytest.mark.parametrize("kind", ["run", "export"])
@pytest.mark.parametrize("name", PUBLISHED_BENCHMARKS)
def test_released_results_score_the_same(kind, name):
    directory = str(restore_output(f"{kind}-{name}"))
    assert_superset(scenarios.observe_scores(directory), read_snapshot("benchmark-runs")[directory])


@pytest.mark.parametrize("name", PUBLISHED_BENCHMARKS)
def test_incomplete_run_directory_resumes(name):
    directory = restore_output(f"run-{name}")
    fingerprint = read_json(directory / "run.json")["fingerprint"]
    scenarios.run_benchmark(name, Classifier(), directory, limit=3)
    assert read_json(directory / "run.json")["fingerprint"] == fingerprint
    assert_superset(scenarios.observe_scores(str(directory)), read_snapshot("benchmark-runs")[f"resumed-{name}"])


def test_custom_model_without_get_identity_is_asked_again_once(monkeypatch):
    monkeypatch.setattr(Classifier, "get_identity", lambda self: None)
    scenarios.run_benchmark("table", Classifier(), "run")
    monkeypatch.delattr(Classifier, "get_identity")
    summaries = [scenarios.run_benchmark("table", Classifier(), "run").summary for _ in range(2)]
    assert [bool(summary.new_replies) for summary in summaries] == [True, False]
