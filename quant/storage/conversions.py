"""The conversions in the cache folder, finished or not."""

import shutil
from pathlib import Path

from ling_edge.cache_folder import cache_root
from ling_edge.cache_use import CONVERSION_NAME, is_locked
from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST
from ling_edge.quant.output.folder import LOCK, MODEL, locked
from ling_edge.quant.output.reuse import REPLACED, VARIANTS
from ling_edge.quant.storage.entry import IN_USE, Entry

_BESIDE_THE_MODEL = (MANIFEST, LOCK, VARIANTS, f"{VARIANTS}.lock", REPLACED)
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class CachedConversion(Entry):
    """This is a folder that a first `chat` or `serve` made, with its variants."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.path = path
        self._is_readable = self._describe_model(path)
        self.description = f"a conversion of {self.source}" if self.source else "a conversion that does not load"

    @property
    def state(self) -> str:
        if state := super().state:
            return state
        if is_locked(self.path / LOCK):
            return IN_USE
        if self._is_readable:
            return ""
        return "unreadable" if (self.path / MANIFEST).exists() else "unfinished"

    def check_removable(self) -> None:
        super().check_removable()
        if self.path.is_symlink():
            return
        for path in sorted(self.path.iterdir()):
            if not _is_ours(path.name):
                raise LingEdgeError(f"ling-edge did not write {path}. Move that away, and {self.name} can be deleted.")

    def _delete(self) -> None:
        """A deletion that is stopped leaves an unfinished conversion, which does not load and can be deleted again."""
        mark = self.path / MODEL.mark
        with locked(self.path):
            if (self.path / MANIFEST).exists():
                (self.path / MANIFEST).replace(mark)
            for path in set(self.path.iterdir()) - {mark, self.path / LOCK}:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        shutil.rmtree(self.path)


def conversions() -> list[CachedConversion]:
    """A folder that the user has named is left out, even if it is in the cache folder and holds a model."""
    named = [path for path in sorted(cache_root().glob("*")) if CONVERSION_NAME.fullmatch(path.name)]
    return [CachedConversion(path) for path in named if any((path / seal).exists() for seal in (MANIFEST, MODEL.mark))]


def _is_ours(name: str) -> bool:
    return MODEL.includes(name) or name in (*_BESIDE_THE_MODEL, *_DESKTOP_LITTER) or name.endswith(".partial")
