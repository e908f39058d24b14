"""Where Linux keeps the limits that a container or a service puts on this process."""

from collections.abc import Iterator
from pathlib import Path


def control_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """Yields the folders of this process's group and its ancestors, with their cgroup versions. Some may not exist."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        version = 1 if controllers else 2
        if version == 2 or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level, version
