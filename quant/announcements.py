"""What the user is told, and asked, before and after the long work of a first start."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.progress import Notify
from ling_edge.quant.duration import Cpu, conversion_seconds, describe_duration
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source, hub_id

Confirm = Callable[[str], bool]
"""Is called with a question, and returns whether the answer is yes."""

LONG_SECONDS = 2 * 60 * 60
LARGE_BYTES = 50_000_000_000
_NOTABLE_SECONDS = 5 * 60  # below this, a quicker method is not worth mentioning
_INT4_RELEASES = {  # by hidden size
    1536: "inclusionAI/Ling-3.0-tiny-int4 (5.8 GB)",
    2560: "inclusionAI/Ling-3.0-flash-int4 (77 GB)",
}


def announce_download(source: Source, notify: Notify, confirm: Confirm | None) -> None:
    """Announces the download of a model that is converted already. It raises if that is declined or cannot fit."""
    folder, size = source.download
    if size:
        notify(f"Downloading {source.label}: {decimal(size)} into {folder}.")
    require_space((folder, size))
    _require_consent(size, 0, confirm)


def announce_conversion(
    source: Source, out: Path, recipe: Recipe, on_gpu: bool, notify: Notify, confirm: Confirm | None
) -> None:
    """Says what is left to do of the conversion in `out`. It raises if that is much, and is declined."""
    architecture = source.architecture
    recipe = replace(recipe, from_int4=source.release == "int4")
    hub_cache, download_bytes = source.download
    download = f"a download of {decimal(download_bytes)} into {hub_cache}" if download_bytes else "no download"
    model_bytes = recipe.weight_bytes(architecture)
    text = (
        f"{source.label} will be quantized once. That needs {download}, and "
        f"{decimal(model_bytes)} of disk in {out} (LING_EDGE_CACHE moves it)."
    )
    if download_bytes and source.release != "int4":
        smaller = _INT4_RELEASES.get(architecture.hidden, " or ".join(_INT4_RELEASES.values()))
        text += f" Ling's official int4 release is a smaller download, and works too, with more error: {smaller}."
    notify(text)

    cpu = Cpu.installed()
    written_bytes = sum(path.stat().st_size for path in out.glob("layer-*.safetensors"))
    seconds = conversion_seconds(recipe, architecture, cpu) * max(1 - written_bytes / model_bytes, 0)
    work = "the rest of the conversion" if written_bytes else "the conversion"
    text = f"As a rough estimate, {work} takes {describe_duration(seconds)} on this machine's CPU"
    text += ", after the download." if download_bytes else "."
    if on_gpu:
        text += " It will use the GPU if that has room, which should be quicker but has not been timed."
    fast_seconds = conversion_seconds(replace(recipe, method="fast"), architecture, cpu)
    if recipe.method == "calibrated" and seconds > max(fast_seconds, _NOTABLE_SECONDS):
        text += f" --method fast takes {describe_duration(fast_seconds)}, and is less accurate."
    notify(f"{text} If it is stopped, the same command goes on from the last finished layer.")
    _require_consent(download_bytes, seconds, confirm)


def announce_spare_download(source: Source, notify: Notify) -> None:
    """After a conversion, says how much deleting the source's download would free."""
    repository = hub_id(source.label)
    if repository is None:
        return
    from ling_edge.quant.storage.downloads import downloads  # local models start without the hub client

    try:
        kept = downloads()
    except (LingEdgeError, OSError):  # a fault in another program's download must not keep the model from starting
        return
    for download in kept:
        if download.name == repository[1] and download.freeable:
            notify(
                f"The model runs without its download, so `ling-edge rm {download.name}` can free "
                f"{decimal(download.freeable)}. `eval` or another size would download it again."
            )


def _require_consent(download_bytes: int, seconds: float, confirm: Confirm | None) -> None:
    costs = []
    if download_bytes >= LARGE_BYTES:
        costs.append(f"a download of {decimal(download_bytes)}")
    if seconds >= LONG_SECONDS:
        costs.append(f"{describe_duration(seconds)} of work on the CPU")
    if costs and confirm and not confirm(f"This takes {' and '.join(costs)}. Go ahead?"):
        raise LingEdgeError("Stopped before the work began. To go ahead, run the command again and answer yes.")
