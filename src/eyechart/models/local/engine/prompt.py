"""A tokenized prompt, for the scheduler and the model runner. It holds no tensors."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """A run of tokens of one type that attend to each other in both directions, and so cannot be split."""

    start: int
    end: int
    token_type: int


@dataclass(frozen=True, eq=False)
class TokenizedPrompt:
    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]  # [axes, tokens]: some models have several position axes
    prefix_keys: NDArray[np.int64]  # two prompts have equal keys and values as far as these are equal
    image_token_indices: NDArray[np.int64]  # of the tokens that take a row of image features, in order
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def shareable_length(self) -> int:
        """The number of leading tokens in the prefix tree. Each sequence computes the rest to get its first logits."""
        if self.spans and self.spans[-1].end == len(self):
            return self.spans[-1].start
        return len(self) - 1

    def get_feature_rows(self, start: int, end: int) -> range:
        """Return the feature rows, over all of the prompt's images, for the tokens `start` to `end`."""
        first_row, end_row = self.image_token_indices.searchsorted((start, end))
        return range(first_row, end_row)


def compute_prefix_keys(
    token_ids: NDArray[np.int64],
    image_token_indices: NDArray[np.int64],
    images: Sequence[tuple[str, int]],
    spans: Sequence[Span],
) -> NDArray[np.int64]:
    """Return `token_ids` with each image and each span replaced by a hash of its content.

    `images` holds the digest and the token count of each image. The first token of a span depends on its last one, so
    two spans match entirely or not at all.
    """
    keys = token_ids.copy()
    image_keys = np.array([_hash_to_key(digest.encode()) for digest, _ in images], np.int64)
    keys[image_token_indices] = image_keys.repeat([token_count for _, token_count in images])
    for span in spans:
        keys[span.start : span.end] = _hash_to_key(keys[span.start : span.end].tobytes())
    return keys


def find_spans(token_types: NDArray[np.int64], bidirectional_types: frozenset[int]) -> tuple[Span, ...]:
    starts = [0, *(np.flatnonzero(np.diff(token_types)) + 1).tolist()]
    ends = [*starts[1:], len(token_types)]
    runs = [Span(start, end, int(token_types[start])) for start, end in zip(starts, ends, strict=True)]
    return tuple(run for run in runs if run.token_type in bidirectional_types)


def _hash_to_key(content: bytes) -> int:
    """Return a negative 64-bit key, which differs from every token id."""
    return -1 - (int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1)
