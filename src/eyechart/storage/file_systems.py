"""Detection of network file systems, on which SQLite's write-ahead log is unsafe."""

import re
from contextlib import suppress
from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_TYPES = re.compile(r"nfs\d?|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|9p|fuse\..+")


def is_on_network_file_system(path: Path) -> bool:
    """Detects network mounts on Linux and UNC paths on Windows."""
    path = path.resolve()
    types_by_mount_point = {}
    with suppress(OSError):
        for line in _MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
            _, mount_point, file_system_type, *_ = line.split(" ")
            mount_point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount_point)
            types_by_mount_point[Path(mount_point)] = file_system_type
    nearest_type = next(filter(None, map(types_by_mount_point.get, (path, *path.parents))), "")
    return path.drive.startswith("\\\\") or _NETWORK_TYPES.fullmatch(nearest_type) is not None
