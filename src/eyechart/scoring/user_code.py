"""Error handling and conversion of results for the callables of custom benchmarks, scorers and metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from eyechart.errors import EyechartError, InputError, format_exception


@contextmanager
def translate_errors(subject: str) -> Iterator[None]:
    """Raise an InputError that names `subject` for any exception other than an EyechartError."""
    try:
        yield
    except EyechartError:
        raise
    except Exception as error:
        raise InputError(f"{subject} failed ({format_exception(error)})") from error


def convert_struct[T](value: object, struct_type: type[T]) -> T:
    """Return a copy with validated fields and without NumPy values, since a Struct's constructor checks no types."""
    if not isinstance(value, struct_type):
        raise TypeError(f"expected a {struct_type.__name__}, not {type(value).__name__}")
    return msgspec.convert(msgspec.to_builtins(value, enc_hook=_convert_array), struct_type)


def _convert_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON data")
    return value.tolist()
