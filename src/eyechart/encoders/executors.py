"""Jobs on an encoder, in this process or on Ray workers. Neither writes the feature cache."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from eyechart.config.model import ModelSettings, WorkerConfig
from eyechart.distributed.pool import WorkerPool
from eyechart.distributed.worker import InMemoryMetadataStore
from eyechart.encoders.extraction import get_tower, unload_tower
from eyechart.encoders.spec import Encoder, EncoderSpec, find_encoder
from eyechart.models.base import MetadataStore
from eyechart.types import ImageRef

type Job[Output] = tuple[Callable[[EncoderSpec], Output], Sequence[ImageRef]]  # with the images that it reads

_MAX_JOBS_PER_BATCH = 16


class LocalExecutor:
    def __init__(self, spec: EncoderSpec) -> None:
        self.spec = spec

    def run_jobs[T](self, jobs: Iterable[Job[T]], job_count: int, use_threads: bool) -> Generator[tuple[int, T]]:
        """Yield each job's index and output, in any order. While one thread decodes, another runs the model."""
        if not use_threads:
            yield from enumerate(function(self.spec) for function, _ in jobs)
            return
        tower = get_tower(self.spec)
        thread_count = 2 if self.spec.custom_encoder is not None else tower.device_config.loader_count + 1
        initializer = None
        with ExitStack() as stack:
            if tower.can_run_concurrently:  # on a CPU, a pass per thread on part of the cores is faster than one pass
                import torch

                core_count = torch.get_num_threads()
                thread_count = next((count for count in (4, 3, 2) if core_count % count == 0), 2)
                initializer = partial(torch.set_num_threads, math.ceil(core_count / thread_count))
                stack.callback(torch.set_num_threads, core_count)
            pool = ThreadPoolExecutor(thread_count, initializer=initializer)
            stack.callback(pool.shutdown, cancel_futures=True)
            yield from enumerate(pool.map(lambda job: job[0](self.spec), jobs, buffersize=thread_count))

    def call_function[T](self, function: Callable[[EncoderSpec], T]) -> T:
        ((_, output),) = self.run_jobs([(function, ())], 1, use_threads=False)
        return output

    def close(self) -> None:
        unload_tower()
        if self.spec.on_close:
            self.spec.on_close()


class _JobBatch(NamedTuple):
    start_index: int
    jobs: list[Job[Any]]
    use_threads: bool


class _EncoderReplica(LocalExecutor):
    def __init__(self, model: str | Path | Encoder, settings: ModelSettings, store: MetadataStore) -> None:
        super().__init__(find_encoder(model, settings, store))

    def get_info(self) -> EncoderSpec:
        return replace(self.spec, checkpoint=None, adapter=None, custom_encoder=None, on_close=None)

    def run_task(self, task: _JobBatch) -> list[tuple[int, Any]]:
        outputs = self.run_jobs(task.jobs, len(task.jobs), task.use_threads)
        return [(task.start_index + index, output) for index, output in outputs]


class RayExecutor(LocalExecutor):
    """Its `spec` identifies the encoder but cannot load it, so only the workers need the weights."""

    def __init__(self, model: str | Path | Encoder, settings: ModelSettings, config: WorkerConfig) -> None:
        # Encoders store no metadata, so the caller may close its store before the jobs run.
        self._pool = WorkerPool(partial(_EncoderReplica, model, settings), config, InMemoryMetadataStore({}))
        super().__init__(self._pool.replica_info)

    def run_jobs[T](self, jobs: Iterable[Job[T]], job_count: int, use_threads: bool) -> Generator[tuple[int, T]]:
        def iter_batches(pending_jobs: Iterator[Job[T]]) -> Iterator[tuple[_JobBatch, list[ImageRef]]]:
            start = 0
            while start < job_count:
                # Batches shrink toward the end, so that the workers finish together.
                size = min(_MAX_JOBS_PER_BATCH, (job_count - start) // (2 * self._pool.worker_count) + 1)
                batch = _JobBatch(start, list(islice(pending_jobs, size)), use_threads)
                yield batch, [image for _, images in batch.jobs for image in images]
                start += size

        for result in self._pool.map_tasks(iter_batches(iter(jobs))):
            yield from result.output

    def close(self) -> None:
        self._pool.close()


def open_executor(
    model: str | Path | Encoder, settings: ModelSettings, store: MetadataStore, config: WorkerConfig | None = None
) -> LocalExecutor:
    """Return an executor, on Ray if `config` is set. No weights are loaded yet."""
    return RayExecutor(model, settings, config) if config else LocalExecutor(find_encoder(model, settings, store))
