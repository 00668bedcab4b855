"""The part of Ray's API that `WorkerPool` uses, in this process, with pickling as the transport."""

import logging
import pickle
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

from eyechart.media import images


class FakeRayError(Exception):
    pass


class SimulatedCrash(BaseException):
    """Raised by a replica to crash its worker."""


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


@dataclass(eq=False)
class FakeCall:
    method: object
    arguments: tuple


class FakeActor:
    def __init__(self, instance):
        self.instance = instance
        self.transferred_files = {}

    def __getattr__(self, name):
        def create_call(*arguments):
            return FakeCall(partial(self._call_method, name), copy_by_pickling(arguments))

        return SimpleNamespace(remote=create_call)

    def _call_method(self, name, *arguments):
        """Give the worker its own copy of the process state that it changes."""
        logger = logging.getLogger("eyechart")
        level = logger.level
        with (
            mock.patch.multiple(logger, handlers=[], propagate=True),
            mock.patch.object(images, "transferred_files", self.transferred_files),
        ):
            try:
                return getattr(self.instance, name)(*arguments)
            finally:
                self.transferred_files = images.transferred_files
                logger.setLevel(level)


class FakeRay:
    """Start-up calls finish first. After those, the worker with the most recent result finishes first."""

    exceptions = SimpleNamespace(RayError=FakeRayError)

    def __init__(self, enter_worker=nullcontext):
        """Each call on a worker runs in the context manager that `enter_worker` returns."""
        self.actors = []
        self._enter_worker = enter_worker

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 2}}]

    def remote(self, actor_class):
        def create_actor(*arguments):
            self.actors.append(FakeActor(actor_class(*copy_by_pickling(arguments))))
            return self.actors[-1]

        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=create_actor))

    def wait(self, calls, timeout):
        startup_calls = [call for call in calls if not call.arguments]
        return (startup_calls or calls)[-1:], []

    def get(self, call):
        try:
            with self._enter_worker():
                return copy_by_pickling(call.method(*call.arguments))
        except SimulatedCrash as crash:
            raise FakeRayError("the actor died") from crash

    def kill(self, actor):
        self.actors.remove(actor)
