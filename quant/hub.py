"""Checkpoints on the Hugging Face hub, kept in its client's cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST
from ling_edge.progress import Progress
from ling_edge.quant.source import Source, is_needed


class HubSource(Source):
    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        with self._explained():
            # This pins the commit, and is answered from the cache when the hub cannot be reached.
            self.folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
        self.label = f"{repository}@{self.revision}"

    @property
    def revision(self) -> str:
        return self.folder.name

    @property
    def converted(self) -> bool:
        return MANIFEST in self._missing or (self.folder / MANIFEST).exists()

    @property
    def download(self) -> tuple[Path, int]:
        return self.folder, sum(self._missing.values())

    def fetch(self, progress: Progress) -> Path:
        if self._missing:
            with self._explained():  # the client draws its own progress bar
                snapshot_download(self._repository, revision=self.revision, allow_patterns=list(self._missing))
        return self.folder

    @cached_property
    def _missing(self) -> dict[str, int]:
        """The sizes of the needed files that are not in the cache."""
        with self._explained():
            try:
                files = HfApi().model_info(self._repository, revision=self.revision, files_metadata=True).siblings
            except (HTTPError, OSError):
                if any(self.folder.glob("*.safetensors")):
                    return {}  # offline: reading the folder will name whatever it lacks
                raise
        needed = (file for file in files or [] if is_needed(file.rfilename))
        return {file.rfilename: file.size or 0 for file in needed if not (self.folder / file.rfilename).exists()}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._repository
        try:
            yield
        except GatedRepoError:
            raise LingEdgeError(f"{name} is gated. Ask for access on its hub page, then run `hf auth login`.") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise LingEdgeError(
                f"{name} is neither a folder nor a hub repository that you can read. Check the spelling; "
                "for a private one, run `hf auth login`."
            ) from None
        except RevisionNotFoundError:
            raise LingEdgeError(f"{name} has no such revision. Check what follows the @.") from None
        except RemoteEntryNotFoundError:
            raise LingEdgeError(f"{name} has no config.json. Use a safetensors release, not a GGUF one.") from None
        except (HTTPError, LocalEntryNotFoundError, ConnectionError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise LingEdgeError(
                f"{name} is not a folder, and downloading it failed ({cause}). Check the name and your connection, "
                "then try again: finished files are kept."
            ) from None
