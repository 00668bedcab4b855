"""The feature cache: for each encoder, a file of keys and a file of float32 rows for each named feature.

Rows are only appended, and a key is written after its rows, so a kill at any moment loses at most one batch.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from eyechart.errors import InputError, ModelError
from eyechart.files import compute_digest, get_cache_directory, read_json, write_json

Indices = NDArray[np.int64]
Keys = NDArray[np.bytes_]
Vectors = NDArray[np.float32]

_KEY_DTYPE = np.dtype("S16")
_FLOAT32 = np.dtype("<f4")


def compute_keys(digests: Iterable[str], view: str = "") -> Keys:
    return np.fromiter((hashlib.sha256(f"{digest} {view}".encode()).digest()[:16] for digest in digests), _KEY_DTYPE)


class FeatureCache:
    def __init__(self, encoder_name: str, identity: dict[str, Any]) -> None:
        self.directory = get_cache_directory() / "features" / compute_digest(identity)[:32]
        self._header = {"encoder": encoder_name, **identity}
        self._keys_path = self.directory / "keys"
        self._layout_path = self.directory / "layout.json"
        self._dimensions: dict[str, int] = {}

    @property
    def dimensions(self) -> dict[str, int]:
        """By feature name, the default feature first. Empty until an image is encoded."""
        if not self._dimensions and self._layout_path.exists():
            self._dimensions = read_json(self._layout_path, dict[str, Any])["widths"]
        return self._dimensions

    def find_rows(self, keys: Keys) -> Indices:
        """Return the row of each key, or -1."""
        with self._translate_errors():
            row_count = self._count_rows()
            if not row_count:
                return np.full(len(keys), -1)
            cached_keys = np.fromfile(self._keys_path, _KEY_DTYPE, row_count)
        order = np.argsort(cached_keys, kind="stable")
        rows = order[np.searchsorted(cached_keys[order], keys).clip(max=row_count - 1)]
        return np.where(cached_keys[rows] == keys, rows, -1)

    def append_features(self, keys: Keys, features: Mapping[str, Vectors]) -> None:
        dimensions = {name: vectors.shape[1] for name, vectors in features.items()}
        with self._translate_errors(), FileLock(self.directory.with_suffix(".lock")):
            if not self.dimensions:
                write_json(self._layout_path, self._header | {"widths": dimensions})
            if dimensions != self.dimensions:
                message = f"{self._header['encoder']} changed its dimensions from {self.dimensions} to {dimensions}"
                raise ModelError(f"{message}; a changed encoder needs a new `version`")
            row_count = self._count_rows()
            for name, vectors in features.items():
                offset = row_count * dimensions[name] * _FLOAT32.itemsize
                _write_at_offset(self._get_path(name), offset, vectors.astype(_FLOAT32, copy=False).tobytes())
            _write_at_offset(self._keys_path, row_count * _KEY_DTYPE.itemsize, keys.tobytes())

    def read_rows(self, rows: Indices, names: Sequence[str]) -> Vectors:
        """Return the named features, concatenated. Unlike mmap, `readinto` keeps the file out of resident memory."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        run_starts = np.flatnonzero(np.diff(unique_rows, prepend=-2, append=-2) != 1).tolist()
        arrays = [np.empty((len(unique_rows), self.dimensions[name]), _FLOAT32) for name in names]
        for name, array in zip(names, arrays, strict=True):
            with self._translate_errors(), self._get_path(name).open("rb") as file:
                for start, end in pairwise(run_starts):
                    file.seek(int(unique_rows[start]) * array.shape[1] * array.itemsize)
                    if file.readinto(array[start:end].data) < array[start:end].nbytes:
                        raise EOFError
        return np.hstack(arrays)[inverse] if len(arrays) > 1 else arrays[0][inverse]

    def _count_rows(self) -> int:
        return self._keys_path.stat().st_size // _KEY_DTYPE.itemsize if self._keys_path.exists() else 0

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{list(self.dimensions).index(name)}.f32"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, FileNotFoundError) as error:
            raise InputError("this feature cache directory is damaged; delete it", path=self.directory) from error
        except OSError as error:
            message = f"the feature cache cannot be used ({error.strerror}); set EYECHART_CACHE to another directory"
            raise InputError(message, path=self.directory) from error


def _write_at_offset(path: Path, offset: int, data: bytes) -> None:
    with path.open("ab") as file:
        if file.tell() < offset:
            raise EOFError
        file.truncate(offset)  # discard the partial data of a killed writer
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
