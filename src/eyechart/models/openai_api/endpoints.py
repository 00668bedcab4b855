"""Resolution of a model name to a URL and to the credentials that may be sent there."""

import base64
import os
import re
import sys
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from eyechart.errors import ModelError, SettingError
from eyechart.files import read_dotenv
from eyechart.models.openai_api.vertex import DEFAULT_LOCATION, ServiceAccount

_OPENAI_URL = "https://api.openai.com/v1"
_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
_OPENAI_URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_OPENAI_ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}

Variables = ChainMap[str, str]


@dataclass(frozen=True)
class UploadLimits:
    """A provider's maximum sizes of image data, before base64 adds a third."""

    image_bytes: int = sys.maxsize
    request_bytes: int = sys.maxsize


_OPENAI_LIMITS = UploadLimits(image_bytes=15_000_000, request_bytes=36_000_000)
_GEMINI_LIMITS = UploadLimits(image_bytes=7_000_000, request_bytes=14_000_000)


@dataclass
class Endpoint:
    provider: str
    model: str
    url: str  # without credentials and query, so it may be logged and stored
    limits: UploadLimits = UploadLimits()
    is_compatible_server: bool = False  # as opposed to the provider's service
    key_hint: str = ""  # appended to authentication errors
    not_found_hint: str = "Check the model's name and the URL, which for most servers ends in /v1."
    query: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    account: ServiceAccount | None = field(default=None, repr=False)
    secrets: set[str] = field(default_factory=set, repr=False)

    def set_key(self, key: str, header: str = "Authorization", scheme: str = "Bearer ") -> None:
        if not re.fullmatch(r"[ -~]+", key):
            raise SettingError(f"The API key contains a line break or a character that is not ASCII. {self.key_hint}")
        self.secrets.add(key)
        self.headers[header] = scheme + key

    def redact_secrets(self, text: str, min_length: int = 1) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= max(min_length, 8):
                text = text.replace(secret, "[key]").replace(quote(secret, safe=""), "[key]")
            elif len(secret) >= min_length:  # a placeholder such as "x" must not match inside a word
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
        return text


def read_variables() -> Variables:
    """Return the non-empty variables of the environment, then of `.env` in the working directory."""
    sources = (os.environ, read_dotenv())
    maps = [{name: value.strip() for name, value in source.items() if value and value.strip()} for source in sources]
    return ChainMap(*maps)


def resolve_endpoint(name: str, base_url: str | None, variables: Variables) -> Endpoint:
    """Return the endpoint of `provider:model`, without any network access."""
    provider, _, model = name.partition(":")
    resolver = {"openai": _resolve_openai, "azure": _resolve_azure, "gemini": _resolve_gemini}.get(provider)
    if resolver is None or not model.strip():
        raise SettingError(f"{name!r} is not of the form openai:MODEL, azure:DEPLOYMENT or gemini:MODEL")
    return resolver(model, base_url, variables)


def _find_variable(variables: Variables, *names: str) -> str | None:
    """Return the value of the first of `names` in the first source that sets any of them."""
    return next((source[name] for source in variables.maps for name in names if name in source), None)


def _resolve_openai(model: str, base_url: str | None, variables: Variables) -> Endpoint:
    url = base_url or _find_variable(variables, *_OPENAI_URL_VARIABLES) or _OPENAI_URL
    endpoint = _create_endpoint("openai", model, url)
    is_openai = re.match(r"https://(\w+\.)?api\.openai\.com(:443)?(/|$)", endpoint.url) is not None
    endpoint.is_compatible_server = not is_openai
    endpoint.key_hint = "Check OPENAI_API_KEY."
    if is_openai:
        endpoint.limits = _OPENAI_LIMITS
    for source in variables.maps:
        # A key belongs to the URL that the same source sets, or to OpenAI if the source sets none.
        key_url = _find_variable(ChainMap(source), *_OPENAI_URL_VARIABLES)
        is_same_origin = _parse_origin(key_url) == _parse_origin(endpoint.url) if key_url else is_openai
        if is_same_origin and "OPENAI_API_KEY" in source:
            endpoint.set_key(source["OPENAI_API_KEY"])
            for name, header in _OPENAI_ACCOUNT_HEADERS.items():
                if name in source:
                    endpoint.headers[header] = source[name]
            return endpoint
    if base_url and "EYECHART_API_KEY" in variables:
        endpoint.key_hint = "Check EYECHART_API_KEY."
        endpoint.set_key(variables["EYECHART_API_KEY"])
    elif is_openai:
        raise ModelError(f"openai:{model} needs OPENAI_API_KEY, in the environment or in .env, or a --base-url")
    else:
        endpoint.key_hint = (
            "Pass this server's URL as --base-url and its key as EYECHART_API_KEY: OPENAI_API_KEY is sent only to "
            "OpenAI, or to an OPENAI_BASE_URL from the same source (the environment or .env)."
        )
    return endpoint


def _resolve_azure(deployment: str, base_url: str | None, variables: Variables) -> Endpoint:
    url = base_url or variables.get("AZURE_OPENAI_ENDPOINT")
    key = variables.get("AZURE_OPENAI_API_KEY")
    if not url or not key:
        raise ModelError(
            f"azure:{deployment} needs AZURE_OPENAI_ENDPOINT and AZURE_OPENAI_API_KEY, in the environment or in .env"
        )
    endpoint = _create_endpoint("azure", deployment, url)
    for source in variables.maps:
        is_same_origin = _parse_origin(source.get("AZURE_OPENAI_ENDPOINT", "")) == _parse_origin(url)
        if is_same_origin and "AZURE_OPENAI_API_KEY" in source:
            key = source["AZURE_OPENAI_API_KEY"]
            break
    else:
        if not base_url:
            raise ModelError(
                "AZURE_OPENAI_API_KEY is sent only to an AZURE_OPENAI_ENDPOINT from the same source; "
                "set both in the environment or both in .env, or pass the endpoint as --base-url"
            )
    resource_url = re.sub(r"(?<!/)/openai(/v1|/deployments/.*)?$", "", endpoint.url)  # the portal also shows full URLs
    version = variables.get("AZURE_OPENAI_API_VERSION") or endpoint.query.get("api-version", "")
    if version[:1].isdigit():
        endpoint.url = f"{resource_url}/openai/deployments/{quote(deployment, safe='')}"
        endpoint.query["api-version"] = version
    else:
        endpoint.url = f"{resource_url}/openai/v1"
    endpoint.limits = _OPENAI_LIMITS
    endpoint.key_hint = "Check AZURE_OPENAI_API_KEY."
    endpoint.set_key(key, header="api-key", scheme="")
    return endpoint


def _resolve_gemini(model: str, base_url: str | None, variables: Variables) -> Endpoint:
    if path := variables.get("GEMINI_SERVICE_ACCOUNT_FILE"):
        account = ServiceAccount(Path(path).expanduser())
        project = variables.get("GEMINI_PROJECT_ID")
        environment = variables.maps[0]
        is_foreign_project = project not in (None, account.project) and "GEMINI_PROJECT_ID" not in environment
        if is_foreign_project and "GEMINI_SERVICE_ACCOUNT_FILE" in environment:
            raise ModelError(
                "a GEMINI_SERVICE_ACCOUNT_FILE from the environment is not used with a GEMINI_PROJECT_ID from .env; "
                "set both in the environment or both in .env"
            )
        location = variables.get("GEMINI_LOCATION", DEFAULT_LOCATION)
        url = account.get_vertex_url(project, location)
        endpoint = _create_endpoint("gemini", model if "/" in model else f"google/{model}", base_url or url)
        endpoint.account = account
        endpoint.key_hint = "Check that the service account may use Vertex AI."
        endpoint.not_found_hint = (
            f"Check the model's name, and that Vertex AI serves it in the region {location}. "
            f"GEMINI_LOCATION sets the region, and most models are in {DEFAULT_LOCATION}."
        )
    elif key := _find_variable(variables, "GEMINI_API_KEY", "GOOGLE_API_KEY"):
        endpoint = _create_endpoint("gemini", model, base_url or _GEMINI_URL)
        endpoint.key_hint = "Check GEMINI_API_KEY."
        endpoint.set_key(key)
    else:
        raise ModelError(
            f"gemini:{model} needs GEMINI_API_KEY or GEMINI_SERVICE_ACCOUNT_FILE, in the environment or in .env"
        )
    endpoint.limits = _GEMINI_LIMITS
    return endpoint


def _create_endpoint(provider: str, model: str, url: str) -> Endpoint:
    """Move the credentials and query of `url` into the endpoint's secret fields."""
    if _parse_origin(url) is None:  # the message omits the URL, which may contain a password
        raise SettingError("The server's address must be a URL such as http://localhost:8000/v1")
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    endpoint = Endpoint(provider, model, f"{parts.scheme}://{host}{path}", query=dict(parse_qsl(parts.query)))
    endpoint.secrets |= {value for name, value in endpoint.query.items() if name != "api-version"}
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        endpoint.secrets.add(password or user)
        endpoint.set_key(base64.b64encode(f"{user}:{password}".encode()).decode(), scheme="Basic ")
    return endpoint


def _parse_origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        default_port = {"http": 80, "https": 443}[parts.scheme]
        return (parts.scheme, parts.hostname, parts.port or default_port) if parts.hostname else None
    except KeyError, ValueError:
        return None
