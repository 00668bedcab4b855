import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from eyechart.compat.hub import limit_hub_timeouts

limit_hub_timeouts()
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# With TF32, a GPU rounds float32 convolutions to a 10-bit mantissa and no longer matches the CPU references.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

# Variables with these prefixes are unset, so that no test uses a developer's API keys, endpoints or data directories.
_UNSET_VARIABLE_PREFIXES = (
    "OPENAI_",
    "AZURE_",
    "GEMINI_",
    "GOOGLE_",
    "DATA_DIR",
    "IMAGE_DIR",
    "RESULTS_DIR",
    "LMUData",
    "EYECHART_API_",
)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path_factory, monkeypatch):
    """A separate cache directory and working directory for each test."""
    monkeypatch.setenv("EYECHART_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    for name in list(os.environ):
        if name.startswith(_UNSET_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def test_data():
    directory = os.environ.get("EYECHART_TEST_DATA")
    if not directory:
        pytest.skip("EYECHART_TEST_DATA is not set to the directory with the Flowers-102 images and the FG-BMK files")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny_checkpoint_factory(tmp_path_factory):
    """A function that returns the directory of a tiny, randomly initialized model of a model family."""
    import tiny_models

    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda family: tiny_models.build_checkpoint(family, root / family))
