"""Settings of the Hugging Face Hub client that apply to every download, including those of transformers."""

from huggingface_hub import constants

_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # the operating system's `poll` takes 32-bit milliseconds


def limit_hub_timeouts() -> None:
    """Cap the HF_HUB_*_TIMEOUT variables. A huge value, meant as "never", makes the HTTP client raise OverflowError."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
