"""Resolves an encoder's name to a checkpoint and an identity, without loading it."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from eyechart.config.model import ModelSettings
from eyechart.errors import InputError, ModelError, format_exception, format_list
from eyechart.files import compute_digest, read_json
from eyechart.models.base import MetadataStore
from eyechart.models.custom import instantiate_model
from eyechart.models.object_identity import ObjectIdentity
from eyechart.models.registry import get_provider, validate_supported_settings

if TYPE_CHECKING:
    from eyechart.models.local.checkpoint import Checkpoint

_NAME_FORMS = "a Hub id (owner/name), a directory, timm:NAME, open_clip:ARCHITECTURE/TAG or package.module:Class"
_PACKAGES = {"transformers": "transformers", "timm": "timm", "open_clip": "open_clip_torch"}
_DEVICE_SETTINGS = {"device", "dtype", "batch_size"}
_LIBRARY_SETTINGS = {
    "transformers": {*_DEVICE_SETTINGS, "revision", "processor", "adapter", "trust_remote_code"},
    "timm": {*_DEVICE_SETTINGS, "revision"},
    "open_clip": _DEVICE_SETTINGS,
}


class Encoder(Protocol):
    """A custom encoder. It may also have `prepare(image)` and `encode_text(texts)`."""

    @property
    def version(self) -> str:
        """Change it when something outside the object, such as a file that it reads, can change the features."""

    def encode(self, images: Sequence[Any]) -> Any | Mapping[str, Any]:
        """Return an array with one row per image, or several arrays by name, of which the first is the default."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """All that another process needs to load the same encoder. It can be pickled."""

    name: str
    library: str  # transformers, timm, open_clip or custom
    identity: dict[str, Any]  # all that can change a feature, preprocessing included
    settings: ModelSettings = field(default_factory=ModelSettings)
    checkpoint: Checkpoint | None = None
    adapter: Checkpoint | None = None
    custom_encoder: Encoder | None = None
    on_close: Callable[[], None] | None = None


def require_local_extra(subject: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "torchvision", *modules))):
        raise InputError(f"{subject} needs eyechart's extra: pip install '.[local]'")


def find_encoder(model: str | Path | Encoder, settings: ModelSettings, store: MetadataStore) -> EncoderSpec:
    """`model` is an instance or a name in one of `_NAME_FORMS`."""
    if not isinstance(model, str | Path):
        return _create_custom_spec(model, settings)
    name = str(model)
    library, colon, source = name.partition(":")
    if not colon or Path(name).is_dir():
        library, source = "transformers", name
        is_hub_id = name.count("/") == 1 and not name.startswith((".", "~", os.sep))
        if not is_hub_id and not Path(name).expanduser().is_dir():
            raise InputError(f"There is no directory {name}. An encoder is {_NAME_FORMS}.", code="not_found")
    elif get_provider(name):
        raise InputError(f"{name} is an API model, which returns no image features; use a local encoder")
    elif library not in _PACKAGES:
        try:
            return _create_custom_spec(instantiate_model(name), settings)
        except ModelError as error:  # its hint applies only to `run`
            message = format_exception(error.__cause__ or error)
            raise ModelError(f"{name} does not load ({message}). An encoder is {_NAME_FORMS}.") from error
    require_local_extra(name, library)
    from eyechart.models.local.checkpoint import locate_checkpoint
    from eyechart.models.local.device import DeviceConfig

    if library == "open_clip":
        checkpoint, adapter = _locate_open_clip(source, store), None
    else:
        source = _resolve_timm_source(source) if library == "timm" else source
        checkpoint, adapter = locate_checkpoint(source, settings, store)
        if "architecture" in read_json(checkpoint.config_path, dict[str, Any]):
            library = "timm"
    validate_supported_settings(settings, _LIBRARY_SETTINGS[library], f"a {library} encoder")
    identity = {
        library: ".".join(metadata.version(_PACKAGES[library]).split(".")[:2]),
        "revision": checkpoint.revision,
        "adapter": adapter and adapter.revision,
        "dtype": DeviceConfig.from_settings(settings).dtype,
        "processor": settings.processor,
        "trust_remote_code": settings.trust_remote_code,
    }
    return EncoderSpec(
        name=name, library=library, identity=identity, settings=settings, checkpoint=checkpoint, adapter=adapter
    )


def _create_custom_spec(encoder: Any, settings: ModelSettings) -> EncoderSpec:
    validate_supported_settings(settings, {"batch_size"}, "a custom encoder")
    name = f"{type(encoder).__module__}:{type(encoder).__qualname__}"
    if not callable(getattr(encoder, "encode", None)) or not getattr(encoder, "version", None):
        raise InputError(f"{name} needs an `encode(images)` method, and a `version` for the cache key")
    identity = ObjectIdentity(encoder)
    return EncoderSpec(
        name=name,
        library="custom",
        identity=identity.fields,
        settings=settings,
        custom_encoder=encoder,
        on_close=identity.record_side_effects,
    )


def _resolve_timm_source(source: str) -> str:
    if "/" in source or Path(source).is_dir():
        return source
    import timm

    try:
        weights = timm.get_pretrained_cfg(source)
    except RuntimeError:  # a known architecture with an unknown tag
        weights = None
    if not weights or not weights.hf_hub_id:
        similar_names = timm.list_pretrained(f"{source.partition('.')[0]}*")
        hint = f"; similar names are {format_list(similar_names)}" if similar_names else ""
        raise ModelError(f"timm has no weights named {source}{hint}")
    return str(weights.hf_hub_id)


def _locate_open_clip(source: str, store: MetadataStore) -> Checkpoint:
    """`source` is ARCHITECTURE/TAG, a Hub id or a directory."""
    import open_clip

    from eyechart.models.local.checkpoint import Checkpoint, resolve_checkpoint

    architecture, _, tag = source.partition("/")
    if architecture not in open_clip.list_models() or Path(source).is_dir():
        return resolve_checkpoint(source, None, ("open_clip_config.json",), store)
    weights = open_clip.get_pretrained_cfg(architecture, tag)
    if not weights:
        tags = format_list(open_clip.list_pretrained_tags_by_model(architecture), 20) or "none"
        raise ModelError(f"open_clip:{source}: name its weights as open_clip:{architecture}/TAG; the tags are {tags}")
    try:
        path = open_clip.download_pretrained(weights)
    except Exception as error:
        raise ModelError(f"cannot download the weights of open_clip:{source}: {format_exception(error)}") from error
    return Checkpoint(source, compute_digest([source, store.get_file_digests([path])[path]]), Path(path))
