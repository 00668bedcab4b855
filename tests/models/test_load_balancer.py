"""The driver's and the worker's side of a distributed model, without Ray."""

import pytest

from eyechart.errors import ModelError
from eyechart.models import load_balancer, replicas
from eyechart.models.base import RequestQueue
from eyechart.models.distributed import merge_statistics
from eyechart.models.load_balancer import LoadBalancer
from eyechart.models.replicas import BackendReplica, ReplicaTask
from eyechart.types import ExecutionStatistics, ImageRef, Message, Reply, Request


def make_requests(images, requests_per_image=1):
    return [
        Request((Message("user", (ImageRef(f"{image}.png", str(image)), str(index))),))
        for image in images
        for index in range(requests_per_image)
    ]


def get_digests(load):
    return {request.images[0].digest for request in load.requests.values()}


def create_balancer(requests, window=512):
    balancer = LoadBalancer(2, window)
    balancer.set_source(RequestQueue(requests))
    balancer.assign_requests([0, 1])
    return balancer


def test_backend_that_takes_every_request_gets_a_large_batch_of_complete_image_groups():
    balancer = create_balancer(make_requests(range(400), 3))
    assert [len(load.requests) for load in balancer.loads.values()] == [129, 129]
    for _ in range(30):
        for load in balancer.loads.values():
            load.queued_count = 0
        balancer.assign_requests([0, 1])
    assert [len(load.requests) for load in balancer.loads.values()] == [600, 600]
    assert not get_digests(balancer.loads[0]) & get_digests(balancer.loads[1])


def test_next_request_on_an_image_goes_to_the_same_worker():
    balancer = create_balancer(make_requests(range(2)))
    expected = [get_digests(load) for load in balancer.loads.values()]
    for worker_id, load in balancer.loads.items():
        load.queued_count = 0
        balancer.complete_request(worker_id, *load.requests)
    balancer.set_source(RequestQueue(make_requests([1, 0])))
    balancer.assign_requests([0, 1])
    assert [get_digests(load) for load in balancer.loads.values()] == expected == [{"0"}, {"1"}]


def test_one_image_with_many_requests_is_divided_among_workers():
    balancer = create_balancer(make_requests([0], 5000))
    assert [len(load.requests) for load in balancer.loads.values()] == [1024, 1024]


def test_image_bytes_limit_the_assigned_requests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(load_balancer, "MAX_FILE_BYTES", 300)
    for image in range(100):
        (tmp_path / f"{image}.png").write_bytes(bytes(100))
    balancer = create_balancer(make_requests(range(100)))
    assert list(balancer.loads[0].file_sizes) == ["0.png", "2.png", "4.png"]
    balancer.complete_request(0, 0)
    balancer.assign_requests([0, 1])
    assert list(balancer.loads[0].file_sizes) == ["2.png", "4.png", "6.png"]


def test_crashed_workers_requests_are_reassigned_until_the_third_crash():
    balancer = LoadBalancer(1, 512)
    balancer.set_source(RequestQueue(make_requests([0], 3)))
    balancer.assign_requests([0])
    balancer.complete_request(0, 0)
    for worker_id in (1, 2):
        balancer.remove_worker(worker_id - 1, "killed")
        balancer.assign_requests([worker_id])
        assert list(balancer.loads[worker_id].requests) == [1, 2]
    with pytest.raises(ModelError, match="crashed 3 times on the same task: killed"):
        balancer.remove_worker(2, "killed")


class CountdownBackend:
    """A request's text is the number of steps that it takes. A negative number fails the model."""

    window = 8

    def get_identity(self):
        return {}

    def get_statistics(self):
        return None

    def generate_replies(self, source, cancellation):
        step_counts = {}
        while True:
            if not cancellation.reason:
                step_counts |= {
                    request_id: int(request.text) for request_id, request in iter(source.take_request, None)
                }
            if not step_counts:
                return
            step_counts = {request_id: count - 1 for request_id, count in step_counts.items()}
            yield [(request_id, Reply("done")) for request_id, count in step_counts.items() if count == 0]
            if min(step_counts.values()) < 0:
                raise ModelError("out of memory")
            step_counts = {request_id: count for request_id, count in step_counts.items() if count}


def call_replica(replica, step_counts, epoch=0, cancellation_reason=None):
    requests = [(request_id, Request((Message("user", (str(count),)),))) for request_id, count in step_counts.items()]
    task = ReplicaTask(epoch=epoch, requests=requests, remaining_count=0, cancellation_reason=cancellation_reason)
    return replica.run_task(task)


@pytest.fixture
def replica():
    return BackendReplica(lambda store: ("countdown", CountdownBackend()), store=None)


def test_requests_join_a_replicas_running_batch(replica, monkeypatch):
    monkeypatch.setattr(replicas, "_TIME_SLICE_SECONDS", 0)
    outputs = [call_replica(replica, step_counts) for step_counts in ({0: 3}, {1: 1}, {}, {})]
    assert [[request_id for request_id, _ in output.replies] for output in outputs] == [[], [1], [0], []]
    assert [output.is_idle for output in outputs] == [False, False, False, True]


def test_cancelled_replica_finishes_its_batch_and_starts_again_in_a_new_epoch(replica, monkeypatch):
    monkeypatch.setattr(replicas, "_TIME_SLICE_SECONDS", 0)
    call_replica(replica, {0: 2})
    assert call_replica(replica, {1: 1}, cancellation_reason="cost").replies == [(0, Reply("done"))]
    assert call_replica(replica, {}, cancellation_reason="cost").is_idle
    assert call_replica(replica, {2: 1}, epoch=1).replies == [(2, Reply("done"))]


def test_failing_replica_returns_its_finished_replies(replica, monkeypatch):
    monkeypatch.setattr(replicas, "_TIME_SLICE_SECONDS", 600)
    output = call_replica(replica, {0: 1, 1: -1})
    assert output.replies == [(0, Reply("done"))]
    assert output.error == "out of memory"


def test_merged_statistics_add_tokens_and_use_wall_time():
    tokens = {"prompt_tokens": 100, "reused_prompt_tokens": 60, "output_tokens": 10}
    first = ExecutionStatistics(modes={"packed": 3}, optimizations=["onednn"], seconds=7, startup_seconds=2, **tokens)
    second = ExecutionStatistics(modes={"packed": 1, "plain": 2}, disabled={"onednn": "slower"}, seconds=6, **tokens)
    assert merge_statistics([first, second], wall_seconds=10) == ExecutionStatistics(
        modes={"packed": 4, "plain": 2},
        optimizations=["onednn"],
        disabled={"onednn": "slower"},
        prompt_tokens=200,
        reused_prompt_tokens=120,
        output_tokens=20,
        seconds=8,
        startup_seconds=2,
    )
