"""Finds a runnable model for whatever the user named, quantizing it into a cache folder on first use."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from ling_edge.cache_folder import cache_root
from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import FORMAT_VERSION, MANIFEST, Manifest
from ling_edge.progress import Notify, Progress
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source, Unreachable, locate

_INT4_RELEASES = {  # by hidden size
    1536: "inclusionAI/Ling-3.0-tiny-int4 (5.8 GB)",
    2560: "inclusionAI/Ling-3.0-flash-int4 (77 GB)",
}


def runnable_folder(name: str | Path, device: str | None, notify: Notify, progress: Progress) -> Path:
    """Without a device, nothing is converted."""
    try:
        source = locate(name)
        recipe = Recipe()
    except Unreachable:
        last = _last_conversion(str(name))  # the download may be long deleted, while its conversion still serves
        if last is None:
            raise
        folder, label = last
        notify(f"The hub cannot be reached, so this is the last conversion made: {label}.")
        return folder
    key = repr((source.revision, FORMAT_VERSION, recipe.experts.name, recipe.dense.name, recipe.method))
    cached = cache_root() / f"{_readable(source.label)}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if (cached / MANIFEST).exists():
        return cached
    fingerprint = recipe.fingerprint(source.contents)
    for path in cache_root().glob(f"{_readable(source.label)}-*/{MANIFEST}"):  # perhaps only the model card is new
        with suppress(LingEdgeError):
            if Manifest.read(path.parent).fingerprint == fingerprint:
                return path.parent
    if source.converted:
        if size := source.download[1]:
            notify(f"Downloading {source.label}: {decimal(size)}.")
        require_space(source.download)
        return source.fetch(progress)
    if device is None:
        raise LingEdgeError(f"{source.label} is not quantized yet. Name a folder that `ling-edge quantize` wrote.")
    notify(_announcement(source, recipe, cached))
    from ling_edge.quant.convert import quantize  # compiles the rounding kernel

    device = "cpu" if device == "reference" else device  # the twin would take days over the text
    quantize(source, cached, recipe, progress, device=device, notify=notify)
    return cached


def _last_conversion(hub_id: str) -> tuple[Path, str] | None:
    """Its folder, and the label of the revision that it was made from."""
    prefix = hub_id if "@" in hub_id else f"{hub_id}@"
    manifests = sorted(cache_root().glob(f"{_readable(hub_id)}-*/{MANIFEST}"), key=os.path.getmtime)
    for manifest in reversed(manifests):
        label = str(read_json(manifest).get("source"))
        if label.startswith(prefix):
            return manifest.parent, label
    return None


def _readable(label: str) -> str:
    return re.sub(r"[^\w.-]", "-", label.partition("@")[0])


def _announcement(source: Source, recipe: Recipe, cached: Path) -> str:
    architecture = source.architecture
    hub_cache, size = source.download
    download = f"a download of {decimal(size)} into {hub_cache.parents[1]}" if size else "no download"
    text = (
        f"{source.label} will be quantized once. That needs {download}, and "
        f"{decimal(recipe.weight_bytes(architecture))} of disk in {cached} (LING_EDGE_CACHE moves it)."
    )
    if source.is_int4:
        return text
    text += " Calibration takes minutes to hours; `ling-edge quantize --method fast` is quicker and less accurate."
    smaller = _INT4_RELEASES.get(architecture.hidden, " or ".join(_INT4_RELEASES.values()))
    return f"{text} Ling's official int4 release is under half the size of bf16, and works too: {smaller}."
