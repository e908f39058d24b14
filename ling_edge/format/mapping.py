"""Maps weight files into memory, and notices when one of them is written to afterwards."""

import hashlib
import os
import time
import weakref
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from ling_edge.errors import DamagedModel
from ling_edge.format.bus_error import explain_bus_errors
from ling_edge.format.integrity import Stamp

_LONGEST_PAUSE = 1.0  # seconds between two checks
_PAUSE_OVER_COST = 1000  # so checks take a thousandth of the time


class _MappedFile:
    """One mapped file. It is followed by its descriptor, since its path may come to name another file or none."""

    def __init__(self, path: Path, checksum: str | None) -> None:
        self.name = path.name
        self._path = path.absolute()
        self._checksum = checksum
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self._stamp = Stamp.of(status)
        self._attributes = self._attributes_of(status)
        self.tensors = load_file(path)
        self.message = (
            f"{path} was overwritten or became unreadable while the model was in use. "
            "Start again once the file is whole."
        )
        explain_bus_errors(self, self.tensors.values(), self.message)

    def is_intact(self) -> bool:
        try:
            status = os.fstat(self._descriptor)
            stamp = Stamp.of(status)
            if stamp == self._stamp:
                return True
            attributes = self._attributes_of(status)
            if self._was_written(stamp, attributes):
                return False
        except OSError:  # its disk is gone, or a network file system has dropped it
            return False
        self._stamp = stamp
        self._attributes = attributes
        return True

    def _was_written(self, stamp: Stamp, attributes: tuple[int, ...]) -> bool:
        """Tells a write from the other causes of a new stamp, such as `touch` or a backup that restores the atime."""
        if stamp.size != self._stamp.size:
            return True
        if self._checksum is None:
            return stamp.suggests_write(self._stamp)
        if attributes != self._attributes and not stamp.suggests_write(self._stamp):
            return False
        with os.fdopen(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest() != self._checksum

    def _attributes_of(self, status: os.stat_result) -> tuple[int, ...]:
        """Returns what deleting, replacing, linking, renaming, chmod and chown alter, along with the ctime."""
        try:
            at_its_path = os.path.samestat(status, self._path.stat())
        except OSError:
            at_its_path = False
        return at_its_path, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class MappedFiles:
    """The files behind a model's tensors. A write to one of them changes the weights under the running model."""

    def __init__(self) -> None:
        self._files: list[_MappedFile] = []
        self._fault: str | None = None
        self._due = 0.0

    def map(self, path: Path, checksum: str | None) -> dict[str, Tensor]:
        """Returns the tensors of a safetensors file."""
        file = _MappedFile(path, checksum)
        self._files.append(file)
        return file.tensors

    def check(self) -> None:
        """Raises DamagedModel once a file has been written to, and ever after, since caches hold what was read."""
        started = time.perf_counter()
        for file in self._files:
            if self._fault is None and not file.is_intact():
                self._fault = file.message
        if self._fault:
            raise DamagedModel(self._fault)
        now = time.perf_counter()
        self._due = now + min(_PAUSE_OVER_COST * (now - started), _LONGEST_PAUSE)

    def release_all_but(self, name: str) -> None:
        """Checks the other files a last time, and lets them be unmapped once their tensors are gone."""
        self.check()
        self._files = [file for file in self._files if file.name == name]

    def check_if_due(self) -> None:
        """Does `check` at least once a second. It is cheap enough to call for every token."""
        if time.perf_counter() >= self._due:
            self.check()
