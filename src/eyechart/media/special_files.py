"""Detection of devices, FIFOs and sockets, on which a read can block or never end."""

import os
import stat
from pathlib import Path

from eyechart.errors import InputError

SPECIAL_FILE_MESSAGE = "the path is a device, a FIFO or a socket, not a regular file"


def is_special_file(path: Path | str) -> bool:
    """Whether `path` exists and is neither a regular file nor a directory. Symbolic links are followed."""
    try:
        mode = os.stat(path).st_mode  # noqa: PTH116 (pathlib is slow)
    except OSError, ValueError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def reject_special_file(path: Path | str) -> None:
    """Raise InputError if `path` is a special file."""
    if is_special_file(path):
        raise InputError(SPECIAL_FILE_MESSAGE, path=path)
