"""Classification of failed API calls."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

# Patterns in the providers' error bodies.
# Google words its per-minute limit like OpenAI's exhausted quota, so only codes and periods distinguish them.
_QUOTA_EXHAUSTED = re.compile(r"insufficient_quota|billing_hard_limit|credit_balance|(spend|usage)_limit")
_DAILY_LIMIT = re.compile(r"PerDay|per day")
_REQUEST_TOO_LARGE = re.compile(r"Request too large")  # one request exceeds the per-minute token limit
_CONTENT_FILTER = re.compile(
    r"content_filter|content_policy|ResponsibleAIPolicy|invalid_prompt|data_inspection_failed|flagged_input"
)
_UPLOAD_TOO_LARGE = re.compile(r"(image|payload)[^\"]{0,40}(too large|exceeds)|image_too_large", re.IGNORECASE)
_INVALID_KEY = re.compile(r"API_KEY_INVALID|API key (not valid|expired)|valid API key|invalid_api_key")
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')  # Google's form of Retry-After
UNSUPPORTED_FIELD = re.compile(
    r"unsupported|not support|unknown|unrecognized|unexpected|not (permitted|allowed)|deprecated", re.IGNORECASE
)
ANY_PENALTY_FIELD = re.compile(r"\bpenalty\b", re.IGNORECASE)  # Gemini does not name the penalty that it rejects


class ApiErrorType(Enum):
    AUTHENTICATION = auto()
    FATAL = auto()  # every other request would fail too
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    INVALID_REQUEST = auto()
    CONTENT_FILTER = auto()
    RATE_LIMITED = auto()
    TRANSIENT = auto()  # a server error, a dropped connection or a malformed body
    TIMEOUT = auto()
    UNREACHABLE = auto()


class ApiError(Exception):
    """A failed call. `message` is not redacted, and `retry_after` is in seconds."""

    def __init__(self, error_type: ApiErrorType, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.type = error_type
        self.message = message
        self.retry_after = retry_after


def parse_error(status: int, headers: Mapping[str, str], body: str) -> ApiError:
    message = f"HTTP {status}: {_extract_message(body) or 'no error message'}{_format_metadata(body)}"
    retry_after = _parse_retry_after(headers, body)
    if 300 <= status < 400:
        target = re.sub(r"[?#].*|(?<=//)[^/]*@", "", headers.get("location", "another URL"))
        return ApiError(ApiErrorType.FATAL, f"the server redirects to {target}, and redirects are not followed")
    if status == 401 or (status == 400 and _INVALID_KEY.search(body)):  # Gemini returns 400 for an invalid key
        return ApiError(ApiErrorType.AUTHENTICATION, message)
    if status == 402 and (retry_after is not None or "in_flight_budget" in body):  # OpenRouter's concurrent spending
        return ApiError(ApiErrorType.RATE_LIMITED, message, retry_after)
    is_daily_limit = status == 429 and _DAILY_LIMIT.search(body)
    if status == 402 or is_daily_limit or (status in (400, 403, 429) and _QUOTA_EXHAUSTED.search(body)):
        return ApiError(ApiErrorType.FATAL, f"the quota is exhausted ({message})")
    if status in (400, 403) and _CONTENT_FILTER.search(body):
        return ApiError(ApiErrorType.CONTENT_FILTER, f"a content filter blocked the request ({message})")
    if status in (403, 404, 405, 501):
        return ApiError(ApiErrorType.FORBIDDEN if status == 403 else ApiErrorType.NOT_FOUND, message)
    if status == 429 and not _REQUEST_TOO_LARGE.search(body):
        return ApiError(ApiErrorType.RATE_LIMITED, message, retry_after)
    if status >= 500 or status in (408, 409, 425, 499):
        return ApiError(ApiErrorType.TRANSIENT, message, retry_after)
    if status == 413 or _UPLOAD_TOO_LARGE.search(body):
        message = f"the upload is too large, and --max-pixels makes images smaller ({message})"
    return ApiError(ApiErrorType.INVALID_REQUEST, message)


def _format_metadata(body: str) -> str:
    """OpenRouter's message may be just "Provider returned error", with the cause in `error.metadata`."""
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        metadata = json.loads(body)["error"]["metadata"]
        details = [f"{name}: {_extract_message(str(value))}" for name, value in metadata.items() if value]
        return f" ({'; '.join(details)})" if details else ""
    return ""


def _extract_message(body: str) -> str:
    """Return the innermost message of an error body. A validation error, which has `loc`, is not unwrapped."""
    try:
        value: Any = json.loads(body)
    except ValueError, RecursionError:
        return body
    while True:
        fields = value if isinstance(value, dict) and not value.get("loc") else {}
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        elif nested_value := fields.get("message") or fields.get("error") or fields.get("detail"):
            value = nested_value
        else:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parse_retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, unit_seconds in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit_seconds
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    match = _RETRY_DELAY.search(body)
    return float(match[1]) if match else None
