"""`WorkerPool` on a fake Ray."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_ray import FakeRay, SimulatedCrash

from eyechart.config.model import WorkerConfig
from eyechart.distributed import pool as pool_module
from eyechart.distributed.pool import WorkerPool, allocate_resources
from eyechart.distributed.worker import InMemoryMetadataStore
from eyechart.errors import ModelError


class ScriptedReplica:
    """A task is a command and its argument."""

    def __init__(self, store):
        self.store = store
        self.identity = {"revision": "1"}

    def get_info(self):
        return SimpleNamespace(identity=self.identity)

    def run_task(self, task):
        match task:
            case "copy", name:
                self.store.set_metadata(f"copy of {name}", self.store.get_metadata(name))
            case "warn", message:
                logging.getLogger("eyechart.models").warning(message)
            case "change", revision:
                self.identity = {"revision": revision}
            case "fail", message:
                raise ValueError(message)
            case "crash", max_crash_count:
                crash_count = len(list(Path().glob("crash-*")))
                if crash_count < max_crash_count:
                    Path(f"crash-{crash_count}").touch()
                    raise SimulatedCrash
        return task


@pytest.fixture
def store():
    return InMemoryMetadataStore({"mode": "packed"})


@pytest.fixture
def pool(monkeypatch, store):
    ray = FakeRay()
    monkeypatch.setattr(pool_module, "connect_ray", lambda address, stack: ray)
    pool = WorkerPool(ScriptedReplica, WorkerConfig(workers=2), store)
    yield pool
    pool.close()
    assert not ray.actors


def run_tasks(pool, *tasks):
    return [result.output for result in pool.map_tasks((task, []) for task in tasks)]


def test_metadata_is_sent_to_workers_and_merged_back(pool, store):
    run_tasks(pool, ("copy", "mode"))
    assert store.new_entries == {"copy of mode": "packed"}


def test_message_logged_by_every_worker_is_logged_once(pool, caplog):
    run_tasks(pool, ("warn", "slow kernel"), ("warn", "slow kernel"))
    assert caplog.messages == ["slow kernel"]


def test_different_identity_raises_model_error(pool):
    assert pool.replica_info.identity == {"revision": "1"}
    with pytest.raises(ModelError, match="different models"):
        run_tasks(pool, ("change", "2"))


def test_replica_exception_becomes_model_error(pool):
    with pytest.raises(ModelError, match="a worker failed: ValueError: invalid shape"):
        run_tasks(pool, ("fail", "invalid shape"))


def test_task_is_retried_after_two_crashes(pool):
    assert run_tasks(pool, ("crash", 2)) == [("crash", 2)]


def test_third_crash_on_one_task_raises_model_error(pool):
    with pytest.raises(ModelError, match="crashed 3 times on the same task"):
        run_tasks(pool, ("crash", 3))


@pytest.mark.parametrize(
    ("gpu_count", "config", "expected"),
    [
        (4, WorkerConfig(), (8, {"num_gpus": 1, "num_cpus": 8})),
        (4, WorkerConfig(gpus_per_worker=3), (2, {"num_gpus": 3, "num_cpus": 32})),
        (1, WorkerConfig(gpus_per_worker=0.5), (4, {"num_gpus": 0.5, "num_cpus": 16})),
        (0, WorkerConfig(), (2, {"num_gpus": 0, "num_cpus": 32})),
        (0, WorkerConfig(workers=128), (128, {"num_gpus": 0, "num_cpus": 0.5})),
    ],
)
def test_resources_of_two_nodes_are_divided_among_workers(gpu_count, config, expected):
    assert allocate_resources([{"CPU": 32, "GPU": gpu_count}] * 2, config) == expected
