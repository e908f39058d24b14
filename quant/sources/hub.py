"""Checkpoints on the Hugging Face hub, kept in its client's cache."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ModelInfo,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import tqdm

from ling_edge.cache_use import claim, note_use
from ling_edge.disk_space import explain_full_disk
from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import remembered_checksums
from ling_edge.format.manifest import MANIFEST
from ling_edge.progress import Notify, Progress
from ling_edge.quant.sources.gguf import refuse_gguf_repository
from ling_edge.quant.sources.hub_failures import DOWNLOADING, FIRST_CONTACT, NO_RETRIES, NotTheHub, Patience, request
from ling_edge.quant.sources.shards import missing_shard
from ling_edge.quant.sources.source import Source, Unreachable, is_needed, is_stamped

_LISTING_SECONDS = 15
_LONGEST_TIMEOUT = 24 * 60 * 60  # seconds
_STAGE = "Downloading"
_SHA256 = re.compile("[0-9a-f]{64}")
_PAGE_OPENINGS = (b"<!doctype html", b"<html", b"<head", b"<script", b"<meta", b"<?xml")


class HubSource(Source):
    """Fetches one commit of a hub repository. If the hub cannot be reached, the last download stands in for it."""

    def __init__(
        self, repository: str, revision: str | None, notify: Notify, progress: Progress, patient: bool
    ) -> None:
        self._repository = repository
        self._asked_for = revision
        self._notify = notify
        self._progress = progress
        self._files: dict[str, RepoSibling] = {}  # those that are needed, by name; none when offline
        self._in_shared_store: dict[str, bool] = {}
        _bound_timeouts()
        try:
            self._open(FIRST_CONTACT if patient else NO_RETRIES)
        except Unreachable as outage:
            config = try_to_load_from_cache(repository, "config.json", revision=revision)
            if not isinstance(config, str) or not any(Path(config).parent.glob("*.safetensors")):
                raise
            self.outage = outage
            self.folder = Path(config).parent
            self._commit = self.folder.name
            self._files = {}
        self.label = f"{repository}@{self._commit}"
        claim(self.folder, self)

    def _open(self, patience: Patience) -> None:
        listing = request(self._list, self._repository, patience, self._notify)
        files = {file.rfilename: file for file in listing.siblings or []}
        refuse_gguf_repository(self._repository, files)
        if "config.json" not in files:
            raise LingEdgeError(f"{self._repository} has no config.json. Give a release of Ling 3.0 in safetensors.")
        self._commit = str(listing.sha)
        self._files = {name: file for name, file in files.items() if is_needed(name)}
        self.folder = self._download("config.json", patience=patience).parent

    def _list(self) -> ModelInfo:
        try:
            listing = HfApi().model_info(
                self._repository, revision=self._asked_for, files_metadata=True, timeout=_LISTING_SECONDS
            )
        except (JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise NotTheHub from None
        if not listing.sha:
            raise NotTheHub
        return listing

    @property
    def stamp(self) -> str:
        hashes = [(name, _listed_hash(file)) for name, file in self._files.items() if is_stamped(name)]
        if hashes and all(digest for _, digest in hashes):
            return repr(sorted(hashes))
        return repr(self._commit)  # names without hashes would match any repository of the same layout

    @property
    def converted(self) -> bool:
        return MANIFEST in self._files or (self.folder / MANIFEST).exists()

    @property
    def download(self) -> tuple[Path, int]:
        names = [*self._small_files, *self._shards]
        return hub_cache_folder(), sum(self._missing(names).values())

    @property
    def missing_shards(self) -> dict[str, int]:
        return self._missing(self._shards)

    def fetch(self, progress: Progress, weights: bool = True) -> Path:
        note_use(self.folder)
        if self.outage:
            return self.folder
        for name in self._small_files:
            self._download(name)
        skipped = {} if weights else self.missing_shards
        self._download_shards([name for name in self._shards if name not in skipped], progress)
        if weights:
            # The cache's branch, which offline use follows, moves to this commit only once all of it is there.
            bar = _silent_bar()
            move = partial(hf_hub_download, self._repository, "config.json", revision=self._asked_for, tqdm_class=bar)
            with suppress(LingEdgeError, OSError):
                request(move, self._repository, NO_RETRIES, self._notify)
        return self.folder

    def fetch_file(self, name: str) -> Path:
        return self._download(name) if name in self._files else self.folder / name

    def fetch_shard(self, name: str, folder: Path, progress: Progress) -> None:
        self._download_shards([name], progress, folder)

    @property
    def _small_files(self) -> list[str]:
        return [name for name in self._files if not name.endswith(".safetensors")]

    @cached_property
    def _shards(self) -> list[str]:
        """The weight files that are read. A repository may hold others, such as a second copy in one piece."""
        if self.converted or self.outage:
            return [name for name in self._files if name.endswith(".safetensors")]
        listed = sorted(set(self._tensor_files().values()))
        for name in listed:
            if name not in self._files:
                raise missing_shard(self.label, name)
        return listed

    def _content_ids(self, shards: list[str]) -> dict[str, str]:
        if self.outage and not all((self.folder / name).exists() for name in shards):
            raise self.outage
        names = shards if self.outage else self._shards  # which refuses a repository that lacks one
        etags = {name: self._etag(name) for name in names}
        # A mirror's own kind of ETag says nothing about the files of another repository.
        return {name: etag if _SHA256.fullmatch(etag) else f"{self._repository} {etag}" for name, etag in etags.items()}

    def _etag(self, name: str) -> str:
        """Returns the server's name for a shard's contents. On the hub that is their SHA-256."""
        listed = self._files.get(name)
        if listed and listed.lfs:
            return listed.lfs.sha256
        path = self.folder / name
        if path.is_symlink():  # the client names a blob after its ETag
            return path.readlink().name
        if self.outage:
            return remembered_checksums([path], self._progress)[path]

        def ask() -> str:
            """Some mirrors leave the hashes out of their listings."""
            url = hf_hub_url(self._repository, name, revision=self._commit)
            etag = get_hf_file_metadata(url, timeout=_LISTING_SECONDS).etag
            if not etag:
                raise NotTheHub
            return etag

        return request(ask, self._repository, DOWNLOADING, self._notify)

    def _missing(self, names: list[str]) -> dict[str, int]:
        return {name: self._files[name].size or 0 for name in names if not self._is_cached(name)}

    def _is_cached(self, name: str) -> bool:
        """Whether its bytes are on disk: for this commit, for another one, or for another repository."""
        digest = _listed_hash(self._files[name])
        if digest and (self.folder.parents[1] / "blobs" / digest).exists():
            return True
        return (self.folder / name).exists() or self._is_in_shared_store(name)

    def _is_in_shared_store(self, name: str) -> bool:
        """The store goes by Xet's hashes, which the listing lacks, so the client has to ask the hub for each file."""
        if not self._files[name].lfs or not (hub_cache_folder() / "blobs").is_dir():
            return False

        def ask() -> bool:
            return hf_hub_download(self._repository, name, revision=self._commit, dry_run=True).is_cached

        if name not in self._in_shared_store:
            self._in_shared_store[name] = request(ask, self._repository, DOWNLOADING, self._notify)
        return self._in_shared_store[name]

    def _download_shards(self, names: list[str], progress: Progress, folder: Path | None = None) -> None:
        """One by one on this thread, since Ctrl-C does not reach the workers of snapshot_download."""
        sizes = self._missing(names)
        total = sum(sizes.values())
        finished = 0

        def report(received: int) -> None:
            progress(_STAGE, finished + received, total)

        for name in names:
            self._download(name, folder, report)
            finished += sizes.get(name, 0)
        progress(_STAGE, total, total)

    def _download(
        self,
        name: str,
        folder: Path | None = None,
        report: Callable[[int], None] | None = None,
        patience: Patience = DOWNLOADING,
    ) -> Path:
        """Returns the file's path in `folder`, or else in the cache. One that is there already costs no request."""

        def attempt() -> Path:
            bar = _silent_bar(report)
            path = Path(
                hf_hub_download(self._repository, name, revision=self._commit, local_dir=folder, tqdm_class=bar)
            )
            if _is_web_page(path):
                _evict(path)
                raise NotTheHub
            return path

        cached = try_to_load_from_cache(self._repository, name, revision=self._commit)
        if isinstance(cached, str) and _is_web_page(Path(cached)):  # any program that shares the cache may leave one
            _evict(Path(cached))
        with explain_full_disk(folder or hub_cache_folder()):
            return request(attempt, self._repository, patience, self._notify)


def _bound_timeouts() -> None:
    """People set the client's timeouts to a huge number to mean "never", and connecting overflows beyond 24 days."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT)


def hub_cache_folder() -> Path:
    """The client keeps Xet's files in `blobs` directly under this folder, and others in their repository's folder."""
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def _listed_hash(file: RepoSibling) -> str | None:
    """For a file in large-file storage, as all shards are, this is the SHA-256 of its bytes."""
    return file.lfs.sha256 if file.lfs else file.blob_id


def _is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(256).removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith(_PAGE_OPENINGS)


def _evict(path: Path) -> None:
    """Removes a file from the cache together with its blob, to which the client would link it again."""
    if path.is_symlink():
        (path.parent / path.readlink()).unlink()
    path.unlink()


def _silent_bar(report: Callable[[int], None] | None = None) -> type[tqdm]:
    """A class for the client's progress bar that shows nothing, and tells `report` the bytes received so far."""

    class Bar(tqdm):
        """This bar counts the bytes and draws nothing."""

        def __init__(self, *arguments: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            self._received = initial

        def update(self, n: float | None = 1) -> None:
            self._received += int(n or 0)
            if report:
                report(self._received)

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """With these two, a Xet download does not make a second bar that counts its bytes again."""

        set_transfer_postfix_str = update_transfer

    return Bar
