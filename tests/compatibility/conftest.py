import os

import pytest

from compatibility.stubs import serve_api
from compatibility.workspace import ENVIRONMENT_PREFIXES, enter_workspace


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """A working directory with a copy of the input files, an empty cache and no API credentials."""
    for name in list(os.environ):
        if name.startswith(ENVIRONMENT_PREFIXES):
            monkeypatch.delenv(name)
    with enter_workspace(tmp_path):
        yield tmp_path


@pytest.fixture
def server():
    with serve_api() as api_server:
        yield api_server
