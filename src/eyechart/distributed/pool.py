"""A pool of identical replicas on Ray workers. Each call carries the image files that it needs."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from eyechart.compat.ray import connect_ray
from eyechart.config.model import WorkerConfig
from eyechart.distributed.worker import ReplicaFactory, Worker, WorkerResponse
from eyechart.errors import InputError, ModelError, format_exception
from eyechart.types import ImageRef

logger = logging.getLogger(__name__)

SCHEDULING_TIMEOUT_SECONDS = 120
_MAX_CRASH_COUNT = 3

type _Job[Task] = tuple[Task | None, Sequence[ImageRef]]


class _DriverStore(Protocol):
    def get_all_metadata(self) -> dict[str, str]: ...
    def set_metadata(self, name: str, value: str) -> None: ...


@dataclass
class _WorkerHandle:
    actor: Any
    # The pending calls with their tasks, oldest first. Until the worker is ready, this is its start-up call.
    calls: deque[tuple[Any, Any]]
    is_ready: bool = False
    file_paths: set[str] = field(default_factory=set)  # of the files that it holds after its last call


@dataclass(frozen=True)
class WorkerResult[Task, Output]:
    worker_id: int
    task: Task
    output: Output


@dataclass(frozen=True)
class WorkerCrash:
    """The worker's pending calls are lost. Its replacement gets a new id."""

    worker_id: int
    message: str


class CrashCounter(Counter[int]):
    def record_crash(self, task_ids: Collection[int], message: str) -> None:
        self.update(task_ids)
        if any(self[task_id] >= _MAX_CRASH_COUNT for task_id in task_ids):
            raise ModelError(f"workers crashed {_MAX_CRASH_COUNT} times on the same task: {message}")


class WorkerPool[Task, Output]:
    """Replaces crashed workers, forwards their logs and metadata, and compares their identities."""

    def __init__(self, create_replica: ReplicaFactory[Task, Output], config: WorkerConfig, store: _DriverStore) -> None:
        """`replica_info` comes from a worker, since its hardware determines the dtype."""
        self.replica_info: Any = None
        self._store = store
        self._worker_arguments = (create_replica, store.get_all_metadata())
        self._logged_messages: set[str] = set()
        self._handles: dict[int, _WorkerHandle] = {}
        self._next_worker_id = 0
        self._startup_crash_count = 0
        self._last_ready_time = time.monotonic()
        with ExitStack() as stack:
            self._ray = connect_ray(config.ray, stack)
            nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
            self.worker_count, self._resources = allocate_resources(nodes, config)
            self._actor_class = self._ray.remote(Worker).options(**self._resources, scheduling_strategy="SPREAD")
            stack.callback(lambda: [self._ray.kill(handle.actor) for handle in self._handles.values()])
            for _ in range(self.worker_count):
                self._start_worker()
            list(self.map_tasks([(None, [])]))
            self.close = stack.pop_all().close

    @property
    def ready_ids(self) -> list[int]:
        return [worker_id for worker_id, handle in self._handles.items() if handle.is_ready]

    def count_calls(self, worker_id: int) -> int:
        return len(self._handles[worker_id].calls)

    def submit_task(self, worker_id: int, task: Task | None, image_paths: Iterable[str]) -> None:
        """Queue a call on a ready worker, which holds the files of `image_paths` until a call omits them."""
        handle = self._handles[worker_id]
        retained_paths = []
        new_files = {}
        for path in dict.fromkeys(image_paths):
            if path in handle.file_paths:
                retained_paths.append(path)
            else:
                with suppress(OSError):  # the worker's image loader reports the error
                    new_files[path] = Path(path).read_bytes()
        handle.file_paths = {*retained_paths, *new_files}
        handle.calls.append((handle.actor.run_task.remote(task, new_files, retained_paths), task))

    def poll_event(self, timeout_seconds: float) -> WorkerResult[Task, Output] | WorkerCrash | None:
        """Wait for one call to end, and raise its error. A worker's results come in call order."""
        if self.ready_ids:
            self._last_ready_time = time.monotonic()
        worker_ids = {handle.calls[0][0]: worker_id for worker_id, handle in self._handles.items() if handle.calls}
        finished_calls, _ = self._ray.wait(list(worker_ids), timeout=timeout_seconds)
        if not finished_calls:
            if time.monotonic() - self._last_ready_time > SCHEDULING_TIMEOUT_SECONDS:
                raise ModelError(f"Ray scheduled no worker with {self._resources} in {SCHEDULING_TIMEOUT_SECONDS} s")
            return None
        worker_id = worker_ids[finished_calls[0]]
        # Ray returns the first finished call of the list, so this worker moves to the end of it.
        handle = self._handles[worker_id] = self._handles.pop(worker_id)
        call, task = handle.calls.popleft()
        try:
            response = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return self._replace_worker(worker_id, format_exception(error))
        if not handle.is_ready:
            handle.is_ready = True
            return None
        self._process_response(response)
        return WorkerResult(worker_id, task, response.output)

    def map_tasks(self, jobs: Iterable[_Job[Task]]) -> Iterator[WorkerResult[Task, Output]]:
        """Run each task on any idle worker, again after a crash. Results come in any order."""
        new_jobs = iter(jobs)
        retry_jobs: deque[_Job[Task]] = deque()
        running_jobs = {}
        crash_counter = CrashCounter()
        while True:
            idle_ids = [worker_id for worker_id in self.ready_ids if worker_id not in running_jobs]
            for worker_id in idle_ids:
                job = retry_jobs.popleft() if retry_jobs else next(new_jobs, None)
                if job is not None:
                    running_jobs[worker_id] = job
                    self.submit_task(worker_id, job[0], list_image_paths(job[1]))
            if idle_ids and not running_jobs:
                return
            event = self.poll_event(0.2)
            if event is None or event.worker_id not in running_jobs:
                continue
            task, _ = running_jobs[event.worker_id]
            if isinstance(event, WorkerCrash):
                crash_counter.record_crash([id(task)], event.message)
                retry_jobs.append(running_jobs.pop(event.worker_id))
            elif event.task is task:  # otherwise it belongs to an earlier, abandoned `map_tasks`
                del crash_counter[id(task)], running_jobs[event.worker_id]
                yield event

    def _start_worker(self) -> None:
        actor = self._actor_class.remote(*self._worker_arguments)
        self._handles[self._next_worker_id] = _WorkerHandle(actor, deque([(actor.check_ready.remote(), None)]))
        self._next_worker_id += 1

    def _replace_worker(self, worker_id: int, message: str) -> WorkerCrash:
        handle = self._handles.pop(worker_id)
        self._ray.kill(handle.actor)
        if not handle.is_ready:
            self._startup_crash_count += 1
            if self._startup_crash_count >= _MAX_CRASH_COUNT:
                raise ModelError(f"workers crashed {_MAX_CRASH_COUNT} times at start-up: {message}")
        logger.warning("A worker crashed. A new worker takes over its tasks.")
        self._start_worker()
        return WorkerCrash(worker_id, message)

    def _process_response(self, response: WorkerResponse) -> None:
        for record in response.log_records:
            message = record.getMessage()
            if message not in self._logged_messages:  # all replicas log the same messages
                self._logged_messages.add(message)
                logger.log(record.levelno, "%s", message)
        if response.error is not None:
            raise response.error
        self.replica_info = self.replica_info or response.info
        if response.info.identity != self.replica_info.identity:
            identities = f"{response.info.identity} and {self.replica_info.identity}"
            raise ModelError(f"the workers loaded different models: {identities}")
        for name, value in response.new_metadata.items():
            self._store.set_metadata(name, value)


def allocate_resources(nodes: list[dict[str, float]], config: WorkerConfig) -> tuple[int, dict[str, float]]:
    """Return the worker count (by default one per GPU, or else per node) and each worker's resources."""
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise InputError("the Ray cluster has no node with a CPU")
    num_gpus = config.gpus_per_worker
    if num_gpus is None:
        num_gpus = 1 if any(node.get("GPU") for node in nodes) else 0
    if num_gpus:
        nodes = [node for node in nodes if node.get("GPU", 0) >= num_gpus]
        capacities = [int(node["GPU"] / num_gpus) for node in nodes]
        capacity = sum(capacities)
        worker_count = config.workers or capacity
        if not 0 < worker_count <= capacity:
            message = f"there are GPUs for {capacity} workers at {num_gpus:g} each"
            raise InputError(f"{message}; change --workers or --gpus-per-worker")
    else:
        worker_count = config.workers or len(nodes)
        capacities = [math.ceil(worker_count / len(nodes))] * len(nodes)
    num_cpus = min(node["CPU"] / count for node, count in zip(nodes, capacities, strict=True))
    # Ray gives a worker one thread per whole CPU.
    return worker_count, {"num_gpus": num_gpus, "num_cpus": int(num_cpus) or math.floor(num_cpus * 100) / 100}


def list_image_paths(image_refs: Sequence[ImageRef]) -> list[str]:
    """Return the files that loading these images reads, with their tiles and masks."""
    paths = []
    for image_ref in image_refs:
        paths.append(image_ref.path)
        paths += [corruption.mask for corruption in image_ref.edits if corruption.mask]
        paths += list_image_paths(image_ref.tiles)
    return paths
