"""Image features, encoded once and then read from the cache."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl

from eyechart.config.model import ModelSettings
from eyechart.encoders.executors import Job, LocalExecutor, open_executor
from eyechart.encoders.extraction import EncodedBatch, encode_images, get_batch_size
from eyechart.encoders.spec import Encoder
from eyechart.errors import ImageError, InputError, SettingError, format_list
from eyechart.progress import show_progress
from eyechart.storage.feature_cache import FeatureCache, Indices, Keys, Vectors, compute_keys
from eyechart.storage.pixel_digests import find_pixel_digests
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import ImageRef

logger = logging.getLogger(__name__)

FeatureNames = tuple[str, ...]
JobFactory = Callable[[Indices], Job[EncodedBatch]]

MAX_MEMORY_BYTES = 2**29  # a larger FeatureMatrix is read from disk on each access
_FRAME_BLOCK_SIZE = 8192


@dataclass(frozen=True)
class FeatureMatrix:
    """Rows of the cache, with the features in `names` concatenated."""

    cache: FeatureCache
    rows: Indices
    names: FeatureNames

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dimension(self) -> int:
        return sum(self.cache.dimensions[name] for name in self.names)

    def read_rows(self, indices: Indices | slice) -> Vectors:
        return self.cache.read_rows(self.rows[indices], self.names) if self._array is None else self._array[indices]

    def iter_blocks(self, size: int) -> Iterator[tuple[slice, Vectors]]:
        for start in range(0, len(self), size):
            yield slice(start, start + size), self.read_rows(slice(start, start + size))

    def iter_frame_blocks(self, frame: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, Vectors]]:
        """Yield blocks of `frame`, which has one row per row of this matrix, with their features."""
        return ((frame[span], vectors) for span, vectors in self.iter_blocks(_FRAME_BLOCK_SIZE))

    def select_rows(self, indices: Indices) -> FeatureMatrix:
        return replace(self, rows=self.rows[indices])

    @cached_property
    def _array(self) -> Vectors | None:
        byte_count = 4 * self.dimension * len(self)
        return self.cache.read_rows(self.rows, self.names) if byte_count <= MAX_MEMORY_BYTES else None


class FeatureExtractor:
    """Encodes the images that are not cached. Only this class writes the cache."""

    def __init__(self, executor: LocalExecutor) -> None:
        self.executor = executor
        self.cache = FeatureCache(executor.spec.name, executor.spec.identity)

    def extract_rows(self, images: Sequence[ImageRef], view: str = "") -> tuple[Indices, dict[int, str]]:
        """Return each image's cache row, or -1 if it cannot be encoded, and the errors by image index."""

        def create_job(indices: Indices) -> Job[EncodedBatch]:
            batch = [images[index] for index in indices]
            return partial(encode_images, images=batch, view=view), batch

        return self.fill_cache(self.cache, compute_keys((image.digest for image in images), view), create_job, view)

    def fill_cache(
        self, cache: FeatureCache, keys: Keys, create_job: JobFactory, label: str, *, use_threads: bool = True
    ) -> tuple[Indices, dict[int, str]]:
        """Like `extract_rows`, for any features. `create_job` takes the indices of a batch of uncached keys."""
        rows = cache.find_rows(keys)
        misses = np.flatnonzero(rows < 0)
        if not len(misses):
            return rows, {}
        new_indices = misses[np.sort(np.unique(keys[misses], return_index=True)[1])]
        logger.info("Encoding %s of %s images%s", f"{len(new_indices):,}", f"{len(keys):,}", label and f" ({label})")
        size = self.executor.spec.settings.batch_size or self.executor.call_function(get_batch_size)
        batches = np.split(new_indices, range(size, len(new_indices), size))
        errors_by_key: dict[bytes, str] = {}
        with (
            closing(self.executor.run_jobs(map(create_job, batches), len(batches), use_threads)) as outputs,
            show_progress(len(new_indices), "images") as on_progress,
        ):
            for batch_index, (features, errors) in outputs:
                batch_keys = keys[batches[batch_index]]
                if features:
                    cache.append_features(np.delete(batch_keys, [*errors]), features)
                errors_by_key |= {batch_keys[index]: message for index, message in errors.items()}
                on_progress(len(batch_keys), 0)
        rows = cache.find_rows(keys)
        return rows, {index: errors_by_key[keys[index]] for index in np.flatnonzero(rows < 0).tolist()}

    def parse_feature_names(self, text: str | None) -> FeatureNames:
        """Parse a text such as `cls+patches`. None means all features, the default first."""
        all_names = tuple(self.cache.dimensions)
        names = tuple(dict.fromkeys(map(str.strip, text.split("+")))) if text else all_names
        if not set(names) <= set(all_names):
            raise SettingError(f"--features {text}: this encoder has {format_list(all_names)}; join them with +")
        return names


def embed_images(model: str | Path | Encoder, paths: Sequence[str]) -> Vectors:
    """Return each image's default feature, not normalized. Raises ImageError if an image cannot be encoded."""
    if not paths:
        return np.empty((0, 0), np.float32)
    with ReplyStore() as store:
        extractor = FeatureExtractor(open_executor(model, ModelSettings(), store))
        digests = store.get_file_digests(paths)
    if missing_paths := [path for path in paths if path not in digests]:
        raise InputError(f"Missing images: {format_list(missing_paths)}", code="not_found")
    digests |= find_pixel_digests(digests)
    with closing(extractor.executor):
        rows, errors = extractor.extract_rows([ImageRef(path, digests[path]) for path in paths])
    if errors:
        raise ImageError(format_list([*errors.values()], 3))
    return extractor.cache.read_rows(rows, [*extractor.cache.dimensions][:1])
