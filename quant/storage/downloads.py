"""The downloads of Ling 3.0 in the hub client's cache, which other programs share."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo, scan_cache_dir

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.quant.sources.checkpoint import read_config, release_of
from ling_edge.quant.sources.hub import hub_cache_folder
from ling_edge.quant.sources.shards import listed_tensors
from ling_edge.quant.storage.entry import Entry, total_size


class Download(Entry):
    """A download is every revision that the cache holds of one repository: a checkpoint or a converted model."""

    def __init__(self, cache: HFCacheInfo, repository: CachedRepoInfo) -> None:
        self.name = repository.repo_id
        self.path = repository.repo_path
        self.description = f"a download in {self.path.parent}, which other programs may use too"
        self._cache = cache
        self._repository = repository
        snapshot = _newest_snapshot(repository)
        if not self._describe_model(snapshot):
            self.bits = _release(snapshot)

    @property
    def size(self) -> int:
        return self._repository.size_on_disk + self._partial_bytes

    @property
    def freeable(self) -> int:
        """Files that another repository shares stay."""
        return 0 if self.path.is_symlink() else self._deletion().expected_freed_size + self._partial_bytes

    @property
    def holds_weights(self) -> bool:
        return bool(self._partial_bytes) or any(self.path.glob("snapshots/*/*.safetensors"))

    @property
    def _partial_bytes(self) -> int:
        return total_size(self.path.glob("blobs/*.incomplete"))

    def _deletion(self) -> DeleteCacheStrategy:
        # The client finds revisions by their hashes alone, and a duplicated repository has the same ones.
        alone = replace(self._cache, repos=frozenset([self._repository]))
        return alone.delete_revisions(*(revision.commit_hash for revision in self._repository.revisions))

    def _delete(self) -> None:
        self._deletion().execute()
        if self.path.exists():  # the client only logs its failures
            raise LingEdgeError(f"Some of {self.path} could not be deleted. Check its permissions.")


def downloads() -> list[Download]:
    """Other models in the hub's cache are left out, and so is a repository of which only small files were fetched."""
    if not hub_cache_folder().is_dir():
        return []
    try:
        cache = scan_cache_dir(hub_cache_folder())
    except UnicodeDecodeError:
        raise LingEdgeError(
            f"A `refs` folder in {hub_cache_folder()} holds a file that is not text, such as the `._main` that macOS "
            "leaves on some disks. Delete that file, and try again."
        ) from None
    found = [Download(cache, repository) for repository in cache.repos if _is_ling(repository)]
    return sorted((download for download in found if download.holds_weights), key=lambda download: download.name)


def _is_ling(repository: CachedRepoInfo) -> bool:
    if repository.repo_type != "model" or not repository.revisions:
        return False
    try:
        Architecture.from_config(read_config(_newest_snapshot(repository) / "config.json"))
    except (LingEdgeError, OSError):
        return False
    return True


def _newest_snapshot(repository: CachedRepoInfo) -> Path:
    return max(repository.revisions, key=lambda revision: revision.last_modified).snapshot_path


def _release(snapshot: Path) -> str:
    try:
        return release_of(listed_tensors(snapshot))
    except (LingEdgeError, OSError):
        return ""
