"""Detection of near duplicates: copies of an image that were resized, recompressed or saved in another format."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from eyechart.errors import ImageError
from eyechart.media.ann_index import Indices, Points, RandomProjectionIndex
from eyechart.media.color import convert_to_rgb
from eyechart.media.images import load_image, open_image
from eyechart.types import ImageRef

_THUMBNAIL_SIZE = 24
_GRID_SIZE = 4
_BLOCK_TOLERANCE = 8  # levels of 255, in any block's luma or chroma
_DETAIL_TOLERANCE = 0.15  # as a proportion of the thumbnail's standard deviation
_MAX_NEIGHBORS = 16
_INDEX_DIMENSIONS = 32
_BATCH_SIZE = 2048


class Fingerprints(NamedTuple):
    blocks: NDArray[np.uint8]  # YCbCr means on a coarse grid; one row per image
    detail: NDArray[np.uint8]  # a grayscale thumbnail
    errors: dict[int, str]  # error messages by image index; these images match no other


def compute_fingerprints(paths: Sequence[str | Path]) -> Fingerprints:
    blocks = np.zeros((len(paths), 3 * _GRID_SIZE**2), np.uint8)
    detail = np.zeros((len(paths), _THUMBNAIL_SIZE**2), np.uint8)
    errors = {}

    def fill_row(index: int) -> None:
        try:
            thumbnail = _load_thumbnail(str(paths[index])).convert("YCbCr")
        except ImageError as error:
            errors[index] = str(error)
            return
        blocks[index] = np.asarray(thumbnail.reduce(_THUMBNAIL_SIZE // _GRID_SIZE)).ravel()
        detail[index] = np.asarray(thumbnail.getchannel("Y")).ravel()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill_row, range(len(paths)), buffersize=_BATCH_SIZE))
    return Fingerprints(blocks, detail, errors)


def find_near_pairs(queries: Fingerprints, references: Fingerprints | None = None) -> list[tuple[int, int]]:
    """Return the (query index, reference index) of each pair of near duplicates, sorted.

    Without `references`, return the pairs within `queries`, lower index first. A query matches at most 16 images, so
    that a thousand placeholders do not make a million pairs. Cropped, mirrored and recolored images do not match.
    """
    gallery = queries if references is None else references
    query_indices, gallery_indices = _get_valid_indices(queries), _get_valid_indices(gallery)
    if not len(gallery_indices):
        return []
    index = RandomProjectionIndex(_project_fingerprints(gallery, gallery_indices))
    pairs: set[tuple[int, int]] = set()
    for start in range(0, len(query_indices), _BATCH_SIZE):
        batch = query_indices[start : start + _BATCH_SIZE]
        rows, neighbors = index.find_neighbors(_project_fingerprints(queries, batch), _MAX_NEIGHBORS)
        left, right = batch[rows], gallery_indices[neighbors]
        is_close = np.abs(queries.blocks[left].astype(np.int16) - gallery.blocks[right]).max(axis=1) <= _BLOCK_TOLERANCE
        left, right = left[is_close], right[is_close]
        left_detail, right_detail = queries.detail[left].astype(np.float32), gallery.detail[right].astype(np.float32)
        contrast = np.minimum(left_detail.std(axis=1), right_detail.std(axis=1))
        is_match = (left_detail - right_detail).std(axis=1) <= _DETAIL_TOLERANCE * contrast
        pairs.update(zip(left[is_match].tolist(), right[is_match].tolist(), strict=True))
    if references is None:
        pairs = {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}
    return sorted(pairs)


def group_duplicates(fingerprints: Fingerprints) -> list[int]:
    """Return a group id for each image. The groups are the connected components of the near-duplicate pairs."""
    image_count = len(fingerprints.blocks)
    pairs = np.array(find_near_pairs(fingerprints), dtype=int).reshape(-1, 2)
    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(image_count, image_count))
    return list(connected_components(graph, directed=False)[1].tolist()) if image_count else []


def _get_valid_indices(fingerprints: Fingerprints) -> Indices:
    return np.setdiff1d(np.arange(len(fingerprints.blocks)), list(fingerprints.errors))


def _project_fingerprints(fingerprints: Fingerprints, indices: Indices) -> Points:
    blocks, detail, _ = fingerprints
    shape = blocks.shape[1] + detail.shape[1], _INDEX_DIMENSIONS
    projection = np.random.default_rng(0).standard_normal(shape, np.float32)
    batches = (indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE))
    return np.concatenate([np.hstack([blocks[batch], detail[batch]]) @ projection for batch in batches])


def _load_thumbnail(path: str) -> Image.Image:
    size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
    with open_image(path) as image:
        # A JPEG decodes several times faster at a fraction of its size.
        if draft := image.draft("RGB", (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE)):
            thumbnail = image.resize(size, Image.Resampling.BILINEAR, box=draft[1])
            return convert_to_rgb(ImageOps.exif_transpose(thumbnail))
    return load_image(ImageRef(path, "")).resize(size, Image.Resampling.BILINEAR)
