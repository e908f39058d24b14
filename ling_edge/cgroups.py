"""Where Linux keeps the limits that a container or a service puts on this process."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def control_folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Of this process's group and its ancestors, each with its cgroup version. Some may not exist."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from ((_ROOT / controllers / level, 1 if controllers else 2) for level in (path, *path.parents))
