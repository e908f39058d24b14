"""Keeps Triton from loading a cached file that is damaged, so that it compiles the kernel or launcher again."""

from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

from ling_edge.kernels.sealed_files import is_intact, seal


class SealedCacheManager(FileCacheManager):
    """This is Triton's cache of files, to which a file without a matching checksum does not exist."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        self._sealed = not (override or dump)  # people edit those two folders by hand

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and (not self._sealed or is_intact(Path(self.cache_dir, filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        if group and all(is_intact(Path(path)) for path in group.values()):
            return group
        return None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        if self._sealed:
            seal(Path(path))
        return path


def seal_triton_cache() -> None:
    """Installs the manager, unless the user has chosen another."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = SealedCacheManager
