"""Which sampling parameters each server type applies, and under which field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from eyechart.errors import ModelError, format_flag
from eyechart.types import NEUTRAL_SAMPLING, Reply, SamplingParams

STANDARD_FIELDS = {name: name for name in ("top_p", "presence_penalty", "stop")}
_ALL_FIELDS = {name: name for name in NEUTRAL_SAMPLING}
_NEUTRAL_FIELDS = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}
_LLAMA_CPP_NEUTRAL_FIELDS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "presence_penalty": 0.0, "repeat_penalty": 1.0}


@dataclass(frozen=True)
class SamplingDialect:
    server_name: str
    field_names: Mapping[str, str]  # the request field for each supported field of SamplingParams
    max_stop_count: int | None = None
    # Sent unless a flag sets them, because the server's defaults come from the checkpoint or from its own options.
    neutral_fields: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1  # increase it when the requests change so that stored replies are outdated

    def get_fields(self, params: SamplingParams, api_fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the request fields for the non-neutral parameters. Raise ModelError if one would not be applied."""
        fields = {}
        for name, value in params.get_sampling_parameters().items():
            flag = format_flag(name)
            if name not in self.field_names:
                supported_flags = ", ".join(map(format_flag, self.field_names))
                raise ModelError(f"{self.server_name} does not support {flag}; it supports {supported_flags}")
            field_name = self.field_names[name]
            if field_name in api_fields:
                raise ModelError(f"--api-field {field_name} would replace {flag}; pass only one of them")
            fields[field_name] = value
        if self.max_stop_count is not None and len(params.stop) > self.max_stop_count:
            raise ModelError(
                f"{self.server_name} accepts at most {self.max_stop_count} --stop strings, not {len(params.stop)}"
            )
        return fields


UNKNOWN_DIALECT = SamplingDialect("The server", _ALL_FIELDS)
# By provider, or by the server type that a model list reveals.
DIALECTS = {
    "openai": SamplingDialect("OpenAI", STANDARD_FIELDS, max_stop_count=4),
    "azure": SamplingDialect("Azure OpenAI", STANDARD_FIELDS, max_stop_count=4),
    "gemini": SamplingDialect("Gemini's chat completions API", STANDARD_FIELDS),
    "vllm": SamplingDialect("vLLM", _ALL_FIELDS, neutral_fields=_NEUTRAL_FIELDS, version=2),
    "sglang": SamplingDialect("SGLang", _ALL_FIELDS, neutral_fields=_NEUTRAL_FIELDS, version=2),
    "llamacpp": SamplingDialect(
        "llama.cpp",
        _ALL_FIELDS | {"repetition_penalty": "repeat_penalty"},
        neutral_fields=_LLAMA_CPP_NEUTRAL_FIELDS,
        version=2,
    ),
    "ollama": SamplingDialect("Ollama's chat completions API", STANDARD_FIELDS, version=2),
    "transformers": SamplingDialect("transformers serve", {"top_p": "top_p", "stop": "stop"}),
}


def truncate_at_stop(reply: Reply, stop_strings: tuple[str, ...]) -> Reply:
    """Truncate `reply` before its first stop string, which some servers include in the text."""
    indices = [reply.text.index(stop_string) for stop_string in stop_strings if stop_string in reply.text]
    return msgspec.structs.replace(reply, text=reply.text[: min(indices)], finish_reason="stop") if indices else reply
