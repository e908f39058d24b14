"""Where a checkpoint comes from: a folder, or a repository on the Hugging Face hub."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ling_edge.chat.files import CHAT_FILES
from ling_edge.errors import LingEdgeError, Setback
from ling_edge.format.architecture import Architecture
from ling_edge.format.manifest import MANIFEST
from ling_edge.progress import Progress
from ling_edge.quant.sources.checkpoint import read_config, source_architecture
from ling_edge.quant.sources.shards import INDEX


class Unreachable(Setback):
    """The hub did not answer."""


class Source(ABC):
    folder: Path  # holds config.json at once, and the rest after `fetch`
    label: str  # for people and the manifest, so never a private path

    @property
    def architecture(self) -> Architecture:
        return source_architecture(read_config(self.folder / "config.json"))

    @property
    def is_int4(self) -> bool:
        return is_int4_release(read_config(self.folder / "config.json"))

    @property
    @abstractmethod
    def revision(self) -> str:
        """Changes whenever the contents may have."""

    @property
    @abstractmethod
    def converted(self) -> bool:
        """Whether it is a ling-edge model already."""

    @property
    @abstractmethod
    def download(self) -> tuple[Path, int]:
        """Where `fetch` will write, and how many bytes."""

    @abstractmethod
    def fetch(self, progress: Progress, weights: bool = True) -> Path: ...

    @property
    def contents(self) -> str:
        """As `revision`, but where that can be told it changes only with the files that are read."""
        return self.revision

    @property
    def missing_shards(self) -> dict[str, int]:
        """The sizes of the weight files that `fetch` would download."""
        return {}

    def fetch_shard(self, name: str, folder: Path, progress: Progress) -> None:
        """One of those, into a folder of the caller's."""
        raise FileNotFoundError(name)

    def fetch_file(self, name: str) -> Path:
        return self.folder / name


class FolderSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.label = folder.resolve().name

    @property
    def revision(self) -> str:
        files = (path for path in sorted(self.folder.resolve().iterdir()) if path.is_file())
        return repr(
            [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files if is_needed(path.name)]
        )

    @property
    def converted(self) -> bool:
        # An unfinished conversion counts, so that loading it says what is wrong.
        return any(self.folder.glob(f"{MANIFEST}*")) or (self.folder / "ends.safetensors").exists()

    @property
    def download(self) -> tuple[Path, int]:
        return self.folder, 0

    def fetch(self, progress: Progress, weights: bool = True) -> Path:
        return self.folder


def is_int4_release(config: dict[str, Any]) -> bool:
    """As far as its config tells."""
    return "compressed-tensors" in str(config.get("quantization_config"))


def is_needed(file: str) -> bool:
    """Code and pickles are never fetched or read."""
    return file in ("config.json", INDEX, MANIFEST, *CHAT_FILES) or ("/" not in file and file.endswith(".safetensors"))


def locate(name: str | Path) -> Source:
    """A folder if one has this name, or else a hub id: owner/name, or owner/name@revision."""
    path = Path(name).expanduser()
    if path.is_dir():
        return FolderSource(path)
    if path.exists():
        raise LingEdgeError(f"{path} is a file. Give the folder that holds config.json and the safetensors weights.")
    if isinstance(name, str) and (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@(\S+))?", name, re.ASCII)):
        from ling_edge.quant.sources.hub import HubSource  # local models start without the hub client

        return HubSource(*match.groups())
    raise LingEdgeError(
        f"There is no folder {path}. Give a model's folder, or a hub id like inclusionAI/Ling-3.0-tiny."
    )
