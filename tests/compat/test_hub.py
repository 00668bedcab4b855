"""Contract tests for the attributes of huggingface_hub that `eyechart.compat.hub` changes."""

import pytest
from huggingface_hub import constants

from eyechart.compat.hub import limit_hub_timeouts


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("timeout_seconds", "expected"), [(10, 10), (10**12, 2_147_483)])
def test_timeout_is_capped_to_32_bit_milliseconds(name, timeout_seconds, expected, monkeypatch):
    assert hasattr(constants, name), f"huggingface_hub removed constants.{name}: update eyechart/compat/hub.py"
    monkeypatch.setattr(constants, name, timeout_seconds)
    limit_hub_timeouts()
    assert getattr(constants, name) == expected
