"""Finds a runnable model for whatever the user named, quantizing it into a cache folder on first use."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from ling_edge.atomic import replacing
from ling_edge.cache_folder import cache_path, cache_root
from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST, Manifest
from ling_edge.progress import Notify, Progress
from ling_edge.quant.output.small_files import SmallFiles
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source, Unreachable, hub_id, locate

_RECIPE = Recipe()
_INT4_RELEASES = {  # by hidden size
    1536: "inclusionAI/Ling-3.0-tiny-int4 (5.8 GB)",
    2560: "inclusionAI/Ling-3.0-flash-int4 (77 GB)",
}


def runnable_folder(name: str | Path, device: str | None, notify: Notify, progress: Progress) -> Path:
    """Returns a model folder for a folder or hub id. Without a device, nothing is converted."""
    on_hub = hub_id(name) is not None
    last = _last_used(str(name)) if on_hub else None  # its download may be long deleted
    try:
        source = locate(name, notify, progress, patient=last is None)
        if last and source.outage and not source.converted:
            raise source.outage
        folder = None if source.converted else _existing_conversion(source)
    except Unreachable as outage:
        if last is None:
            raise
        notify(f"{outage}\nMeanwhile this is the last conversion made: {Manifest.read(last).source}.")
        return last
    if source.converted:
        return _download(source, notify, progress)
    if folder is None:
        folder = _convert(source, device, notify, progress)
    if on_hub:
        _record_use(str(name), folder)
    return folder


def _existing_conversion(source: Source) -> Path | None:
    """Returns a folder with the source's own small files, if its weights have been converted under any name."""
    # Imported here, so that a ling-edge model's own folder starts without the 30 ms that filelock takes.
    from ling_edge.quant.output.reuse import find_fingerprint, renew_fingerprint, with_small_files

    folders = dict[str | None, Path]()
    for folder, manifest in _conversions():
        folders.setdefault(manifest.fingerprint, folder)
    fingerprint = find_fingerprint(folders, source, _RECIPE)
    if fingerprint is None:
        return None
    renew_fingerprint(folders[fingerprint], source, _RECIPE)
    return with_small_files(folders[fingerprint], SmallFiles.fetch(source), source.label, _readable(source.label))


def _unfinished_conversion(source: Source) -> Path | None:
    """Returns the folder in which a conversion of these weights was begun, under any name."""
    from ling_edge.quant.output.journal import Journal
    from ling_edge.quant.output.reuse import find_fingerprint

    for folder in sorted(cache_root().glob("*")):
        journal = Journal.load(folder)
        if journal and find_fingerprint(journal.sources, source, _RECIPE):
            return folder
    return None


def _download(source: Source, notify: Notify, progress: Progress) -> Path:
    folder, size = source.download
    if size:
        notify(f"Downloading {source.label}: {decimal(size)} into {folder}.")
    require_space((folder, size))
    return source.fetch(progress)


def _convert(source: Source, device: str | None, notify: Notify, progress: Progress) -> Path:
    if device is None:
        raise LingEdgeError(f"{source.label} is not quantized yet. Name a folder that `ling-edge quantize` wrote.")
    suffix = _RECIPE.fingerprint(source.identity)[:16]
    out = _unfinished_conversion(source) or cache_root() / f"{_readable(source.label)}-{suffix}"
    notify(_announcement(source, out))
    from ling_edge.quant.convert import quantize  # compiles the rounding kernel

    if device == "reference":  # the float32 twin would take days over the text
        device = "cpu"
    quantize(source, out, _RECIPE, progress, device=device, notify=notify)
    return out


def _conversions() -> Iterator[tuple[Path, Manifest]]:
    """Yields the finished conversions in the cache, newest first."""
    for path in sorted(cache_root().glob(f"*/{MANIFEST}"), key=os.path.getmtime, reverse=True):
        try:
            manifest = Manifest.read(path.parent)
        except (LingEdgeError, OSError):
            continue
        yield path.parent, manifest


def _record_use(name: str, folder: Path) -> None:
    """Notes which folder served a hub id, for the times when the hub cannot say what that id holds."""
    record = cache_path("hub-ids", name)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        with replacing(record) as partial:
            partial.write_bytes(os.fsencode(folder.relative_to(cache_root())))


def _last_used(name: str) -> Path | None:
    """Returns the folder that last served a hub id, or else the newest conversion that was made from it."""
    with suppress(OSError, ValueError):
        folder = cache_root() / os.fsdecode(cache_path("hub-ids", name).read_bytes())
        if (folder / MANIFEST).is_file():
            return folder
    prefix = name if "@" in name else f"{name}@"
    return next((folder for folder, manifest in _conversions() if str(manifest.source).startswith(prefix)), None)


def _readable(label: str) -> str:
    return re.sub(r"[^\w.-]", "-", label.partition("@")[0])


def _announcement(source: Source, out: Path) -> str:
    architecture = source.architecture
    hub_cache, size = source.download
    download = f"a download of {decimal(size)} into {hub_cache}" if size else "no download"
    text = (
        f"{source.label} will be quantized once. That needs {download}, and "
        f"{decimal(_RECIPE.weight_bytes(architecture))} of disk in {out} (LING_EDGE_CACHE moves it)."
    )
    if source.lists_int4:
        return text
    text += " Calibration takes minutes to hours; `ling-edge quantize --method fast` is quicker and less accurate."
    smaller = _INT4_RELEASES.get(architecture.hidden, " or ".join(_INT4_RELEASES.values()))
    return f"{text} Ling's official int4 release is under half the size of bf16, and works too: {smaller}."
