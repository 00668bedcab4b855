"""A real Ray cluster of two nodes on loopback."""

import importlib.util
import os
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from encoder_fixtures import write_split_files
from helpers import CLI_COMMAND, DEMO_IMAGES, read_rows, run_cli, write_color_benchmark, write_rows

import eyechart
from eyechart.compat.ray import isolate_ray
from eyechart.files import get_cache_directory

TESTS_DIRECTORY = str(Path(__file__).parents[1])

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@pytest.fixture(scope="module")
def cluster():
    with isolate_ray(), pytest.MonkeyPatch.context() as patch:
        from ray.cluster_utils import Cluster

        patch.setenv("PYTHONPATH", TESTS_DIRECTORY)
        node_options = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}
        ray_cluster = Cluster(initialize_head=True, head_node_args={**node_options, "include_dashboard": False})
        try:
            ray_cluster.add_node(**node_options)
            assert ray_cluster.address.startswith("127.0.0.1:")
            assert "dashboard" not in ray_cluster.head_node.all_processes
            yield ray_cluster.address
        finally:
            ray_cluster.shutdown()


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_locally_and_on_ray(run_command, cluster, monkeypatch, tmp_path):
    """Yield the result of `run_command` in this process and then on the cluster, each with an empty cache."""
    for name, settings in {"local": {}, "distributed": {"ray": cluster}}.items():
        monkeypatch.setenv("EYECHART_CACHE", str(tmp_path / f"cache-{name}"))
        yield run_command(out=name, **settings)


def test_killed_worker_and_killed_driver_lose_and_duplicate_no_reply(cluster, tmp_path):
    (tmp_path / "driver-only").mkdir()
    benchmark = write_color_benchmark(tmp_path / "driver-only", image_count=400)
    log = tmp_path / "requests.log"
    log.touch()
    model = "worker_models:RemoteOracleModel"
    arguments = ["run", benchmark, "--model", model, "--system", log, "--ray", cluster, "--out", "run"]

    def read_log():
        return [line.split() for line in log.read_text().split("\n")[:-1]]

    def list_worker_pids():
        return list(dict.fromkeys(int(pid) for _, pid, _, _ in read_log()))

    with subprocess.Popen([*CLI_COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until(lambda: len(list_worker_pids()) == 2)
            os.kill(list_worker_pids()[0], signal.SIGKILL)
            wait_until(lambda: len(list_worker_pids()) == 3 and len(read_log()) > 800)
        finally:
            driver.kill()
        assert "A worker crashed" in driver.stderr.readline()
    wait_until(lambda: all(map(has_exited, list_worker_pids())))
    sent_count = len(read_log())
    with closing(sqlite3.connect(get_cache_directory() / "replies.sqlite")) as store:
        (stored_count,) = store.execute("SELECT count(*) FROM replies").fetchone()

    assert run_cli(*arguments).returncode == 0
    rows = read_rows("run/answers.jsonl")
    assert [row["id"] for row in rows] == [row["id"] for row in read_rows(benchmark)]
    assert {row["status"] for row in rows} == {"correct"}
    assert len({node for node, *_ in read_log()}) == 2
    assert len(read_log()) - sent_count == len(rows) - stored_count < len(rows)
    assignments = {(image, pid) for _, pid, image, _ in read_log()[sent_count:]}
    worker_counts = Counter(image for image, _ in assignments)
    assert set(worker_counts.values()) == {1}


def test_chains_stop_at_max_cost_and_resume_with_their_history(cluster, tmp_path):
    rows = read_rows(write_color_benchmark(tmp_path, image_count=60))
    benchmark = write_rows(tmp_path / "chains.jsonl", [row | {"chain": row["images"][0]} for row in rows])
    settings = {"model": "worker_models:ProcessIdModel", "context_mode": True, "price_in": 1000, "price_out": 0}
    stopped = eyechart.run(benchmark, ray=cluster, max_cost=10, **settings).summary
    assert 10 <= stopped.cost < len(rows)
    resumed = eyechart.run(benchmark, ray=cluster, **settings)
    assert resumed.summary.cost == len(rows)
    assert [reply.split()[1] for reply in resumed.answers["reply"]] == ["1", "3", "5"] * 60


def test_distributed_model_answers_equal_local_answers(cluster, tiny_checkpoint_factory, tmp_path, monkeypatch):
    benchmark = write_color_benchmark(tmp_path)
    (tmp_path / "0.png").write_text("invalid")

    def run_command(**settings):
        return eyechart.run(
            benchmark, model=tiny_checkpoint_factory("llava"), max_tokens=6, corrupt=["noise"], **settings
        )

    local, distributed = run_locally_and_on_ray(run_command, cluster, monkeypatch, tmp_path)
    assert local.summary.errors == 3
    assert local.answers["reply"].n_unique() > 3
    assert distributed.answers.drop("error").equals(local.answers.drop("error"))
    assert distributed.manifest.identity == local.manifest.identity


@pytest.mark.parametrize("command", ["probe", "retrieve"])
def test_distributed_encoder_metrics_equal_local_metrics(cluster, tmp_path, monkeypatch, command):
    dataset = write_split_files(tmp_path / "dataset")

    def run_command(**settings):
        return getattr(eyechart, command)(dataset, model="encoder_fixtures:MeanColorEncoder", **settings)

    local, distributed = run_locally_and_on_ray(run_command, cluster, monkeypatch, tmp_path)
    assert local.summary.correct
    assert distributed.summary == local.summary
    assert distributed.answers.equals(local.answers)


def test_distributed_synthesis_equals_local_synthesis(cluster, tmp_path, monkeypatch):
    def synthesize_chains(out, **settings):
        eyechart.synthesize(DEMO_IMAGES[:3], model="fake_synthesis_model:FakeSynthesisModel", out=out, **settings)
        return {path.name: path.read_text().replace(out, "") for path in Path(out).glob("*.jsonl")}

    local, distributed = run_locally_and_on_ray(synthesize_chains, cluster, monkeypatch, tmp_path)
    assert local["sharegpt_train.jsonl"]
    assert distributed == local


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("worker_models:CrashingModel", {"workers": 1}, "workers crashed 3 times"),
        ("worker_models:FailingModel", {}, "simulated model failure"),
        ("worker_models:MissingModel", {}, "does not load"),
        ("helpers:OracleModel", {"gpus_per_worker": 1}, "there are GPUs for 0 workers"),
        ("openai:gpt", {"base_url": "http://127.0.0.1:9"}, "raise --parallel"),
    ],
)
def test_worker_failures_are_explained(cluster, tmp_path, model, settings, message):
    with pytest.raises(eyechart.EyechartError, match=message):
        eyechart.run(write_color_benchmark(tmp_path, image_count=1), model=model, ray=cluster, **settings)


def test_workers_flag_starts_a_local_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TESTS_DIRECTORY)
    process = run_cli(
        "run", write_color_benchmark(tmp_path), "--model", "helpers:OracleModel", "--workers", 2, "--out", "run"
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert [row["status"] for row in read_rows("run/answers.jsonl")] == ["correct"] * 18
