"""The reply store: one SQLite file that every run on this machine shares."""

import os
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from typing import Any, Self

import msgspec
from filelock import FileLock

from eyechart.errors import InputError
from eyechart.files import compute_digest, compute_file_digest, get_cache_directory
from eyechart.storage.file_systems import is_on_network_file_system
from eyechart.types import Reply

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE models (id INTEGER PRIMARY KEY, digest TEXT UNIQUE NOT NULL, identity TEXT NOT NULL);
CREATE TABLE replies (model INTEGER, key BLOB, time REAL, reply BLOB, PRIMARY KEY (model, key)) WITHOUT ROWID;
CREATE TABLE files (path TEXT PRIMARY KEY, stamp TEXT, digest TEXT) WITHOUT ROWID;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_WRITE_AHEAD_LOG = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
_ROLLBACK_JOURNAL = "PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL"
_LOOKUP_SIZE = 900  # below the oldest limit on SQL variables
_HASH_THREAD_COUNT = 8
_MIN_STABLE_AGE_NS = 2 * 10**9  # a file that changes twice within one tick of its clock keeps its stat signature


class ReplyStore:
    """Replies by model and request key, the digests of files, and the backends' metadata. Raises InputError."""

    def __init__(self) -> None:
        self.path = get_cache_directory() / "replies.sqlite"
        self._decode_reply = msgspec.msgpack.Decoder(Reply).decode
        with self._translate_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for another process that is also switching a new file to WAL.
            with FileLock(self.path.with_suffix(".lock")):
                self._connection = sqlite3.connect(self.path, timeout=120, isolation_level="IMMEDIATE")
                (version,) = self._connection.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    self._connection.close()
                    message = "a newer eyechart wrote this store; upgrade to open it"
                    raise InputError(message, path=self.path, code="unsupported_version")
                # The write-ahead log needs shared memory, which processes on different machines do not have.
                is_remote = is_on_network_file_system(self.path)
                self._connection.executescript(_ROLLBACK_JOURNAL if is_remote else _WRITE_AHEAD_LOG)
                if version == 0:
                    self._connection.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def get_model_id(self, identity: dict[str, Any]) -> int:
        digest = compute_digest(identity)
        self._write_rows("INSERT OR IGNORE INTO models VALUES (NULL, ?, ?)", [(digest, msgspec.json.encode(identity))])
        return int(next(self._read_rows("SELECT id FROM models WHERE digest", [digest]))[0])

    def get_replies(self, model_id: int, keys: Sequence[bytes], min_time: float = 0) -> dict[bytes, Reply]:
        """Return the replies for `keys` that were stored at the Unix time `min_time` or later."""
        query = "SELECT key, reply FROM replies WHERE model = ? AND time >= ? AND key"
        replies = {}
        for key, blob in self._read_rows(query, keys, model_id, min_time):
            try:  # noqa: SIM105 (`suppress` costs a second for a million rows)
                replies[key] = self._decode_reply(blob)
            except ValueError, TypeError:
                pass  # an invalid row counts as missing, so it is requested again and replaced
        return replies

    def put_replies(self, model_id: int, replies: Iterable[tuple[bytes, Reply]]) -> None:
        timestamp = time.time()
        rows = [(model_id, key, timestamp, msgspec.msgpack.encode(reply)) for key, reply in replies]
        self._write_rows("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", rows)

    def get_metadata(self, name: str) -> str | None:
        return next((value for (value,) in self._read_rows("SELECT value FROM facts WHERE name", [name])), None)

    def get_all_metadata(self) -> dict[str, str]:
        with self._translate_errors():
            return dict(self._connection.execute("SELECT name, value FROM facts"))

    def set_metadata(self, name: str, value: str) -> None:
        self._write_rows("INSERT OR REPLACE INTO facts VALUES (?, ?)", [(name, value)])

    def get_file_digests(self, paths: Sequence[str]) -> dict[str, str]:
        """Return the SHA-256 of each regular file. A file is read again only if its stat signature has changed."""
        digests: dict[str, str] = {}
        with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
            for chunk in batched(paths, 10 * _LOOKUP_SIZE, strict=False):
                signatures = {path: signature for path in chunk if (signature := _read_stat_signature(path))}
                rows = self._read_rows("SELECT path, stamp, digest FROM files WHERE path", list(signatures))
                digests.update({path: digest for path, text, digest in rows if text == signatures[path][0]})
                new_paths = [path for path in signatures if path not in digests]
                shards = [new_paths[index::_HASH_THREAD_COUNT] for index in range(_HASH_THREAD_COUNT)]
                for shard_digests in pool.map(_hash_files, shards):
                    digests.update(shard_digests)
                stable_rows = [(path, signatures[path][0], digests[path]) for path in new_paths if signatures[path][1]]
                self._write_rows("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", stable_rows)
        return digests

    def _read_rows(self, query: str, values: Sequence[object], *parameters: object) -> Iterator[Any]:
        """Run `query`, which ends in a column name, for the rows in which that column is one of `values`."""
        with self._translate_errors():
            for chunk in batched(values, _LOOKUP_SIZE, strict=False):
                statement = f"{query} IN ({','.join('?' * len(chunk))})"
                yield from self._connection.execute(statement, (*parameters, *chunk)).fetchall()

    def _write_rows(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        if rows:
            with self._translate_errors(), self._connection:
                self._connection.executemany(statement, rows)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            hint = "its content is safe. Fix the cause, or set EYECHART_CACHE to another directory"
            raise InputError(f"the reply store cannot be used ({error}); {hint}", path=self.path) from error
        except sqlite3.DatabaseError as error:
            hint = "move it away to start a new one. Run directories are not affected"
            raise InputError(f"the reply store is damaged ({error}); {hint}", path=self.path) from error


def _read_stat_signature(path: str) -> tuple[str, bool] | None:
    """Return a text that changes when the file does, and whether it is stable. A copy can keep size and mtime."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files costs seconds)
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):  # reading a FIFO or a device may never end
        return None
    is_stable = time.time_ns() - status.st_ctime_ns > _MIN_STABLE_AGE_NS
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}", is_stable


def _hash_files(paths: Sequence[str]) -> dict[str, str]:
    digests = {}
    for path in paths:
        try:
            digests[path] = compute_file_digest(path)
        except OSError:  # the image loader will fail on it too, and report why in that question's row
            digests[path] = compute_digest(["unreadable", path])
    return digests
