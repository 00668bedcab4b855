"""Downloading datasets from the Hugging Face Hub. Loading scripts are never executed."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import errors as hub_errors

from eyechart.compat.hub import limit_hub_timeouts
from eyechart.datasets.cells import MAX_PATH_LENGTH, parse_cell
from eyechart.datasets.rows import read_rows
from eyechart.errors import InputError, format_exception, format_list
from eyechart.media.paths import has_image_suffix

logger = logging.getLogger(__name__)

FileIndex = dict[str, dict[str, list[str]]]  # config -> split -> files
FormatDetector = Callable[[Path], str | None]

_SPEC_PATTERN = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]*))?")
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(train|testmini|test|validation|valid|val|dev|eval)(?![a-z])")
_SHARD_PATTERN = re.compile(r"(.+)-\d+-of-\d+.*")
_TABLE_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx")
_METADATA_FILES = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json", "config.json")
_GENERIC_FORMAT = "table"
_DOWNLOAD_THREADS = 8


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int = "default"
    data_files: str | list[str | _SplitFiles] | None = None
    data_dir: str = ""
    default: bool = False


class _Repository:
    """One commit of a dataset, whose files are downloaded on demand."""

    def __init__(self, name: str, revision: str | None) -> None:
        limit_hub_timeouts()
        commit = huggingface_hub.HfApi().resolve_revision(name, repo_type="dataset", revision=revision)
        arguments: dict[str, Any] = {"repo_type": "dataset", "revision": commit}
        self.root = Path(str(huggingface_hub.snapshot_download(name, allow_patterns=["README.md"], **arguments)))
        files = sorted(file.path for file in huggingface_hub.get_cached_repo_tree(name, **arguments))
        self.tables = [file for file in files if _is_table(file)]
        self.images = [file for file in files if has_image_suffix(file)]
        self.archives = [file for file in files if file.endswith((".zip", ".tar", ".tar.gz"))]
        self._download_file = partial(huggingface_hub.hf_hub_download, name, **arguments)

    def download_files(self, names: Sequence[str]) -> list[Path]:
        pool = ThreadPoolExecutor(_DOWNLOAD_THREADS)
        try:
            list(pool.map(self._download_file, [name for name in names if not (self.root / name).is_file()]))
        finally:
            pool.shutdown(cancel_futures=True)
        return [self.root / name for name in names]


def download_dataset(spec: str, detect_format: FormatDetector) -> list[Path]:
    """Download question files and the images that they reference, and return the paths of the question files.

    `spec` is hf:owner/name[@revision][:config[:split]]. `detect_format` returns a file's format name or None.
    """
    match = _SPEC_PATTERN.fullmatch(spec)
    if not match:
        raise InputError("expected hf:owner/name, hf:owner/name:config or hf:owner/name:config:split", path=spec)
    name, revision, config, split = match.groups()
    try:
        repository = _Repository(name, revision)
        paths = _download_tables(spec, repository, config, split, detect_format)
        if repository.images:
            stems = {stem for path in paths for _, cells in read_rows(path, {}) for stem in _iter_stems(cells)}
            repository.download_files([image for image in repository.images if PurePosixPath(image).stem in stems])
    except hub_errors.GatedRepoError as error:
        raise InputError("the dataset is gated; accept its terms on the Hub, then set HF_TOKEN", path=spec) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise InputError("no such dataset; if it is private, set HF_TOKEN", code="not_found", path=spec) from error
    except InputError:
        raise
    except Exception as error:  # the Hub client also raises HTTP and OS errors
        raise InputError(f"the download failed ({format_exception(error)})", path=spec) from error
    if repository.archives and any(path.suffix != ".parquet" for path in paths):
        message = "%s: if the images are in %s, extract them and pass --images"
        logger.warning(message, spec, format_list(repository.archives))
    return paths


def _download_tables(
    spec: str, repository: _Repository, config: str | None, split: str | None, detect_format: FormatDetector
) -> list[Path]:
    tables = repository.tables
    if not tables:
        message = f"the dataset has no table ({', '.join(_TABLE_SUFFIXES)}), and loading scripts are never run"
        raise InputError(message, code="no_questions", path=spec)
    if config and config.lower().endswith(_TABLE_SUFFIXES):
        names = [name for name in tables if name == config or fnmatchcase(name, config)]
        if not names:
            raise InputError(f"no such file; the tables are {format_list(tables, 20)}", code="not_found", path=spec)
        return repository.download_files(names)
    if repository.images and not config and not split:
        # JSON files in a dedicated format take precedence over their Parquet conversion.
        paths = repository.download_files([name for name in tables if name.endswith(".json") and not _get_split(name)])
        if dedicated_paths := [path for path in paths if detect_format(path) not in (None, _GENERIC_FORMAT)]:
            return dedicated_paths
    configs = _read_configs(repository.root / "README.md", spec)
    default_config = next((str(entry.config_name) for entry in configs if entry.default), None)
    card_index = _index_by_card(configs, tables)
    names = _select_files(spec, card_index or _index_by_name(tables), config, split, default_config)
    paths = repository.download_files(names)
    question_paths = paths if card_index else [path for path in paths if detect_format(path)]
    skipped_names = [path.name for path in paths if path not in question_paths]
    if question_paths and skipped_names:
        logger.warning("%s: skipped files that are not question files: %s", spec, format_list(skipped_names))
    return question_paths or paths


def _iter_stems(cell: Any) -> Iterator[str]:
    """Yield the base name, with and without its suffix, of each value that could be an image path."""
    value = parse_cell(cell)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_stems(item)
    elif isinstance(value, str | int) and len(str(value)) < MAX_PATH_LENGTH:
        name = str(value).strip().replace("\\", "/").rpartition("/")[2]
        yield from (name, name.rpartition(".")[0])


def _is_table(name: str) -> bool:
    path = PurePosixPath(name.lower())
    is_hidden = any(part.startswith(".") for part in path.parts)
    return path.suffix in _TABLE_SUFFIXES and path.name not in _METADATA_FILES and not is_hidden


def _read_configs(card_path: Path, spec: str) -> list[_Config]:
    if not card_path.is_file():
        return []
    try:
        metadata = huggingface_hub.metadata_load(card_path) or {}
        return msgspec.convert(metadata.get("configs") or [], list[_Config])
    except Exception as error:  # from YAML or msgspec
        logger.warning("%s: the dataset card is invalid (%s); using file names instead", spec, format_exception(error))
        return []


def _index_by_card(configs: Sequence[_Config], tables: Sequence[str]) -> FileIndex:
    index: FileIndex = defaultdict(lambda: defaultdict(list))
    for config in configs:
        for split, pattern in _iter_patterns(config):
            pattern = str(PurePosixPath(config.data_dir, pattern))
            for name in tables:
                # As in a shell, only ** matches across directories.
                has_valid_depth = "**" in pattern or name.count("/") == pattern.count("/")
                if has_valid_depth and fnmatchcase(name, pattern.replace("**/", "*")):
                    index[str(config.config_name)][split or _get_split(name) or "train"].append(name)
    return index


def _iter_patterns(config: _Config) -> Iterator[tuple[str | None, str]]:
    for entry in config.data_files if isinstance(config.data_files, list) else [config.data_files or "**"]:
        if isinstance(entry, str):
            yield None, entry
        else:
            for pattern in [entry.path] if isinstance(entry.path, str) else entry.path:
                yield entry.split, pattern


def _get_split(name: str) -> str | None:
    """As in `datasets`, the split of a shard such as data/test_easy-00000-of-00002.parquet is its whole prefix."""
    path = PurePosixPath(name)
    shard_match = _SHARD_PATTERN.fullmatch(path.name)
    if shard_match and (str(path.parent) == "data" or _SPLIT_PATTERN.search(shard_match[1].lower())):
        return shard_match[1]
    splits = _SPLIT_PATTERN.findall(name.lower())
    return splits[-1] if splits else None


def _index_by_name(tables: Sequence[str]) -> FileIndex:
    """Recognize [config/]split-00000-of-00002.parquet, [config/]split/0000.parquet and split.csv."""
    index: FileIndex = defaultdict(lambda: defaultdict(list))
    for name in tables:
        split = _get_split(name)
        directories = [part for part in PurePosixPath(name).parts[:-1] if part.lower() not in ("data", split)]
        index["/".join(directories) if directories and split else "default"][split or "other"].append(name)
    return index


def _select_files(
    spec: str, index: FileIndex, config: str | None, split: str | None, default_config: str | None
) -> list[str]:
    if config and not split and config not in index and any(config in splits for splits in index.values()):
        config, split = None, config  # hf:owner/name:split
    prefix = "hf:" + spec.split(":")[1]
    choices = format_list([f"{prefix}:{name}:{split_name}" for name in index for split_name in index[name]], 40)

    def select_name(names: Collection[str], requested: str | None, kind: str) -> str:
        if requested and requested not in names:
            raise InputError(f"no {kind} `{requested}` exists. Use one of {choices}", code="not_found", path=spec)
        if not requested and len(names) != 1:
            raise InputError(f"the dataset has several {kind}s. Use one of {choices}", path=spec)
        return requested or next(iter(names))

    selects_all = config == "all" and config not in index
    configs = list(index) if selects_all else [select_name(index, config or default_config, "config")]
    split = select_name({split_name for name in configs for split_name in index[name]}, split, "split")
    return sorted({file for name in configs for file in index[name].get(split, ())})
