"""A Google service account's Vertex AI URL and access token."""

import asyncio
import re
from functools import partial
from pathlib import Path
from typing import Any

from eyechart.errors import InputError, ModelError, SettingError, format_exception
from eyechart.files import read_json
from eyechart.models.openai_api.errors import ApiError, ApiErrorType

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_TOKEN_TIMEOUT_SECONDS = 10
DEFAULT_LOCATION = "global"  # most regions lack the current Gemini models
_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


class ServiceAccount:
    """Contacts only the key file's `token_uri`."""

    def __init__(self, path: Path) -> None:
        try:
            from google.auth.transport.requests import Request
            from google.oauth2 import service_account
        except ImportError as error:
            raise ModelError("A service account needs eyechart's extra: pip install '.[gemini]'") from error
        self._path = path
        load_credentials: Any = service_account.Credentials.from_service_account_info
        try:
            self._credentials = load_credentials(read_json(path, dict[str, Any]), scopes=[_SCOPE])
        except ValueError, TypeError, AttributeError:  # their messages may quote the private key
            message = "the file must be a service account key with client_email, token_uri and a valid private_key"
            raise InputError.from_location(path, None, message) from None
        self.project: str | None = self._credentials.project_id
        self._transport = partial(Request(), timeout=_TOKEN_TIMEOUT_SECONDS)
        self._refresh_lock = asyncio.Lock()

    def get_vertex_url(self, project: str | None, location: str) -> str:
        project = project or self.project
        if not project:
            raise InputError.from_location(self._path, None, "the file has no project_id; set GEMINI_PROJECT_ID")
        if not re.fullmatch(r"[a-z0-9-]+", location):
            raise SettingError(f"GEMINI_LOCATION must be a region such as us-central1, or global, not {location!r}")
        host = _HOSTS.get(location, f"{location}-aiplatform")
        return f"https://{host}.googleapis.com/v1/projects/{project}/locations/{location}/endpoints/openapi"

    async def get_token(self, rejected_token: str | None = None) -> str:
        """Return the token, refreshed first if it expires within a few minutes or equals `rejected_token`."""
        from google.auth.exceptions import GoogleAuthError, TransportError

        async with self._refresh_lock:
            if not self._credentials.valid or self._credentials.token == rejected_token:
                try:
                    await asyncio.to_thread(self._credentials.refresh, self._transport)
                except GoogleAuthError as error:
                    is_transient = isinstance(error, TransportError) or error.retryable
                    message = f"the service account in {self._path} failed to get a token ({format_exception(error)})"
                    error_type = ApiErrorType.UNREACHABLE if is_transient else ApiErrorType.AUTHENTICATION
                    raise ApiError(error_type, message) from None
            return str(self._credentials.token)
