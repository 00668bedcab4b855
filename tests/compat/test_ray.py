"""Contract tests for the private APIs of Ray that `eyechart.compat.ray` patches. No Ray process is started."""

import importlib.util
import inspect
import ipaddress
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from eyechart.compat.ray import connect_ray, isolate_ray

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


def test_isolated_node_address_is_loopback(monkeypatch):
    with isolate_ray():
        from ray._private import services

        detect_address = mock.Mock(side_effect=AssertionError("Ray ignores ENABLE_RAY_CLUSTER: update compat/ray.py"))
        monkeypatch.setattr(services, "node_ip_address_from_perspective", detect_address)
        assert ipaddress.ip_address(services.get_node_ip_address()).is_loopback


def test_child_processes_inherit_the_loopback_setting():
    with isolate_ray():
        from ray._private import ray_constants

        assert not ray_constants.env_bool(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True)


def test_patched_method_is_the_only_caller_of_the_api_server():
    with isolate_ray():
        from ray._private import node, worker

        assert isinstance(node.Node.start_api_server, mock.Mock)
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
    assert inspect.getsource(node).count("services.start_api_server(") == 1
    assert "start_api_server(" not in inspect.getsource(worker)


def test_usage_statistics_are_disabled():
    with isolate_ray():
        from ray._common.usage import usage_lib

        assert not usage_lib.usage_stats_enabled()


def test_token_is_random_unless_set_and_environment_is_restored(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    tokens = set()
    for _ in range(2):
        with isolate_ray():
            assert os.environ["RAY_AUTH_MODE"] == "token"
            tokens.add(os.environ["RAY_AUTH_TOKEN"])
    assert len(tokens) == 2
    assert "RAY_AUTH_TOKEN" not in os.environ
    monkeypatch.setenv("RAY_AUTH_TOKEN", "custom")
    with isolate_ray():
        assert os.environ["RAY_AUTH_TOKEN"] == "custom"


@pytest.mark.parametrize("address", [None, ""])
def test_local_cluster_is_started_only_in_isolation(monkeypatch, address):
    with isolate_ray():
        from ray._private import node

    def check_isolation(address, **options):
        assert address == "local"
        assert options["include_dashboard"] is False
        assert isinstance(node.Node.start_api_server, mock.Mock)

    init = mock.Mock(side_effect=check_isolation)
    monkeypatch.setattr(sys.modules["ray"], "init", init)
    monkeypatch.setattr(sys.modules["ray"], "shutdown", mock.Mock())
    with ExitStack() as stack:
        connect_ray(address, stack)
    init.assert_called_once()
