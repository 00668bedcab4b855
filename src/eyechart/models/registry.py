"""Selection of the backend for a model's name or object."""

import importlib.util
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import cast

from eyechart.config.model import ApiModelSettings, LocalModelSettings, ModelSettings, WorkerConfig
from eyechart.errors import InputError, SettingError, format_flag
from eyechart.models.base import Backend, MetadataStore
from eyechart.models.custom import CustomBackend, Model, instantiate_model
from eyechart.models.distributed import DistributedBackend
from eyechart.registry import Registry

AnyModel = str | Path | Model | Backend

# By the prefix of `PREFIX:MODEL`, a function with the signature of `open_api_backend`.
BACKENDS = Registry("backend", dict.fromkeys(("openai", "azure", "gemini"), f"{__name__}:open_api_backend"))


def get_provider(model: AnyModel) -> str | None:
    """Return the prefix of a built-in API model, or None for any other model."""
    prefix, colon, _ = model.partition(":") if isinstance(model, str) else ("", "", "")
    return prefix if colon and prefix in BACKENDS.builtins else None


def open_model(
    model: AnyModel, settings: ModelSettings, metadata_store: MetadataStore, worker_config: WorkerConfig | None = None
) -> tuple[str, Backend]:
    """Return the model's display name and its backend. No weights are loaded yet."""
    if worker_config:
        if get_provider(model):
            raise SettingError("--workers and --ray apply to local models; for an API model, raise --parallel")
        distributed_backend = DistributedBackend(partial(open_model, model, settings), worker_config, metadata_store)
        return distributed_backend.name, distributed_backend
    if isinstance(model, str) and ":" in model and BACKENDS.find_reference(prefix := model.partition(":")[0]):
        return model, BACKENDS.load_object(prefix)(model, settings, metadata_store)
    if isinstance(model, Path) or (isinstance(model, str) and (":" not in model or Path(model).is_dir())):
        return str(model), _open_local_backend(str(model), settings, metadata_store)
    validate_supported_settings(settings, {"batch_size"}, "a custom model")
    instance = instantiate_model(model) if isinstance(model, str) else model
    if hasattr(instance, "generate_replies"):
        return f"{type(instance).__module__}:{type(instance).__qualname__}", cast(Backend, instance)
    custom_backend = CustomBackend(instance, settings)
    return custom_backend.name, custom_backend


def open_api_backend(model: str, settings: ModelSettings, metadata_store: MetadataStore) -> Backend:
    from eyechart.models.openai_api import OpenAIBackend

    validate_supported_settings(settings, ApiModelSettings.get_specs(), "an API model")
    return OpenAIBackend(model, settings)


def _open_local_backend(model: str, settings: ModelSettings, metadata_store: MetadataStore) -> Backend:
    supported_names = {*LocalModelSettings.get_specs(), "template"}
    validate_supported_settings(settings, supported_names, "a local model (a server's model is openai:MODEL)")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(f"{model} would run locally, which needs eyechart's extra: pip install '.[local]'")
    from eyechart.models.local.backend import TransformersBackend

    return TransformersBackend(model, settings, metadata_store)


def validate_supported_settings(settings: ModelSettings, supported_names: Collection[str], model_kind: str) -> None:
    """Reject a setting that the model would ignore but run.json would record. --parallel changes no reply."""
    for name in ModelSettings.get_specs():
        if getattr(settings, name) and name not in (*supported_names, "parallel"):
            raise SettingError(f"{format_flag(name)} does not apply to {model_kind}")
