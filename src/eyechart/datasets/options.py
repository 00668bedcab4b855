"""The user's options for reading a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from eyechart.errors import InputError


def _raise_error(error: InputError) -> None:
    raise error


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    on_row_error: Callable[[InputError], None] = _raise_error  # if it returns, the invalid row is skipped
    images: Mapping[str | None, Path] = field(default_factory=dict)  # directory by dataset; None is the default
    columns: Mapping[str, str] = field(default_factory=dict)  # standard column name -> name in the file
    answer_as: str | None = None  # the encoding of a table's answers
    encoding: str = "utf-8"  # of text files without a BOM
    allows_structured_answers: bool = False  # keep a gold that the default scorer cannot grade, such as a box
    prompt_templates: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # overrides, by benchmark name

    def get_image_directory(self, dataset: str) -> Path | None:
        """Return the `--images` directory for `dataset`, or else the default one."""
        directories = {name and name.casefold(): directory for name, directory in self.images.items()}
        return directories.get(dataset.casefold(), directories.get(None))
