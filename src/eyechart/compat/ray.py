"""Starting Ray in isolation, which needs its private APIs."""

import importlib.util
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from eyechart.errors import InputError, ModelError, format_exception

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on every system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def isolate_ray() -> Iterator[None]:
    """Ray nodes started in this block listen on loopback only, require a token and run no API server."""
    with mock.patch.dict(os.environ, _ENVIRONMENT, RAY_AUTH_TOKEN=os.getenv("RAY_AUTH_TOKEN", secrets.token_hex())):
        from ray._private import node, ray_constants

        # Even with the dashboard and usage statistics off, the API server would query cloud metadata addresses.
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield


def connect_ray(address: str | None, stack: ExitStack) -> Any:
    """Reuse this process's connection, join `address` or start an isolated cluster. Returns the `ray` module."""
    if not importlib.util.find_spec("ray"):
        raise InputError("--workers and --ray need Python 3.14 and eyechart's extra: pip install '.[ray]'")
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if not address and not is_connected:
        stack.enter_context(isolate_ray())
    import ray

    if not is_connected:
        options = {} if address else {"include_dashboard": False}
        try:
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            action = "joined" if address else "started"
            raise ModelError(f"Ray cannot be {action}: {format_exception(error)}") from error
        stack.callback(ray.shutdown)
    return ray
