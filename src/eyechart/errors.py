"""The errors that are reported without a traceback. Any other exception is a bug."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

ErrorCode = Literal[
    "invalid_input",
    "invalid_setting",
    "not_found",
    "no_questions",
    "duplicate_id",
    "gold_not_in_options",
    "output_conflict",
    "unsupported_version",
    "model_error",
    "image_error",
]
_MAX_EXCEPTION_LENGTH = 600


class EyechartError(Exception):
    """Base class of the reported errors. Programs branch on `code`, never on the text.

    Attributes:
        message: The cause, without the location.
        code: The category of the error.
        path: The file or directory that caused it, if any.
        row: The row of that file, counted from 1, if any.
    """

    code: ErrorCode = "invalid_input"

    def __init__(
        self, message: str, *, code: ErrorCode | None = None, path: Path | str | None = None, row: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.path = path
        self.row = row

    def __str__(self) -> str:
        if self.path is None:
            return self.message
        location = self.path if self.row is None else f"{self.path}, row {self.row}"
        return f"{location}: {self.message}"


class InputError(EyechartError):
    """A file, a directory or a setting is invalid."""

    @classmethod
    def from_location(cls, path: Path | str, row: int | None, message: str, code: ErrorCode | None = None) -> Self:
        return cls(message, code=code, path=path, row=row)


class RowError(EyechartError):
    """An invalid row, raised by code that knows neither the file nor the row number."""

    def add_location(self, path: Path | str, row: int | None) -> InputError:
        return InputError.from_location(path, row, self.message, self.code)


class SettingError(InputError):
    """A flag or keyword has an invalid value, or conflicts with another."""

    code = "invalid_setting"


class ModelError(EyechartError):
    """The model can answer no request: it failed to load, authentication failed, or the server is unreachable."""

    code = "model_error"


class ImageError(EyechartError):
    """One image cannot be decoded. Its questions become `error` rows and the run continues."""

    code = "image_error"


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas, followed by the count of the omitted ones."""
    text = ", ".join(str(item) for item in items[:max_items])
    omitted_count = len(items) - max_items
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_flag(name: str) -> str:
    """Return the command-line flag of a setting's keyword."""
    return "--" + name.replace("_", "-")


def format_exception(error: BaseException) -> str:
    """Return the type and message of a third-party exception as one truncated line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_EXCEPTION_LENGTH]
