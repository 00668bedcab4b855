"""The Ray actor that holds one replica, without access to the driver's files or store."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from eyechart.errors import EyechartError, ModelError, format_exception
from eyechart.files import compute_file_digest
from eyechart.media import images


@dataclass
class InMemoryMetadataStore:
    """A worker's `MetadataStore`: a copy of the driver's entries, and the entries to send back."""

    entries: dict[str, str]
    new_entries: dict[str, str] = field(default_factory=dict)

    def get_metadata(self, name: str) -> str | None:
        return self.entries.get(name)

    def set_metadata(self, name: str, value: str) -> None:
        self.new_entries[name] = value

    def get_all_metadata(self) -> dict[str, str]:
        return self.entries

    def get_file_digests(self, paths: Sequence[str]) -> dict[str, str]:
        return {path: compute_file_digest(path) for path in paths}


class Replica[Task, Output](Protocol):
    def get_info(self) -> Any:
        """Return a description whose `identity` must be equal on all workers."""

    def run_task(self, task: Task) -> Output: ...


type ReplicaFactory[Task, Output] = Callable[[InMemoryMetadataStore], Replica[Task, Output]]


@dataclass
class WorkerResponse:
    info: Any = None
    output: Any = None
    error: EyechartError | None = None
    new_metadata: dict[str, str] = field(default_factory=dict)
    log_records: list[logging.LogRecord] = field(default_factory=list)


class Worker:
    def __init__(self, create_replica: ReplicaFactory[Any, Any], metadata: dict[str, str]) -> None:
        self._create_replica = create_replica
        self._store = InMemoryMetadataStore(metadata)
        self._replica: Replica[Any, Any] | None = None

    def check_ready(self) -> None:
        """This call completes once Ray has scheduled the actor."""

    def run_task(self, task: Any, new_files: dict[str, bytes], retained_paths: list[str]) -> WorkerResponse:
        """The first call creates the replica. If `task` is None, the response has no `output`."""
        response = WorkerResponse()
        handler = logging.Handler()
        vars(handler)["emit"] = response.log_records.append
        logger = logging.getLogger("eyechart")
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        images.transferred_files = {path: images.transferred_files[path] for path in retained_paths} | new_files
        try:
            self._replica = self._replica or self._create_replica(self._store)
            response.output = None if task is None else self._replica.run_task(task)
            response.info = self._replica.get_info()
        except EyechartError as error:
            response.error = error
        except Exception as error:
            response.error = ModelError(f"a worker failed: {format_exception(error)}")
        response.new_metadata = self._store.new_entries
        self._store.new_entries = {}
        return response
