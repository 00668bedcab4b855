"""The backend of a local model. Its identity comes from its files; the weights load on the first request."""

import logging
import time
from collections.abc import Iterator
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING, Any

import msgspec

from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.config.redaction import digest_secrets
from eyechart.files import compute_digest
from eyechart.models.base import MetadataStore, ReplyBatch, RequestSource
from eyechart.models.local.checkpoint import locate_checkpoint
from eyechart.models.local.device import DeviceConfig, is_on_one_device, release_cached_memory
from eyechart.models.local.engine.options import ENGINE_VERSION, EngineOptions, get_compile_policy, should_compile
from eyechart.models.local.host_allocator import HostAllocator
from eyechart.models.local.onednn import pack_linears
from eyechart.models.local.special_tokens import find_special_markers
from eyechart.types import ExecutionStatistics

if TYPE_CHECKING:  # transformers takes seconds to import, and a run from stored replies does not need it
    from eyechart.models.local.engine.engine import Engine
    from eyechart.models.local.input_processor import InputProcessor

logger = logging.getLogger(__name__)


class TransformersBackend:
    def __init__(self, name: str, settings: ModelSettings, metadata_store: MetadataStore) -> None:
        self._settings = settings
        self._metadata_store = metadata_store
        self._base, self._adapter = locate_checkpoint(name, settings, metadata_store)
        self._special_markers = find_special_markers(self._base)
        self._config = DeviceConfig.from_settings(settings)
        self._compile_policy = get_compile_policy()
        self._host_allocator = HostAllocator()
        self._startup_seconds = 0.0
        self._final_statistics: ExecutionStatistics | None = None
        self.window = 512 if self._config.max_step_tokens > 2048 else 128

    def get_identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {
            "revision": self._base.revision,
            "adapter": self._adapter and self._adapter.revision,
            "dtype": self._config.dtype,
            "processor": digest_secrets(self._settings.processor),
            "template": digest_secrets(self._settings.template),
            "trust_remote_code": self._settings.trust_remote_code,
            # Its minor versions change how images are prepared.
            "transformers": ".".join(metadata.version("transformers").split(".")[:2]),
        }
        if self._special_markers:  # replies stored without this key have their reasoning inside their text
            identity["reasoning_markers"] = self._special_markers
        return identity

    @cached_property
    def engine(self) -> Engine:
        start_time = time.perf_counter()
        from eyechart.models.local.engine.engine import Engine
        from eyechart.models.local.loading import load_model

        model, processor = load_model(self._base, self._adapter, self._settings, self._config)
        options = self._get_validated_options(model, processor)
        engine = Engine(model, processor, self._config, options)
        self._startup_seconds += time.perf_counter() - start_time
        return engine

    def generate_replies(self, source: RequestSource, cancellation: CancellationToken) -> Iterator[ReplyBatch]:
        def run_maintenance() -> None:
            self._host_allocator.trim_periodically()
            self._compile_if_beneficial(source)

        first_item = None if cancellation.reason else source.take_request()
        if first_item is not None:
            self.engine.add_request(*first_item)
            yield from self.engine.generate_replies(source, cancellation, run_maintenance)

    def get_statistics(self) -> ExecutionStatistics | None:
        if "engine" not in vars(self):
            return self._final_statistics
        statistics = self.engine.results.statistics
        return msgspec.structs.replace(
            statistics,
            modes=dict(statistics.modes),
            optimizations=list(self.engine.options.optimizations),
            disabled=statistics.disabled | self.engine.options.disabled,
            startup_seconds=self._startup_seconds,
        )

    def close(self) -> None:
        if "engine" in vars(self):
            self._final_statistics = self.get_statistics()
            vars(self).pop("engine").close()
            release_cached_memory()

    def _get_validated_options(self, model: Any, processor: InputProcessor) -> EngineOptions:
        """Run the self-check, unless its result for this model, device and engine is stored."""
        from eyechart.models.local.validation.validator import validate_engine

        devices = sorted({str(weight.device) for weight in model.parameters()})
        versions = [ENGINE_VERSION, metadata.version("torch"), metadata.version("transformers")]
        key = f"engine options {compute_digest([self.get_identity(), self._config.name, devices, versions])}"
        if stored_options := self._metadata_store.get_metadata(key):
            options = msgspec.json.decode(stored_options, type=EngineOptions)
            if "onednn" in options.optimizations:
                pack_linears(model)
            return options
        logger.info("Checking the engine against plain `generate`, once for this model")
        options = validate_engine(model, processor, self._config)
        reasons = [*options.mode_reasons.values(), *options.disabled.values()]
        # A reason includes the exception's type and message. A later run may have more memory.
        if not any("memory" in reason.lower() for reason in reasons):
            self._metadata_store.set_metadata(key, msgspec.json.encode(options).decode())
        return options

    def _compile_if_beneficial(self, source: RequestSource) -> None:
        """Compile the model's blocks once the measured rate shows that enough of the run remains."""
        engine = self.engine
        if self._compile_policy == "never" or engine.packed is None or engine.model.device.type != "cuda":
            return
        statistics = engine.results.statistics
        if self._compile_policy == "auto" and not should_compile(
            statistics.seconds, statistics.modes.get("packed", 0), engine.pending_count, source.remaining_count
        ):
            return
        self._compile_policy = "never"
        if not is_on_one_device(engine.model):
            engine.options.disable("compilation", "the model is sharded across several devices")
            return
        from eyechart.models.local.validation.validator import validate_compilation

        logger.info("Compiling the model's blocks. Set EYECHART_COMPILE=never to skip this.")
        start_time = time.perf_counter()
        if patches := validate_compilation(engine.model, engine.processor, self._config, engine.options):
            engine.packed.set_compiled_patches(patches)
        self._startup_seconds += time.perf_counter() - start_time
