"""File I/O: readers that raise InputError with the path and row, and atomic writers."""

import codecs
import hashlib
import io
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import msgspec
import platformdirs
from dotenv import dotenv_values

from eyechart.errors import InputError

MAX_LINE_CHARACTERS = 128 * 2**20
_HEAD_BYTES = 2**18
_ENCODINGS_BY_BOM = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # starts with BOM_UTF16_LE, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_JSON_CONSTANT_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN)|(-?Infinity)')  # strings are matched to skip them


def get_cache_directory() -> Path:
    return Path(os.environ.get("EYECHART_CACHE") or platformdirs.user_cache_dir("eyechart")).expanduser()


def make_absolute(path: Path | str) -> Path:
    """Return `path` as an absolute path. Symbolic links are not resolved, since images are relative to the link."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def compute_file_digest(path: Path | str) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    digest = hashlib.sha256()  # hashlib.file_digest clears a large buffer for each file, which doubles the time
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each of a million files costs seconds)
        while block := file.read(2**16):
            digest.update(block)
    return digest.hexdigest()


def compute_digest(value: object) -> str:
    """Return the hexadecimal SHA-256 of JSON-serializable data, independent of key order."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def make_read_error(path: Path | str, error: OSError) -> InputError:
    return InputError.from_location(path, None, f"the file cannot be read ({error.strerror})")


def _select_encoding(head: bytes, encoding: str | None) -> str:
    return next((name for bom, name in _ENCODINGS_BY_BOM.items() if head.startswith(bom)), encoding or "utf-8")


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file. Read and decode errors in the block become InputError.

    A BOM decides the encoding, or else `encoding`, which is None (UTF-8) for a file that --encoding does not apply to.
    """
    try:
        with path.open("rb") as binary_file:
            actual_encoding = _select_encoding(binary_file.peek(4), encoding)
            try:
                with io.TextIOWrapper(binary_file, actual_encoding) as file:
                    yield file
            except UnicodeDecodeError as error:
                row = _find_undecodable_row(path, actual_encoding)
                raise make_decode_error(path, row, actual_encoding, actual_encoding == encoding) from error
    except OSError as error:
        raise make_read_error(path, error) from error


def make_decode_error(path: Path, row: int | None, encoding: str, has_flag: bool) -> InputError:
    """`has_flag` says whether --encoding selects the encoding of this file."""
    hint = ", or name its encoding with --encoding, such as cp1252, gbk or utf-16-le" if has_flag else ""
    message = f"the file is not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8{hint}"
    return InputError.from_location(path, row, message)


def _find_undecodable_row(path: Path, encoding: str) -> int | None:
    if not path.is_file():  # a pipe cannot be read twice
        return None
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        return next((row for row, line in enumerate(file, start=1) if "\ufffd" in line), None)
    return None


def read_file_head(path: Path, encoding: str | None = None) -> str:
    """Return the start of a file for format detection. Undecodable bytes are replaced."""
    try:
        with path.open("rb") as file:
            content = file.read(_HEAD_BYTES)
        head = content.decode(_select_encoding(content, encoding), errors="replace")
    except OSError as error:
        raise make_read_error(path, error) from error
    if head.startswith("version https://git-lfs"):
        raise InputError.from_location(path, None, "the file is a Git LFS pointer; fetch it with `git lfs pull`")
    return head


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as file:
            return tomllib.loads(file.read())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError.from_location(path, None, f"the file is not valid TOML ({error})") from error


def read_dotenv() -> dict[str, str | None]:
    """Return the variables of `.env` in the working directory. They are never copied into `os.environ`."""
    if not Path(".env").is_file():
        return {}
    with open_text(Path(".env")) as file:
        return dotenv_values(stream=file)


def read_path_variable(name: str) -> Path | None:
    """Return the path in the environment variable `name`, or else in that variable of `.env`."""
    value = os.environ[name] if name in os.environ else read_dotenv().get(name)
    return Path(value).expanduser() if value else None


def read_json(path: Path, target_type: Any = Any, encoding: str | None = None) -> Any:
    with open_text(path, encoding) as file:
        return _decode_json(msgspec.json.Decoder(target_type), file.read(), path, None)


def read_json_lines(
    path: Path, target_type: Any = dict[str, Any], encoding: str | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield the line number, counted from 1, and the decoded value of each non-blank line."""
    decoder = msgspec.json.Decoder(target_type)
    with open_text(path, encoding) as file:
        for row, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError.from_location(path, row, f"the line is longer than {MAX_LINE_CHARACTERS:,} characters")
            if not line.isspace():
                yield row, _decode_json(decoder, line, path, row)


def _decode_json(decoder: msgspec.json.Decoder[Any], text: str, path: Path, row: int | None) -> Any:
    try:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError:
            if "NaN" not in text and "Infinity" not in text:
                raise
            return decoder.decode(_JSON_CONSTANT_PATTERN.sub(_replace_json_constant, text))
    except msgspec.DecodeError as error:
        raise InputError.from_location(path, row, str(error)) from error
    except RecursionError as error:
        raise InputError.from_location(path, row, "the JSON is nested too deeply") from error


def _replace_json_constant(match: re.Match[str]) -> str:
    """Python writes NaN, which means a missing value, and Infinity, although JSON has neither."""
    if match[1]:
        return "null"
    return f'"{match[2]}"' if match[2] else match[0]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block completes."""
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError.from_location(path, None, f"the file cannot be written ({error.strerror or error})") from error


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")
