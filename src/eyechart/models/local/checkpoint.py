"""Resolves a model name to a checkpoint and its revision, without loading the weights."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from eyechart.compat.hub import limit_hub_timeouts
from eyechart.config.model import ModelSettings
from eyechart.errors import ModelError, format_exception
from eyechart.files import compute_digest, read_json
from eyechart.models.base import MetadataStore

_MODEL_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
# Files that do not affect replies. Training state can be several times the size of the weights.
_IGNORED_PREFIXES = ("optimizer", "scheduler", "rng_state", "trainer_state", "training_args", "readme", ".")


@dataclass(frozen=True)
class Checkpoint:
    source: str  # a Hub id or a directory
    revision: str  # the Hub commit, or a digest of the directory's files
    config_path: Path

    @property
    def load_arguments(self) -> dict[str, Any]:
        """Keywords that pin `from_pretrained` to `revision`, even if the branch has moved since."""
        return {} if Path(self.source).is_dir() else {"revision": self.revision}

    def find_file(self, name: str) -> Path | None:
        """Return the local path of one of the checkpoint's files, downloaded if necessary, or None if unavailable."""
        if Path(self.source).is_dir():
            path = Path(self.source, name)
            return path if path.is_file() else None
        cached_path = try_to_load_from_cache(self.source, name, revision=self.revision)
        if cached_path is not None:  # the cache also records that a file does not exist
            return Path(cached_path) if isinstance(cached_path, str) else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except Exception:  # loading the model reports the failure, if it needs the file
            return None


def locate_checkpoint(name: str, settings: ModelSettings, store: MetadataStore) -> tuple[Checkpoint, Checkpoint | None]:
    """Return the base model and its adapter, if any. If `name` is an adapter, its config names the base model."""
    checkpoint = resolve_checkpoint(name, settings.revision, (_MODEL_CONFIG, _ADAPTER_CONFIG), store)
    if checkpoint.config_path.name == _MODEL_CONFIG:
        if not settings.adapter:
            return checkpoint, None
        return checkpoint, resolve_checkpoint(settings.adapter, None, (_ADAPTER_CONFIG,), store)
    config = read_json(checkpoint.config_path, dict[str, Any])
    base_name = config.get("base_model_name_or_path")
    if settings.adapter or not base_name:
        raise ModelError(f"{name} is an adapter: pass it as --adapter, and its base model as --model")
    return resolve_checkpoint(base_name, config.get("revision"), (_MODEL_CONFIG,), store), checkpoint


def resolve_checkpoint(
    name: str, revision: str | None, config_names: tuple[str, ...], store: MetadataStore
) -> Checkpoint:
    """Resolve a directory or Hub id to a checkpoint with the first existing file of `config_names`."""
    directory = Path(name).expanduser().absolute()
    if directory.is_dir():
        if revision:
            raise ModelError(f"--revision applies only to a Hub id, but {name} is a directory")
        for config_name in config_names:
            if (directory / config_name).is_file():
                return Checkpoint(str(directory), _compute_directory_digest(directory, store), directory / config_name)
    elif name.startswith((".", "~", os.sep)) or name.count("/") != 1:
        raise ModelError(f"{name} is neither a directory nor a Hub id (owner/name). An API model is openai:{name}.")
    else:
        limit_hub_timeouts()
        for config_name in config_names:
            try:
                config_path = Path(hf_hub_download(name, config_name, revision=revision))
            except RemoteEntryNotFoundError:
                continue
            except Exception as error:
                message = f"{name} is not a directory, and the Hub download failed: {format_exception(error)}"
                raise ModelError(message) from error
            return Checkpoint(name, config_path.parent.name, config_path)
    raise ModelError(f"{name} contains no {config_names[0]}", code="not_found")


def _compute_directory_digest(directory: Path, store: MetadataStore) -> str:
    paths = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    paths = [path for path in paths if path.is_file() and not path.name.lower().startswith(_IGNORED_PREFIXES)]
    digests = store.get_file_digests([str(path) for path in paths])
    return compute_digest({path.relative_to(directory).as_posix(): digests[str(path)] for path in paths})
