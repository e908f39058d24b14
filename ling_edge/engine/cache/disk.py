"""Keeps snapshots of long prompts in files, so that they outlast the process.

A file is named by a hash of the model, the salt and the tokens that lead to it, and holds no tokens. Each whole page
has a file of its own, so that a later turn writes only what is new. A file that fails its checksum is deleted.
"""

import hashlib
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ling_edge.atomic import replacing
from ling_edge.engine.cache.prefix_cache import Snapshot
from ling_edge.engine.sequence import Sequence, Tokens
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import PAGE
from ling_edge.model.pool import Pool, host_empty, pages_for

_log = logging.getLogger(__name__)

_LAYOUT = 1  # of the files, and part of every name
_CHECKSUM_BYTES = 4
# A state takes as many bytes as a thousand tokens' pages or more, so few are written.
LEAST_LENGTH = 256
GAP = 1024
# The state after a prompt has its last token's hidden states too.
_STATE_NAME = re.compile(r"[0-9a-f]{32}-([1-9][0-9]{0,8})\.(?:state|prompt)")
_OWN_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+\.(?:state|prompt|page)(?:\..*\.partial)?")


class DiskCache:
    """The cache keeps its folder under a budget, by deleting the least recently used files of any model."""

    def __init__(self, folder: Path, budget: int, pool: Pool, model_identity: object) -> None:
        self._folder = folder
        self._budget = budget
        self._pool = pool
        self._identity = _LAYOUT, model_identity, pool.architecture, pool.mtp, pool.page_bytes
        self._has_warned = False
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
            self._make_room(0)
        except OSError as error:
            raise LingEdgeError(
                f"Prompts cannot be kept in {folder} ({error.strerror}). Set LING_EDGE_CACHE to a folder of your own."
            ) from None

    def load(self, sequence: Sequence, shared_pages: int) -> Snapshot | None:
        """Finds the longest state beyond the sequence's own, and reads its pages into those that are not shared."""
        if len(sequence.prompt) < LEAST_LENGTH:  # listing a full folder would cost a short request much of its time
            return None
        for length, path, had_cpu_share in self._states_of(sequence.prompt, sequence.extras.cache_salt):
            usable = sequence.can_resume(length, path.suffix == ".prompt") and not (sequence.exact and had_cpu_share)
            if usable and length > sequence.length:
                try:
                    return self._load(sequence, shared_pages, length, path, had_cpu_share)
                except OSError:
                    _delete(path)
        return None

    def offer(self, snapshot: Snapshot, is_landmark: bool) -> None:
        """Writes a snapshot that is far beyond those on disk, or one that other prompts are likely to end at."""
        length = len(snapshot.tokens)
        if length < LEAST_LENGTH:
            return
        stored = list(self._states_of(snapshot.tokens, snapshot.salt))
        stored_length = max((each for each, _, _ in stored), default=0)
        if length - stored_length < (1 if is_landmark else max(GAP, length // 16)):
            return
        try:
            self._save(snapshot, [path for _, path, _ in stored])
        except OSError as error:
            if not self._has_warned:
                _log.warning("A prompt could not be kept in %s (%s). Free some disk.", self._folder, error.strerror)
            self._has_warned = True

    def discard(self, sequence: Sequence) -> None:
        """Deletes all that the sequence's prompt could load."""
        salt = sequence.extras.cache_salt
        for length, path, had_cpu_share in self._states_of(sequence.prompt, salt):
            for each in [path, *self._page_paths(sequence.prompt[:length], salt, had_cpu_share)]:
                _delete(each)

    def _load(self, sequence: Sequence, shared_pages: int, length: int, path: Path, had_cpu_share: bool) -> Snapshot:
        pool = self._pool
        tokens = sequence.prompt[:length]
        salt = sequence.extras.cache_salt
        page_paths = self._page_paths(tokens, salt, had_cpu_share)
        for each in [path, *page_paths]:  # this also finds a missing one before any is read
            os.utime(each)
        page = pool.empty_page()
        for number in range(shared_pages, len(page_paths)):
            _read(page_paths[number], [page])
            pool.write_page(sequence.pages[number].index, page)
        state = host_empty(pool.states.shape[1:], pool.states.dtype)
        hidden_states = torch.empty(1, pool.architecture.hidden) if path.suffix == ".prompt" else None
        _read(path, [page, state, hidden_states])
        pool.write_page(sequence.pages[len(page_paths)].index, page)
        return Snapshot(tokens, salt, state, [], hidden_states, had_cpu_share)

    def _save(self, snapshot: Snapshot, earlier_states: list[Path]) -> None:
        pool = self._pool
        key = snapshot.tokens, snapshot.salt, snapshot.had_cpu_share
        page_paths = self._page_paths(*key)
        page_bytes = pool.page_bytes + _CHECKSUM_BYTES
        state_bytes = page_bytes + pool.state_bytes + 4 * pool.architecture.hidden
        if state_bytes + len(page_paths) * page_bytes > self._budget:
            return
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the user may have deleted it to forget the prompts
        # RAM serves the earlier states, a preamble's above all, so this is the only sign that they are still in use.
        for path in earlier_states:
            with suppress(FileNotFoundError):
                os.utime(path)
        missing = {path: page for path, page in zip(page_paths, snapshot.pages, strict=False) if not path.exists()}
        self._make_room(state_bytes + len(missing) * page_bytes, spared=set(page_paths))
        (stem,) = self._stems(*key, [len(snapshot.tokens)])
        suffix = "state" if snapshot.hidden_states is None else "prompt"
        last_page = pool.read_page(snapshot.pages[-1].index)
        # Rows that are not written yet may hold another conversation's. The MTP layer's cache is a row behind.
        last_row = (len(snapshot.tokens) - 1) % PAGE
        last_page[:, last_row + 1 :] = 0
        if pool.mtp:
            last_page[-1, last_row] = 0
        _write(self._folder / f"{stem}.{suffix}", [last_page, snapshot.recurrent_state, snapshot.hidden_states])
        # The pages are newer than every state that needs them, so they are deleted last.
        for path in reversed(page_paths):
            if path in missing:
                _write(path, [pool.read_page(missing[path].index)])
            else:
                os.utime(path)

    def _states_of(self, tokens: Tokens, salt: str) -> Iterator[tuple[int, Path, bool]]:
        """Yields the stored states that the tokens begin with, longest first, and whether each had a CPU's share."""
        names = set[str]()
        with suppress(OSError):
            names = {path.name for path in self._folder.iterdir()}
        lengths = {int(found[1]) for found in map(_STATE_NAME.fullmatch, names) if found}
        possible = sorted(length for length in lengths if length <= len(tokens))
        exact, shared = (self._stems(tokens, salt, had_cpu_share, possible) for had_cpu_share in (False, True))
        for length, *stems in reversed(list(zip(possible, exact, shared, strict=True))):
            for had_cpu_share, stem in enumerate(stems):
                for name in names & {f"{stem}.prompt", f"{stem}.state"}:
                    yield length, self._folder / name, bool(had_cpu_share)

    def _page_paths(self, tokens: Tokens, salt: str, had_cpu_share: bool) -> list[Path]:
        """Names all pages but the last. The MTP layer's rows of a page depend on one token more."""
        lengths = [(page + 1) * PAGE + 1 for page in range(pages_for(len(tokens)) - 1)]
        return [self._folder / f"{stem}.page" for stem in self._stems(tokens, salt, had_cpu_share, lengths)]

    def _stems(self, tokens: Tokens, salt: str, had_cpu_share: bool, lengths: Iterable[int]) -> Iterator[str]:
        """Yields the name of each prefix, for lengths in rising order."""
        digest = hashlib.sha256(ascii((self._identity, salt, had_cpu_share)).encode())
        done = 0
        for length in lengths:
            digest.update(tokens[done:length].tobytes())
            done = length
            yield f"{digest.hexdigest()[:32]}-{length}"

    def _make_room(self, size: int, spared: set[Path] | None = None) -> None:
        files = []
        for path in self._folder.iterdir():
            if _OWN_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process has deleted it
                    files.append((path.stat(), path))
        excess = sum(status.st_size for status, _ in files) + size - self._budget
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if excess > 0 and path not in (spared or ()):
                _delete(path)
                excess -= status.st_size


def _bytes_of(tensors: list[Tensor | None]) -> list[memoryview]:
    return [each.view(-1).view(torch.uint8).numpy().data for each in tensors if each is not None]


def _checksum(path: Path, parts: list[memoryview]) -> bytes:
    """It covers the name too, so that a file cannot pass for another."""
    checksum = zlib.crc32(path.name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)


def _write(path: Path, tensors: list[Tensor | None]) -> None:
    parts = _bytes_of(tensors)
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines([*parts, _checksum(path, parts)])


def _read(path: Path, tensors: list[Tensor | None]) -> None:
    parts = _bytes_of(tensors)
    with path.open("rb") as file:
        for part in parts:
            file.readinto(part)
        ending = file.read(_CHECKSUM_BYTES + 1)
    if ending != _checksum(path, parts):
        _delete(path)
        raise OSError(f"{path} is damaged.")


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
