"""Conversion of image cells to absolute paths. Embedded images are written to the cache."""

import binascii
import hashlib
import os
from pathlib import Path
from typing import Any

from eyechart.datasets.cells import EMBEDDED_IMAGE_PREFIXES, MAX_PATH_LENGTH, format_metadata_cell, parse_cell
from eyechart.errors import RowError
from eyechart.files import write_atomically
from eyechart.media.confinement import find_hub_snapshot, get_image_cache_directory
from eyechart.media.paths import make_image_path, resolve_image_path

_MAX_INDEX_LENGTH = 64  # in VLMEvalKit's files, a cell up to this length is the `index` of the row with the image
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"GI": ".gif", b"RI": ".webp"}  # by magic number


class ImageCellReader:
    """Reads the images of the table at `path`. Call `resolve_paths` only after all rows are registered."""

    def __init__(self, path: Path, image_directory: Path | None, native: bool) -> None:
        self._cache_prefix = f"{get_image_cache_directory()}{os.sep}"
        self._paths_by_index: dict[str, list[str]] = {}
        snapshot = None if image_directory else find_hub_snapshot(path)
        roots = [image_directory or path.parent]
        if not image_directory and not native:
            roots.append(path.parent / "images" / path.stem)
            if lmu_data := os.environ.get("LMUData"):  # noqa: SIM112
                roots.append(Path(lmu_data, "images", path.stem))
            roots.append(path.parent / "images")
        self._roots = [str(root) for root in [*roots, snapshot] if root and root.is_dir()] or [str(roots[0])]

    def parse_cell(self, cell: Any) -> list[str]:
        """Return the unresolved name or the cache path of each image. An empty name means no image."""
        value = parse_cell(cell)
        return [self._parse_item(item) for item in (value if type(value) is list else [value])]

    def register_row(self, index: str, names: list[str]) -> None:
        """Let other rows refer to this row's embedded images by `index`."""
        if index and names and names[0].startswith(self._cache_prefix):
            self._paths_by_index[index] = names

    def resolve_paths(self, names: list[str]) -> list[str]:
        if self._paths_by_index and len(names) == 1:
            names = self._paths_by_index.get(names[0].removesuffix(".0"), names)
        return [
            name if not name or name.startswith(self._cache_prefix) else resolve_image_path(self._roots, name)
            for name in names
        ]

    def _parse_item(self, item: Any) -> str:
        if type(item) is dict:
            if "bytes" not in item and "path" not in item:
                raise RowError("an image must be a path, base64, or an object with `bytes` or `path`")
            content = item.get("bytes")
            if isinstance(content, str) and content:
                return self._cache_image(_decode_base64(content))
            item = content or item.get("path") or content
        if type(item) is bytes:
            return self._cache_image(item)
        name = format_metadata_cell(item)
        if "://" in name[:12]:
            raise RowError("image URLs are not supported; download the image and use its path")
        if len(name) > _MAX_INDEX_LENGTH and self._is_embedded(name):
            return self._cache_image(_decode_base64(name))
        if "\0" in name:
            raise RowError("the image path contains a NUL character")
        return name

    def _is_embedded(self, text: str) -> bool:
        if len(text) > MAX_PATH_LENGTH or text.startswith(EMBEDDED_IMAGE_PREFIXES):
            return True
        return "." not in text and not os.path.isfile(make_image_path(self._roots[0], text))  # noqa: PTH113

    def _cache_image(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        path = Path(self._cache_prefix, digest[:2], digest + _SUFFIXES.get(content[:2], ""))
        if not path.is_file() or path.stat().st_size != len(content):
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        return str(path)


def _decode_base64(text: str) -> bytes:
    """Invalid base64 is returned undecoded. It then fails to load, and its question becomes an `error` row."""
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:  # a data URI, whitespace, missing padding or the URL-safe alphabet
        data = "".join(text.rpartition(";base64,")[2].split()).rstrip("=")
    try:
        return binascii.a2b_base64(data.replace("-", "+").replace("_", "/") + "=" * (-len(data) % 4), strict_mode=True)
    except ValueError:
        return text.encode()
