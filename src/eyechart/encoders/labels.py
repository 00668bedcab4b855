"""Labels as a sparse matrix of images by classes, and seeded stratified samples."""

from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from eyechart.storage.feature_cache import Indices

Labels = Any  # a csr_array of ones, which SciPy does not annotate

_VALIDATION_STRIDE = 5


def build_label_matrix(labels: pl.Series, class_count: int) -> Labels:
    starts = np.append(0, labels.list.len().to_numpy().astype(np.int64).cumsum())
    columns = labels.explode().drop_nulls().to_numpy().copy()
    return csr_array((np.ones(len(columns), np.float32), columns, starts), shape=(len(labels), class_count))


def list_labels(labels: Labels) -> list[Indices]:
    """Return the class indices of each image."""
    return np.split(labels.indices, labels.indptr[1:-1])


def sample_shots(images: pl.DataFrame, shot_count: int, seed: int) -> pl.DataFrame:
    """Sample `shot_count` images per class. With one seed, a smaller sample is a subset of a larger one."""
    shuffled = images.sort("id")[np.random.default_rng(seed).permutation(images.height)]
    sampled_ids = shuffled.select("id", "labels").explode("labels").group_by("labels").head(shot_count)["id"]
    return images.filter(pl.col("id").is_in(sampled_ids.implode()))


def split_validation(labels: Labels, cache_rows: Indices, seed: int) -> tuple[Indices, Indices]:
    """Return train and validation indices. Each class keeps a train image, and duplicates stay together."""
    images = pl.DataFrame({"label": labels.indices[labels.indptr[:-1]], "row": cache_rows})
    distinct = images.unique("row", keep="first", maintain_order=True)
    shuffled = distinct[np.random.default_rng(seed).permutation(distinct.height)]
    validation_rows = shuffled.filter(pl.int_range(pl.len()).over("label") % _VALIDATION_STRIDE == 1)["row"]
    is_validation = images["row"].is_in(validation_rows.implode()).to_numpy()
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
