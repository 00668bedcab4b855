"""The output directory: its manifest, and one file per tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from eyechart.errors import InputError
from eyechart.files import compute_digest, read_json, write_atomically
from eyechart.storage.output_directory import OutputDirectory
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.input_images import InputImage
from eyechart.synthesis.tree import Tree

_PATTERNS = ("trees", "sharegpt_*.jsonl", "messages_*.jsonl", "dataset_info.json", "benchmark.jsonl", "report*.html")


class SynthesisManifest(Struct, kw_only=True):
    """synthesis.json. Calls and tokens are totals over every command that extended the trees."""

    format_version: int = 1
    generator: str
    judge: str
    identities: dict[str, Any]
    recipe: SearchConfig
    thumbnails: bool = True
    complete: bool = False
    images: dict[str, int] = {}  # with at least one chain, by split
    chains: dict[str, int] = {}
    steps: dict[str, int] = {}  # by status
    calls: int = 0
    item_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    stopped: str | None = None  # why the command ended early
    unfinished: int = 0  # images that were unfinished then
    failed: dict[str, str] = {}  # error messages by path
    without_chain: list[str] = []
    left_out: dict[str, str] = {}  # reasons by path


class SynthesisDirectory(OutputDirectory[SynthesisManifest]):
    command = "synthesize"
    manifest_name = "synthesis.json"
    manifest_type = SynthesisManifest
    owned_patterns = _PATTERNS

    def __init__(self, path: Path | str, depth: int) -> None:
        super().__init__(path)
        self._depth = depth

    @contextmanager
    def acquire(self, manifest: SynthesisManifest) -> Iterator[None]:
        """Lock the directory. Raises InputError if it contains foreign files or incompatible trees."""
        with self.acquire_lock():
            previous = self.read_previous_manifest() or manifest
            # Omitting --no-thumbnails once must not expose private images.
            manifest.thumbnails = previous.thumbnails = manifest.thumbnails and previous.thumbnails
            if any(self.path.glob("trees/[!.]*.json")):
                old, new = (item.identities | item.recipe.get_fingerprint_fields() for item in (previous, manifest))
                for role, identity in previous.identities.items():
                    if "state" not in identity:  # release 0.1.0 did not record the state of a custom model
                        new[role] = {name: value for name, value in new[role].items() if name != "state"}
                if changed := [name for name in new if compute_digest(new[name]) != compute_digest(old.get(name))]:
                    raise self.make_conflict_error(f"the saved trees have a different {', '.join(changed)}")
                self.write_manifest(previous)  # it describes the output files until they are rewritten
            else:
                self.write_manifest(manifest)
            yield

    def read_tree(self, image: InputImage) -> Tree:
        """Return the tree saved under `image.digest`, even if the file has moved, or a new tree."""
        path = self._get_tree_path(image.digest)
        if not path.is_file():
            return Tree(image_path=image.path, digest=image.digest)
        hint = "delete the file to rebuild the tree from the stored replies"
        try:
            tree: Tree = read_json(path, Tree)
        except InputError as error:
            raise InputError.from_location(path, error.row, f"{error.message}; {hint}", error.code) from error
        if tree.digest != image.digest or not tree.is_valid(self._depth):
            raise InputError.from_location(path, None, f"not a valid tree of this image; {hint}")
        tree.image_path = image.path
        return tree

    def write_tree(self, tree: Tree) -> None:
        if tree.call_count:
            with write_atomically(self._get_tree_path(tree.digest)) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(tree) + b"\n")

    def _get_tree_path(self, digest: str) -> Path:
        return self.path / "trees" / f"{digest[:20]}.json"
