"""Checkpoints on the Hugging Face hub, kept in its client's cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import tqdm

from ling_edge.errors import LingEdgeError, Setback
from ling_edge.format.manifest import MANIFEST
from ling_edge.progress import Progress, no_progress
from ling_edge.quant.sources.shards import INDEX, listed_tensors
from ling_edge.quant.sources.source import Source, Unreachable, is_needed

_LISTING_SECONDS = 15


class HubSource(Source):
    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._asked_for = revision
        self._files: list[RepoSibling] = []
        try:
            with self._explained():
                listing = HfApi().model_info(
                    repository, revision=revision, files_metadata=True, timeout=_LISTING_SECONDS
                )
                self._files = [file for file in listing.siblings or [] if is_needed(file.rfilename)]
                config = hf_hub_download(repository, "config.json", revision=listing.sha, tqdm_class=_silent_bar())
        except Unreachable:
            cached = try_to_load_from_cache(repository, "config.json", revision=revision)
            if not isinstance(cached, str) or not any(Path(cached).parent.glob("*.safetensors")):
                raise
            config = cached
            self._files = []
        self.folder = Path(config).parent  # the client names it after the commit
        self.label = f"{repository}@{self.revision}"

    @property
    def revision(self) -> str:
        return self.folder.name

    @property
    def converted(self) -> bool:
        return any(file.rfilename == MANIFEST for file in self._files) or (self.folder / MANIFEST).exists()

    @property
    def download(self) -> tuple[Path, int]:
        return self.folder, sum(file.size or 0 for file in self._files if not self._is_held(file))

    @property
    def contents(self) -> str:
        return repr(sorted((file.rfilename, _content_id(file)) for file in self._files) or self.revision)

    @property
    def missing_shards(self) -> dict[str, int]:
        return {file.rfilename: file.size or 0 for file in self._shards if not self._is_held(file)}

    @property
    def _shards(self) -> list[RepoSibling]:
        return [file for file in self._files if file.rfilename.endswith(".safetensors")]

    def fetch(self, progress: Progress, weights: bool = True) -> Path:
        if not self._files:
            return self.folder
        shards = self._shards
        self._download([file for file in self._files if file not in shards], no_progress)
        if (self.folder / INDEX).exists():
            listed = set(listed_tensors(self.folder).values())
            shards = [file for file in shards if file.rfilename in listed]
        self._download([file for file in shards if weights or self._is_held(file)], progress)
        if weights:
            with suppress(HTTPError, OSError):  # only now does the cache's branch move to this commit, for offline use
                hf_hub_download(self._repository, "config.json", revision=self._asked_for, tqdm_class=_silent_bar())
        return self.folder

    def fetch_shard(self, name: str, folder: Path, progress: Progress) -> None:
        self._download([file for file in self._files if file.rfilename == name], progress, folder)

    def _download(self, files: list[RepoSibling], progress: Progress, folder: Path | None = None) -> None:
        done, total = 0, sum(file.size or 0 for file in files if not self._is_held(file))

        def count(size: int) -> None:
            nonlocal done
            done += size
            progress("Downloading", done, total)

        with self._explained():
            # One by one on this thread: Ctrl-C does not reach the workers of snapshot_download.
            for name in (file.rfilename for file in files if not (self.folder / file.rfilename).exists()):
                bar = _silent_bar(count)
                hf_hub_download(self._repository, name, revision=self.revision, local_dir=folder, tqdm_class=bar)
        progress("Downloading", total, total)

    def fetch_file(self, name: str) -> Path:
        if not (self.folder / name).exists():
            with self._explained():
                hf_hub_download(self._repository, name, revision=self.revision, tqdm_class=_silent_bar())
        return self.folder / name

    def _is_held(self, file: RepoSibling) -> bool:
        """Under this commit, or by content under an earlier one."""
        blob = self.folder.parents[1] / "blobs" / _content_id(file)
        return (self.folder / file.rfilename).exists() or blob.exists()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._repository
        try:
            yield
        except GatedRepoError:
            raise Setback(f"{name} is gated. Ask for access on its hub page, then run `hf auth login`.") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise Setback(
                f"{name} is neither a folder nor a hub repository that you can read. Check the spelling; "
                "for a private one, run `hf auth login`."
            ) from None
        except RevisionNotFoundError:
            raise LingEdgeError(f"{name} has no such revision. Check what follows the @.") from None
        except RemoteEntryNotFoundError:
            raise LingEdgeError(f"{name} has no config.json. Use a safetensors release, not a GGUF one.") from None
        except (HTTPError, LocalEntryNotFoundError, ConnectionError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Unreachable(
                f"Fetching {name} from the hub failed ({cause}). Check your connection and try again: finished files "
                "are kept. If you meant a folder, there is none of that name."
            ) from None


def _content_id(file: RepoSibling) -> str:
    return str(file.lfs.sha256 if file.lfs else file.blob_id)


def _silent_bar(count: Callable[[int], None] = lambda size: None) -> type[tqdm]:
    """The client's own bars cover one file each, and show no time left."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            if initial:
                count(initial)

        def update(self, n: float | None = 1) -> None:
            count(int(n or 0))

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """With these two, a Xet download does not make a second bar that counts its bytes again."""

        set_transfer_postfix_str = update_transfer

    return Bar
