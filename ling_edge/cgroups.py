"""Where Linux keeps the limits that a container or a service puts on this process."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def control_folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Yields the folders of this process's group and its ancestors, with their cgroup versions. Some may not exist."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        version = 1 if controllers else 2
        if version == 2 or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield _ROOT / controllers / level, version
