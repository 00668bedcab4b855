"""HTTP calls through the openai SDK, without its default keys, headers, retries and redirects."""

import asyncio
import logging
from typing import Any
from urllib.parse import urlsplit

import httpx2
import msgspec
import openai

from eyechart.errors import ModelError, format_exception
from eyechart.models.openai_api.endpoints import Endpoint
from eyechart.models.openai_api.errors import ApiError, ApiErrorType, parse_error

_CONNECT_TIMEOUT_SECONDS = 5
_INFO_TIMEOUT_SECONDS = 10
_MAX_MESSAGE_LENGTH = 500
_HTTP_LOG = logging.getLogger("httpx2")  # at level INFO it logs each URL, whose query may contain a key


class _IsolatedClient(openai.AsyncOpenAI):
    """The SDK would add OpenAI's keys, account and custom headers from the environment, for any URL."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "eyechart"}


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        is_loopback = urlsplit(endpoint.url).hostname in ("localhost", "127.0.0.1", "::1")
        http_client = httpx2.AsyncClient(
            follow_redirects=False,
            trust_env=not is_loopback,  # a proxy cannot reach loopback
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        )
        self._client = _IsolatedClient(
            api_key="unused",
            admin_api_key="",
            base_url=endpoint.url,
            default_query=endpoint.query,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            http_client=http_client,
        )
        _HTTP_LOG.addFilter(self._redact_record)

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.endpoint.redact_secrets(record.getMessage()), ()
        return True

    async def call_api(self, path: str, payload: bytes | None, timeout_seconds: float) -> str:
        """POST `payload` to `path`, or GET it if `payload` is None, and return the response body. Raises ApiError."""
        account = self.endpoint.account
        if account is None:
            return await self._send_request(path, payload, timeout_seconds)
        token = await account.get_token()
        self.endpoint.set_key(token)
        try:
            return await self._send_request(path, payload, timeout_seconds)
        except ApiError as error:
            if error.type is not ApiErrorType.AUTHENTICATION:
                raise
        self.endpoint.set_key(await account.get_token(rejected_token=token))
        return await self._send_request(path, payload, timeout_seconds)

    async def fetch_server_info(self, path: str) -> dict[str, Any]:
        """GET a JSON object from one of the server's own routes, which are beside /v1. It is empty on failure."""
        url = f"{self.endpoint.url.removesuffix('/v1')}/{path}"
        try:
            return msgspec.json.decode(await self.call_api(url, None, _INFO_TIMEOUT_SECONDS), type=dict[str, Any])
        except ApiError, msgspec.DecodeError:
            return {}

    async def _send_request(self, path: str, payload: bytes | None, timeout_seconds: float) -> str:
        options: openai.RequestOptions = {"headers": {"Authorization": openai.omit, **self.endpoint.headers}}
        try:
            async with asyncio.timeout(timeout_seconds):  # a read timeout would miss a response that never ends
                if payload is None:
                    response = await self._client.get(path, cast_to=httpx2.Response, options=options)
                else:
                    response = await self._client.post(path, cast_to=httpx2.Response, content=payload, options=options)
        except TimeoutError:
            raise ApiError(ApiErrorType.TIMEOUT, f"no reply within {timeout_seconds:g} s") from None
        except openai.APIStatusError as error:
            raise parse_error(error.status_code, error.response.headers, error.response.text) from None
        except (openai.APIConnectionError, httpx2.HTTPError, OSError) as error:
            root_error = error.__cause__ or error
            details = format_exception(root_error)
            if isinstance(root_error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                raise ApiError(ApiErrorType.UNREACHABLE, f"the server cannot be reached ({details})") from None
            raise ApiError(ApiErrorType.TRANSIENT, f"the connection was dropped ({details})") from None
        return response.text

    def format_error(self, error: ApiError) -> str:
        """Return the message as one redacted, truncated and printable line."""
        line = " ".join(self.endpoint.redact_secrets(error.message).split())[:_MAX_MESSAGE_LENGTH]
        return "".join(filter(str.isprintable, line))

    def make_model_error(self, error: ApiError, hint: str = "") -> ModelError:
        endpoint = self.endpoint
        if error.type in (ApiErrorType.AUTHENTICATION, ApiErrorType.FORBIDDEN):
            hint = endpoint.key_hint
        elif error.type is ApiErrorType.NOT_FOUND:
            hint = endpoint.not_found_hint
        message = self.format_error(error).rstrip(".")
        return ModelError(f"{endpoint.provider}:{endpoint.model} at {endpoint.url}: {message}. {hint}".rstrip())

    async def close(self) -> None:
        await self._client.close()
        _HTTP_LOG.removeFilter(self._redact_record)
