"""Identification of the checkpoint and server type from a compatible server's model list."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

import tenacity

from eyechart.models.openai_api.connection import Connection
from eyechart.models.openai_api.errors import ApiError, ApiErrorType

LIST_TIMEOUT_SECONDS = 10.0
_RETRIED_ERROR_TYPES = (ApiErrorType.TRANSIENT, ApiErrorType.RATE_LIMITED, ApiErrorType.UNREACHABLE)
# Only these are known to track the weights. Others, such as vLLM's `created`, change with every call or restart.
_CHECKPOINT_KEYS = ("root", "parent", "meta", "digest", "revision", "sha")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    checkpoint: dict[str, Any] = field(default_factory=dict)  # identifies the weights
    server_type: str | None = None  # a key of `sampling.DIALECTS`


async def fetch_served_model(connection: Connection) -> ServedModel:
    """Return an empty result if the list is unusable. Raise ModelError if the server is down or rejects the key."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda exc: isinstance(exc, ApiError) and exc.type in _RETRIED_ERROR_TYPES),
        wait=tenacity.wait_exponential(0.25, exp_base=3),
        stop=tenacity.stop_after_attempt(3),
        reraise=True,
    )
    try:
        body: str = await retrying(connection.call_api, "models", None, LIST_TIMEOUT_SECONDS)
        served_model = _parse_model_list(body, connection.endpoint.model)
        if served_model.server_type == "sglang":  # its list has only the --served-model-name
            info = await connection.fetch_server_info("get_model_info")
            served_model.checkpoint.update({key: info[key] for key in ("model_path",) if key in info})
        return served_model
    except ApiError as last_error:
        error = last_error  # handled below, so that the unredacted error is not the ModelError's context
    if error.type in (ApiErrorType.AUTHENTICATION, ApiErrorType.TIMEOUT, ApiErrorType.UNREACHABLE):
        raise connection.make_model_error(error)
    if error.type in _RETRIED_ERROR_TYPES:
        logger.warning(
            "The checkpoint is unknown, because listing the models failed: %s", connection.format_error(error)
        )
    return ServedModel()


def _parse_model_list(body: str, model: str) -> ServedModel:
    try:
        models = json.loads(body)
        entries = {entry["id"]: entry for entry in (models if isinstance(models, list) else models["data"])}
    except ValueError, TypeError, KeyError, RecursionError:
        return ServedModel()
    entry = entries.get(model) or entries.get(f"{model}:latest")
    checkpoint = {}
    if entry is None:  # llama.cpp and SGLang serve their one base model under any name
        base_entries = [entry for entry in entries.values() if not entry.get("parent")]
        if len(base_entries) != 1:
            return ServedModel()
        (entry,) = base_entries
        if _detect_server_type(entry) == "transformers":  # it lists its download cache
            return ServedModel({}, "transformers")
        checkpoint["id"] = entry["id"]
    checkpoint |= {key: entry[key] for key in _CHECKPOINT_KEYS if entry.get(key)}
    if not checkpoint and _has_ollama_owner(entry):
        checkpoint["modified"] = entry.get("created")  # in Ollama, the time of the last pull or build
    return ServedModel(checkpoint, _detect_server_type(entry))


def _detect_server_type(entry: dict[str, Any]) -> str | None:
    owner = entry.get("owned_by")
    if owner in ("vllm", "sglang", "llamacpp"):
        return str(owner)
    organization = str(entry.get("id")).rpartition("/")[0]
    if isinstance(entry.get("status"), dict) and owner in ("local", organization):
        return "transformers"
    return "ollama" if _has_ollama_owner(entry) else None


def _has_ollama_owner(entry: dict[str, Any]) -> bool:
    """Ollama names a model's namespace as its owner."""
    name = str(entry.get("id"))
    owner = entry.get("owned_by")
    namespace = ["library", *name.split("/")][-2]
    return owner == namespace and (":" in name or owner == "library")
