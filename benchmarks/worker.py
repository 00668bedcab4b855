"""The subprocess in which one source tree runs a model. `harness.Worker` starts it.

It reads jobs from stdin and writes measurements to stdout, both as JSON Lines. It must work with both the current
source and the release.
"""

import dataclasses
import importlib.util
import json
import os
import pkgutil
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import msgspec

import eyechart

# The functions to patch, and the batch limits that the engine selects for a GPU with 80 GB.
if importlib.util.find_spec("eyechart.runner"):
    OPEN_MODEL = "eyechart.models.session.open_model"
    MAKE_REQUEST = "eyechart.runner.request_factory.RequestFactory.make_request"
    MAKE_DEVICE_CONFIG = "eyechart.models.local.device.DeviceConfig.from_settings"
    GPU_BATCH_LIMITS = {"max_num_seqs": 1024, "max_step_tokens": 16384, "max_encoder_tokens": 16384}
else:  # the release
    OPEN_MODEL = "eyechart.api.run.open_model"
    MAKE_REQUEST = "eyechart.running.prompts.Prompter.request"
    MAKE_DEVICE_CONFIG = "eyechart.models.local.hardware.Hardware.choose"
    GPU_BATCH_LIMITS = {"rows": 320, "batch_tokens": 81920, "pass_tokens": 16384, "pass_cost": 512, "window": 512}


class StoreProxy:
    """Forwards to the current run's store. The backend outlives the store that it was opened with."""

    target = None

    def __getattr__(self, name):
        return getattr(self.target, name)


class PreloadedRunner:
    """Calls `eyechart.run` with an empty reply store each time, and keeps the first call's backend open."""

    def __init__(self, scratch_directory):
        self._scratch_directory = scratch_directory
        self._original_open_model = pkgutil.resolve_name(OPEN_MODEL)
        self._store = StoreProxy()
        self._name = self._backend = None

    def measure_run(self, paths, settings, reply_lengths, count_operations):
        requests = {}
        previous_statistics = self._get_statistics()
        directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, EYECHART_CACHE=str(directory)))
            stack.enter_context(mock.patch(OPEN_MODEL, self._open_model))
            stack.enter_context(self._intercept_requests(requests, reply_lengths))
            operation_counts = {}
            if count_operations:
                from operation_counter import record_operation_counts

                operation_counts = stack.enter_context(record_operation_counts())
            start_time = time.time()  # The store's timestamps use this clock.
            result = eyechart.run(*paths, out=directory / "run", thumbnails=False, **settings)
            total_seconds = time.time() - start_time
            validate_answers(result.answers)
            reply_seconds = read_last_reply_time(directory) - start_time
        return {
            "total_seconds": total_seconds,
            "reply_seconds": reply_seconds,
            "samples": [make_sample(answer, requests[answer["id"]]) for answer in result.answers.to_dicts()],
            "execution": self._get_run_statistics(previous_statistics),
            "operation_counts": operation_counts,
        }

    def close(self):
        if self._backend is not None:
            type(self._backend).close(self._backend)

    def _open_model(self, model, settings, store, *arguments):
        self._store.target = store
        if self._backend is None:
            self._name, self._backend = self._original_open_model(model, settings, self._store, *arguments)
            self._backend.close = lambda: None
        return self._name, self._backend

    def _intercept_requests(self, requests, reply_lengths):
        """Record each request by question id, and set `max_tokens` where `reply_lengths` lists its first image."""
        original = pkgutil.resolve_name(MAKE_REQUEST)

        def make_request(factory, question, *arguments, **keywords):
            request = original(factory, question, *arguments, **keywords)
            if reply_lengths:
                decoding = msgspec.structs.replace(request.decoding, max_tokens=reply_lengths[question.images[0]])
                request = msgspec.structs.replace(request, decoding=decoding)
            requests[question.id] = request
            return request

        return mock.patch(MAKE_REQUEST, make_request)

    def _get_statistics(self):
        """Return the backend's cumulative statistics. The release has none."""
        if not hasattr(self._backend, "get_statistics"):
            return {}
        return msgspec.to_builtins(self._backend.get_statistics()) or {}

    def _get_run_statistics(self, previous):
        """Return the statistics of the last run: the cumulative ones minus `previous`."""
        if not hasattr(self._backend, "get_statistics"):
            return {"modes": [self._backend.engine.path]}
        statistics = self._get_statistics()
        for name, value in statistics.items():
            if isinstance(value, int | float):
                statistics[name] = value - previous.get(name, 0)
        previous_modes = previous.get("modes", {})
        modes = [mode for mode, count in statistics.get("modes", {}).items() if count > previous_modes.get(mode, 0)]
        return statistics | {"modes": modes}


def validate_answers(answers):
    errors = answers["error"].drop_nulls()
    if len(errors):
        raise RuntimeError(f"{len(errors)} of {answers.height} requests failed; the first error is: {errors[0]}")


def read_last_reply_time(cache_directory):
    with closing(sqlite3.connect(cache_directory / "replies.sqlite")) as connection:
        return connection.execute("SELECT max(time) FROM replies").fetchone()[0]


def make_sample(answer, request):
    def convert_part(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "path": part.path}

    messages = [{"role": message.role, "content": list(map(convert_part, message.parts))} for message in request.turns]
    return {
        "question_id": answer["id"],
        "messages": messages,
        "reply": answer["reply"],
        "input_tokens": answer["input_tokens"],
        "output_tokens": answer["output_tokens"],
    }


def apply_gpu_batch_limits():
    original = pkgutil.resolve_name(MAKE_DEVICE_CONFIG)
    mock.patch(MAKE_DEVICE_CONFIG, lambda settings: dataclasses.replace(original(settings), **GPU_BATCH_LIMITS)).start()


def main():
    # Keep the pipe for measurements, and redirect what libraries print to stderr.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if "--gpu-batch-limits" in sys.argv:
        apply_gpu_batch_limits()
    with tempfile.TemporaryDirectory() as scratch_directory, closing(PreloadedRunner(scratch_directory)) as runner:
        for line in sys.stdin:
            measurement = runner.measure_run(**json.loads(line))
            print(json.dumps(measurement), file=output, flush=True)


if __name__ == "__main__":
    main()
