"""Finds a model's files from the name and the hub options that `from_pretrained` was given."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ling_edge.chat.files import CHAT_FILES
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import MANIFEST, Manifest
from ling_edge.format.tensors import stored_files
from ling_edge.quant.sources.source import FolderSource

_DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
HUB_OPTIONS = (*_DOWNLOAD_OPTIONS, "subfolder")
Name = str | Path


def is_ling_edge_model(name: Name, options: Mapping[str, Any]) -> bool:
    """Says whether a folder or hub repository holds a converted model. Its config.json is the checkpoint's own."""
    subfolder = options.get("subfolder") or ""
    if Path(name).exists():
        return FolderSource(Path(name, subfolder)).converted
    try:
        return cached_file(name, MANIFEST, subfolder=subfolder, **_download_options(options)) is not None
    except (OSError, ValueError):  # if the name itself is at fault, transformers' own loader says so next
        return False


def local_folder(name: Name, options: Mapping[str, Any], weights: bool) -> Path:
    """Returns the model's folder, after downloading it if it is on the hub. Code is never downloaded."""
    subfolder = options.get("subfolder") or ""
    if Path(name).exists():
        return Path(name, subfolder)
    fetch: Callable[..., Any] = partial(cached_file, name, subfolder=subfolder, **_download_options(options))
    folder = Path(str(fetch(MANIFEST))).parent
    commit = folder.parts[-1 - len(Path(subfolder).parts)]  # the cache names a snapshot after it
    fetch = partial(fetch, revision=commit)
    fetch("config.json")
    for file in CHAT_FILES:
        fetch(file, _raise_exceptions_for_missing_entries=False)
    if weights:
        architecture = Manifest.read(folder).stored_architecture(read_json(folder / "config.json"))
        for file in stored_files(architecture):
            fetch(file)
    return folder


def _download_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
