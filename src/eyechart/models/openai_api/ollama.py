"""Ollama ignores `chat_template_kwargs`, and silently truncates a prompt that exceeds its context."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from eyechart.errors import SettingError
from eyechart.models.openai_api.connection import Connection
from eyechart.models.openai_api.image_encoding import EncodedImage
from eyechart.types import Message, Reply, Request, SamplingParams

_DEFAULT_CONTEXT_LENGTH = 4096
_IMAGE_TOKENS = 768  # Ollama's estimate when it decides which messages to drop
_TEMPLATE_TOKENS = 1024  # an allowance for the chat template and a default system message

ReplyFetcher = Callable[[Request, Sequence[EncodedImage]], Awaitable[Reply]]


def convert_template_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields with the effect of these template arguments. Raises SettingError if there are none."""
    fields = {}
    for name, value in arguments.items():
        if name in ("enable_thinking", "thinking") and value is False:
            fields["reasoning_effort"] = "none"
        elif name in ("enable_thinking", "thinking") and value is True:
            fields.setdefault("reasoning_effort", "medium")
        elif name == "reasoning_effort":
            fields[name] = value
        else:
            raise SettingError(
                f"Ollama ignores --template {name}; it supports only enable_thinking=true or false and reasoning_effort"
            )
    return fields


class TruncationDetector:
    """Ollama makes each part of a request a message, drops the earliest that do not fit, then truncates tokens."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._context_length: int | None = None
        self._has_fetched_length = False

    async def find_error(
        self, request: Request, images: Sequence[EncodedImage], reply: Reply, fetch_reply: ReplyFetcher
    ) -> str | None:
        """Return an error message if the token counts show that `reply` is not based on all of `request`."""
        if not reply.input_tokens:
            return None
        if not self._has_fetched_length:  # only a loaded model has a context length
            self._context_length = await self._fetch_context_length()
            self._has_fetched_length = True
        if self._fills_context(reply) or await self._lacks_first_part(request, images, reply, fetch_reply):
            return (
                "Ollama truncated the prompt to fit its context; raise OLLAMA_CONTEXT_LENGTH on the server, "
                "or make the images smaller with --max-pixels"
            )
        return None

    async def _fetch_context_length(self) -> int | None:
        model = self._connection.endpoint.model
        status = await self._connection.fetch_server_info("api/ps")
        with suppress(KeyError, TypeError, ValueError):
            for entry in status["models"]:
                if entry["name"] in (model, f"{model}:latest"):
                    return int(entry["context_length"]) or None
        return None

    def _fills_context(self, reply: Reply) -> bool:
        if self._context_length is None:
            return reply.input_tokens in (_DEFAULT_CONTEXT_LENGTH - 1, _DEFAULT_CONTEXT_LENGTH)
        # Generating beyond the context also discards the start of the prompt.
        return reply.input_tokens + max(reply.output_tokens, 2) > self._context_length

    async def _lacks_first_part(
        self, request: Request, images: Sequence[EncodedImage], reply: Reply, fetch_reply: ReplyFetcher
    ) -> bool:
        """The first part was dropped if the request without it has as many prompt tokens."""
        texts = [part for message in request.turns for part in message.parts if isinstance(part, str)]
        max_token_count = _TEMPLATE_TOKENS + _IMAGE_TOKENS * len(images) + sum(len(text.encode()) for text in texts)
        if len(images) < 2 and max_token_count <= (self._context_length or _DEFAULT_CONTEXT_LENGTH):
            return False
        system_messages = [message for message in request.turns if message.role == "system"]
        first_message, *messages = [message for message in request.turns if message.role != "system"]
        parts = [part for part in first_message.parts if not isinstance(part, str) or part.strip()]
        if len(parts) > 1:
            messages.insert(0, Message(first_message.role, tuple(parts[1:])))
        if not messages:  # the last message is never dropped
            return False
        shorter_request = Request((*system_messages, *messages), SamplingParams(max_tokens=1))
        shorter_reply = await fetch_reply(shorter_request, images[len(images) - len(shorter_request.images) :])
        return shorter_reply.input_tokens >= reply.input_tokens
