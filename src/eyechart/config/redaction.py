"""Detection and redaction of secrets in API fields, template arguments and processor arguments."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These patterns match the lower-case words of a name, joined by underscores.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|secret|credential|authorization|cookie|(api|access|auth|private)_?(key|token)"
    r"|(^|_)(auth|bearer|jwt|pwd|pass|sig|signature|connection_string)$"
)
_AMBIGUOUS_NAME = re.compile(r"(^|_)(keys?|token)$")
_ORDINARY_NAME = re.compile(
    r"(^|_)(cache|idempotency|routing|sort|[be]o[a-z]|pad|unk|sep|cls|mask|image|video|audio|special|st(art|op)|end"
    r"|think(ing)?|first|last|next|per|max|min)_(keys?|token)$"
)
_SECRET_VALUE = re.compile(r"^Bearer \S+$|^\w+://([^/@\s:]*:[^/@\s]+@|\S*[?&_-](key|token|sig|signature)=)", re.I)
_MIN_SECRET_NUMBER = 10**6  # a smaller number under an ambiguous name is a count or a token id


def redact_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with "[redacted]" in place of each secret, at any depth."""
    return _replace_in_mapping(arguments, lambda _: "[redacted]")


def digest_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Like `redact_secrets`, for arguments that can change a reply: each secret becomes a short scrypt digest."""
    return _replace_in_mapping(arguments, _compute_placeholder)


def find_secrets(arguments: Mapping[str, Any]) -> set[str]:
    """Return the values that `redact_secrets` replaces, in the forms in which a server may quote them."""
    values: list[str] = []
    _replace_in_mapping(arguments, values.append)
    forms = {form for value in values for form in (value, value.removeprefix("Bearer "), json.dumps(value)[1:-1])}
    return forms - {""}


@cache
def _compute_placeholder(secret: str) -> str:
    digest = hashlib.scrypt(secret.encode(errors="replace"), salt=b"eyechart", n=2**14, r=8, p=1, dklen=4)
    return f"[redacted {digest.hex()}]"


def _replace_in_mapping(
    mapping: Mapping[str, Any], replace: Callable[[str], Any], is_secret: bool = False
) -> dict[str, Any]:
    return {
        name: _replace_in_value(value, replace, is_secret or _is_secret_name(str(name), value))
        for name, value in mapping.items()
    }


def _replace_in_value(value: Any, replace: Callable[[str], Any], is_secret: bool) -> Any:
    if isinstance(value, Mapping):
        return _replace_in_mapping(value, replace, is_secret)
    if isinstance(value, list | tuple):
        return [_replace_in_value(item, replace, is_secret) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if is_secret or _SECRET_VALUE.search(str(value)):
        return replace(str(value))
    if isinstance(value, str) and value.lstrip().startswith("{"):  # some fields are JSON text
        with suppress(ValueError, RecursionError):
            parsed_value = json.loads(value)
            replaced_value = _replace_in_mapping(parsed_value, replace)
            return value if replaced_value == parsed_value else json.dumps(replaced_value)
    return value


def _is_secret_name(name: str, value: Any) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    if _SECRET_NAME.search(words):
        return True
    if isinstance(value, int | float) and value < _MIN_SECRET_NUMBER:
        return False
    return bool(_AMBIGUOUS_NAME.search(words)) and not _ORDINARY_NAME.search(words)
