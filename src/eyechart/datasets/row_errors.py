"""An invalid row stops `run`, whereas `audit` records it and continues."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError, RowError


@contextmanager
def handle_row_errors(path: Path, row: int, options: ReadOptions) -> Iterator[None]:
    """Pass an error in the block to `options.on_row_error`, and suppress it if that call returns."""
    try:
        yield
    except msgspec.ValidationError as error:
        options.on_row_error(InputError.from_location(path, row, str(error)))
    except RowError as error:
        options.on_row_error(error.add_location(path, row))
    except InputError as error:
        options.on_row_error(error)
