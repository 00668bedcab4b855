"""The settings that select, place and price a model."""

from collections.abc import Set
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from eyechart.config.fields import Amount, Count, Role, Settings, declare_setting
from eyechart.config.redaction import redact_secrets
from eyechart.errors import SettingError

_API, _LOCAL, _DEVICES = "API models", "Local models", "Multiple devices"
GENERATION_SECTION = "Generation"
_Concurrency = Annotated[int, Meta(ge=1, le=4096)]


class _RedactedSettings(Settings):
    def to_manifest_dict(self) -> dict[str, Any]:
        values = super().to_manifest_dict()
        for name in values.keys() & {"api_fields", "template", "processor"}:
            values[name] = redact_secrets(values[name])
        return values


class TemplateSettings(_RedactedSettings):
    template: dict[str, Any] = declare_setting(
        {}, "KEY=VALUE", "A chat-template argument, such as enable_thinking=false.", GENERATION_SECTION
    )


class TokenLimitSettings(Settings):
    max_tokens: Count | None = declare_setting(
        None, "N", "Maximum tokens in a reply. Default: 8192 for local models, no limit for APIs.", GENERATION_SECTION
    )


class ApiModelSettings(TemplateSettings):
    base_url: str | None = declare_setting(
        None, "URL", "The address of an OpenAI-compatible server.", _API, role=Role.UNRECORDED, aliases=("--base_url",)
    )
    parallel: _Concurrency | None = declare_setting(None, "N", "Concurrent requests.", _API, role=Role.EXECUTION)
    api_fields: dict[str, Any] = declare_setting(
        {}, "KEY=VALUE", "An extra request field, such as reasoning_effort=low.", _API, aliases=("--api-field",)
    )


class DeviceSettings(_RedactedSettings):
    device: str | None = declare_setting(
        None, "NAME", "cpu, mps, cuda:N, or auto to split a language model over all GPUs.", _LOCAL, role=Role.EXECUTION
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = declare_setting(
        None, None, "The data type of the weights. Default: chosen for the device.", _LOCAL, role=Role.INDIRECT
    )


class LocalModelSettings(DeviceSettings):
    processor: dict[str, Any] = declare_setting(
        {}, "KEY=VALUE", "A processor argument, such as do_image_splitting=false.", _LOCAL
    )
    revision: str | None = declare_setting(
        None, "REV", "A branch, tag or commit on the Hub.", _LOCAL, role=Role.INDIRECT
    )
    adapter: str | None = declare_setting(
        None, "NAME", "A PEFT adapter: a Hub id or a directory.", _LOCAL, role=Role.INDIRECT
    )
    batch_size: Count | None = declare_setting(
        None, "N", "Maximum inputs in a batch. Default: chosen for the device.", _LOCAL, role=Role.EXECUTION
    )
    trust_remote_code: bool = declare_setting(
        False, None, "Run the Python code in the model's repository.", _LOCAL, role=Role.EXECUTION
    )


class ModelSettings(LocalModelSettings, ApiModelSettings):
    """The settings that a backend receives."""


class WorkerConfig(Settings):
    workers: _Concurrency | None = declare_setting(
        None, "N", "Run N replicas of the model on Ray.", _DEVICES, role=Role.EXECUTION
    )
    ray: str | None = declare_setting(
        None, "ADDRESS", "Run the replicas on this Ray cluster. Default: a local one.", _DEVICES, role=Role.EXECUTION
    )
    gpus_per_worker: Annotated[float, Meta(ge=0, le=1024)] | None = declare_setting(
        None, "N", "GPUs for each replica. Default: 1 if there are any.", _DEVICES, role=Role.EXECUTION
    )

    def get_worker_config(self) -> WorkerConfig | None:
        """Return these three settings alone, or None if the model runs in this process."""
        return WorkerConfig.from_settings(self) if self.workers or self.ray else None

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        if self.gpus_per_worker is not None and not self.get_worker_config():
            raise SettingError("--gpus-per-worker requires --workers or --ray")
        return super().resolve_values(explicit_names)


class ClientSettings(WorkerConfig, ModelSettings, TokenLimitSettings):
    """All settings of one model that generates replies."""

    price_in: Amount | None = declare_setting(None, "PRICE", "Per million input tokens.", _API, role=Role.EXECUTION)
    price_out: Amount | None = declare_setting(None, "PRICE", "Per million output tokens.", _API, role=Role.EXECUTION)
    price_cached: Amount | None = declare_setting(
        None, "PRICE", "Per million cached input tokens. Default: --price-in.", _API, role=Role.EXECUTION
    )
    currency: Annotated[str, Meta(pattern=r"^\S{1,16}\Z")] = declare_setting(
        "USD", "UNIT", "The unit of the prices and of --max-cost.", _API, role=Role.EXECUTION
    )

    def resolve_values(self, explicit_names: Set[str]) -> Self:
        if (self.price_in is None) != (self.price_out is None):
            raise SettingError("a cost needs both --price-in and --price-out, each per million tokens")
        if self.price_cached is not None and self.price_in is None:
            raise SettingError("--price-cached requires --price-in and --price-out")
        return super().resolve_values(explicit_names)


class CostLimitSettings(Settings):
    max_cost: Annotated[float, Meta(gt=0)] | None = declare_setting(
        None, "AMOUNT", "Stop, resumably, once this command has spent AMOUNT.", _API, role=Role.EXECUTION
    )
