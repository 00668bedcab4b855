"""The digests under which replies and features are stored, for files that release 0.1.0 decoded to other pixels."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from eyechart.errors import ImageError, InputError
from eyechart.files import compute_digest, get_cache_directory, write_atomically
from eyechart.media.images import has_revised_pixels

_DECODER_VERSION = 2
# An entry of the index is the first 63 bits of a file's digest, followed by the result of `has_revised_pixels`.
_ENTRY_DTYPE = np.dtype("<u8")


def find_pixel_digests(file_digests: Mapping[str, str]) -> dict[str, str]:
    """Return a new digest for each path of `file_digests` whose pixels were revised. Other files keep their digests.

    Each file is inspected once; the result is cached by its digest.
    """
    index_path = get_cache_directory() / f"decoder-{_DECODER_VERSION}.index"
    entries = np.empty(0, _ENTRY_DTYPE)
    with suppress(OSError):
        entries = np.fromfile(index_path, _ENTRY_DTYPE)
    paths = list(file_digests)
    prefixes = bytes.fromhex("".join([digest[:16] for digest in file_digests.values()]))
    keys = np.frombuffer(prefixes, _ENTRY_DTYPE) >> 1 << 1
    new_entries: dict[int, int] = {}
    for index in np.flatnonzero(~np.isin(keys, entries >> 1 << 1)).tolist():
        key = int(keys[index])
        if key not in new_entries:
            with suppress(ImageError, OSError):  # reported in the rows that load the image
                new_entries[key] = key | has_revised_pixels(paths[index])
    if new_entries:
        entries = np.concatenate([entries, np.fromiter(new_entries.values(), _ENTRY_DTYPE)], dtype=_ENTRY_DTYPE)
        # An entry that a concurrent writer or a write error loses is computed again.
        with suppress(InputError), write_atomically(index_path) as temporary_path:
            entries.tofile(temporary_path)
    revised_paths = [paths[index] for index in np.flatnonzero(np.isin(keys | 1, entries[entries & 1 == 1]))]
    return {path: compute_digest([file_digests[path], "decoder", _DECODER_VERSION]) for path in revised_paths}
