"""The JSON payload of a chat completion request, with fallbacks for fields that a server rejects."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eyechart.config.model import ModelSettings
from eyechart.errors import SettingError
from eyechart.models.openai_api.endpoints import Endpoint
from eyechart.models.openai_api.errors import ANY_PENALTY_FIELD, UNSUPPORTED_FIELD
from eyechart.models.openai_api.image_encoding import EncodedImage
from eyechart.models.openai_api.ollama import convert_template_arguments
from eyechart.models.openai_api.sampling import DIALECTS, STANDARD_FIELDS, UNKNOWN_DIALECT
from eyechart.types import Message, Request

_RESERVED_FIELDS = ("model", "messages", "stream", "n")


class PayloadBuilder:
    def __init__(self, endpoint: Endpoint, settings: ModelSettings) -> None:
        for name in _RESERVED_FIELDS:
            if name in settings.api_fields:
                raise SettingError(f"The API field {name!r} is set by eyechart and cannot be changed")
        if not isinstance(settings.api_fields.get("chat_template_kwargs") or {}, dict):
            raise SettingError("The API field 'chat_template_kwargs' must be a JSON object")
        self._model = endpoint.model
        self.dialect = UNKNOWN_DIALECT if endpoint.is_compatible_server else DIALECTS[endpoint.provider]
        self._user_fields = dict(settings.api_fields)
        detail = self._user_fields.pop("detail", None)
        self._image_fields = {"detail": detail} if detail else {}
        if settings.template:
            template_arguments = self._user_fields.get("chat_template_kwargs") or {}
            self._user_fields["chat_template_kwargs"] = template_arguments | settings.template
        # Some compatible servers ignore max_completion_tokens, while the models that require it reject max_tokens.
        is_openai = endpoint.provider == "openai" and not endpoint.is_compatible_server
        self.unsupported_fields = {"max_tokens"} if is_openai else set()
        self.enables_thinking = (self._user_fields.get("chat_template_kwargs") or {}).get("enable_thinking") is True

    def set_server_type(self, server_type: str) -> None:
        """Use the fields of a key of DIALECTS. Raises SettingError for a setting that the server would ignore."""
        self.dialect = DIALECTS[server_type]
        if server_type == "ollama":
            fields = convert_template_arguments(self._user_fields.pop("chat_template_kwargs", None) or {})
            if fields.keys() & self._user_fields.keys():
                raise SettingError("for Ollama, --template sets the API field reasoning_effort; pass only one of them")
            self._user_fields |= fields

    def build_fields(self, request: Request, unsupported_fields: set[str]) -> dict[str, Any]:
        """Return the payload's fields other than `model` and `messages`."""
        params = request.decoding
        limit_field = "max_completion_tokens" if "max_tokens" in unsupported_fields else "max_tokens"
        fields: dict[str, Any]
        if params.choices:  # some servers apply the temperature to the probabilities, and 1 leaves them unchanged
            top_logprobs = 5 if "top_logprobs" in unsupported_fields else 20
            fields = {"temperature": 1, limit_field: 1, "logprobs": True, "top_logprobs": top_logprobs}
        else:
            fields = {"temperature": params.temperature, limit_field: params.max_tokens}
            if params.temperature > 0 and "seed" not in unsupported_fields:
                fields["seed"] = int.from_bytes(request.compute_key()[:4]) >> 1  # Google accepts 31 bits
            fields |= self.dialect.get_fields(params, self._user_fields)
        if params.schema:
            schema = {"name": "reply", "strict": True, "schema": msgspec.json.decode(params.schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if "temperature" in unsupported_fields and fields["temperature"] in (0, 1):
            del fields["temperature"]
        if self._user_fields.keys() & {"max_tokens", "max_completion_tokens"}:
            del fields[limit_field]
        fields = {**self.dialect.neutral_fields, **fields, **self._user_fields}
        return {name: value for name, value in fields.items() if value is not None}

    def get_caveats(self, request: Request, fields: dict[str, Any]) -> tuple[str, ...]:
        """Return how `fields`, with which a reply was obtained, depart from `request`."""
        params = request.decoding
        caveats = []
        omitted_names = {"temperature", "seed"} - fields.keys() - self._user_fields.keys()
        if params.choices:
            if fields.get("top_logprobs") == 5 and "top_logprobs" not in self._user_fields:
                caveats.append(f"{self._model} does not support top_logprobs=20, so 5 is used.")
        elif params.temperature == 0 and "temperature" in omitted_names:
            caveats.append(f"{self._model} does not support temperature, so its replies are sampled and not greedy.")
        elif params.temperature > 0 and "seed" in omitted_names:
            caveats.append(f"{self._model} does not support seed, so its samples are not reproducible.")
        extension_names = [name for name in params.get_sampling_parameters() if name not in STANDARD_FIELDS]
        if extension_names and self.dialect is UNKNOWN_DIALECT and not params.choices:
            caveats.append(
                f"Sent {', '.join(extension_names)} to a server of unknown type. "
                "OpenAI's API has no such field, so check that it is applied."
            )
        return tuple(caveats)

    def encode_payload(self, request: Request, images: Sequence[EncodedImage], fields: dict[str, Any]) -> bytes:
        urls = (msgspec.Raw(image.url_json) for image in images)
        messages = [{"role": message.role, "content": self._build_content(message, urls)} for message in request.turns]
        return msgspec.json.encode({"model": self._model, "messages": messages, **fields})

    def _build_content(self, message: Message, urls: Iterator[msgspec.Raw]) -> str | list[dict[str, Any]]:
        if len(message.parts) == 1 and isinstance(message.parts[0], str):
            return message.parts[0]
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": next(urls), **self._image_fields}}
            for part in message.parts
            if part
        ]

    def find_mentioned_fields(self, error_message: str, fields: dict[str, Any]) -> set[str]:
        words = set(re.findall(r"\w+", error_message.lower()))
        if ANY_PENALTY_FIELD.search(error_message):
            words |= {name for name in fields if name.endswith("_penalty")}
        return {"model", *fields, *self._image_fields} & words

    def find_unsupported_fields(self, error_message: str, fields: dict[str, Any]) -> set[str]:
        """Return the rejected `fields` that have a fallback. A field that the user set has none."""
        candidates = {"top_logprobs"}
        if UNSUPPORTED_FIELD.search(error_message):
            candidates |= {"max_tokens", "seed"}
            if fields.get("temperature") in (0, 1):
                candidates.add("temperature")
        return (candidates & self.find_mentioned_fields(error_message, fields)) - self._user_fields.keys()
