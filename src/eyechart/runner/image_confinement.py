"""The check that a local question file uploads only images from directories that the user named."""

import ipaddress
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from eyechart.benchmarks.dataset import Dataset
from eyechart.benchmarks.discovery import Source, locate_path
from eyechart.config.run import RunSettings
from eyechart.datasets.options import ReadOptions
from eyechart.errors import EyechartError, InputError, format_list
from eyechart.files import read_path_variable
from eyechart.media.confinement import ImageScope, find_hub_snapshot
from eyechart.media.corruptions import iter_masks
from eyechart.models.registry import AnyModel, get_provider

_DIRECTORY_VARIABLES = ("DATA_DIR", "IMAGE_DIR", "LMUData")
_SIBLING_IMAGE_DIRECTORIES = {"quesion_info": "Images"}  # by the question directory's name, in published layouts


def is_remote_model(model: AnyModel, base_url: str | None) -> bool:
    """Whether `model` is an API model whose address is not on loopback. No name is resolved and nothing is sent."""
    if not get_provider(model):
        return False
    from eyechart.models.openai_api.endpoints import read_variables, resolve_endpoint

    try:
        host = urlsplit(resolve_endpoint(str(model), base_url, read_variables()).url).hostname or ""
        if host == "localhost":
            return False
        address = ipaddress.ip_address(host)
    except EyechartError, ValueError:  # a host name, or an invalid setting that the backend reports
        return True
    return not (address.is_loopback or address.is_unspecified)


def require_confined_dataset(
    dataset: Dataset, sources: Sequence[Source], options: ReadOptions, settings: RunSettings
) -> None:
    """Raise InputError if a question file names an image, or `--masks` links to one, outside the user's directories."""
    variable_directories = filter(None, map(read_path_variable, _DIRECTORY_VARIABLES))
    shared_directories = [*options.images.values(), *variable_directories, *map(Path, settings.allow_images)]
    source_paths = [locate_path(source) for source, _ in sources]
    scopes: dict[tuple[Path, ...], ImageScope] = {}  # files of one directory share its listings
    offset = 0
    for file in dataset.files:
        images = dataset.questions["images"].slice(offset, file.questions)
        offset += file.questions
        path = Path(file.path)
        if find_hub_snapshot(path):
            continue  # `read_dataset` has confined it
        directories = (*_list_data_directories(path, source_paths), *shared_directories)
        scope = scopes.setdefault(directories, ImageScope(directories))
        require_confined_images(path, images.explode().drop_nulls().unique().to_list(), scope)
    if settings.masks:
        mask_directory = Path(settings.masks).expanduser()
        scope = ImageScope([mask_directory, *shared_directories])
        require_confined_images(mask_directory, iter_masks(str(mask_directory)), scope)


def require_confined_images(source_path: Path, image_paths: Iterable[str], scope: ImageScope) -> None:
    """Raise InputError if any of the `image_paths` that `source_path` names exists outside `scope`."""
    targets = sorted(filter(os.path.exists, filter(None, map(scope.find_external_target, image_paths))))
    if targets:
        directories = sorted({target.rpartition(os.sep)[0] or os.sep for target in targets})
        message = (
            f"it names images outside its data directory, which would be uploaded to the API: {len(targets):,} in "
            f"{format_list(directories)}, such as {targets[0]}. To upload them, pass --allow-images DIR for each "
            "directory or for a common parent"
        )
        raise InputError(message, path=source_path)


def _list_data_directories(path: Path, source_paths: Sequence[Path]) -> list[Path]:
    """Return the directory of the question file at `path`, and the directory arguments that contain it."""
    directories = [path.parent, *(source for source in source_paths if source in path.parents)]
    if name := _SIBLING_IMAGE_DIRECTORIES.get(path.parent.name):
        sibling = path.parent.with_name(name)
        if not sibling.is_symlink():
            directories.append(sibling)
    return directories
