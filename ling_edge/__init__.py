"""Quantize Ling 3.0 and run it on one GPU or a CPU."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ling_edge.errors import DamagedModel, LingEdgeError
from ling_edge.progress import Notify, Progress, no_progress

if TYPE_CHECKING:
    from ling_edge.chat.model import Model

__all__ = ["MINIATURE", "DamagedModel", "LingEdgeError", "load"]

_log = logging.getLogger(__name__)

MINIATURE = Path(__file__).parent / "miniature"
"""A checkpoint in Ling 3.0's architecture and layout, trained on a toy dialogue. It is not Ling."""


def load(
    path: str | Path,
    device: str = "auto",
    *,
    bits: float | Literal["auto"] = "auto",
    method: Literal["calibrated", "fast", "quanto"] | None = None,
    context: int | None = None,
    gpu_memory: int | None = None,
    drafts: bool = True,
    snapshot_memory: int | None = None,
    cache_disk: int | None = None,
    parallel: int | None = None,
    notify: Notify = _log.warning,
    progress: Progress = no_progress,
    confirm: Callable[[str], bool] | None = None,
) -> "Model":
    """Opens a model folder or hub id. A checkpoint that is not quantized yet goes through the cache folder first.

    `device` is auto, cpu, cuda, or reference for the slow float32 twin of the kernels. `context`, in tokens, and
    `gpu_memory`, in bytes, are chosen to suit the machine unless they are given.
    `bits` is the size of a checkpoint's experts, from 2 to 4.5. With "auto" any earlier conversion serves, and a first
    one gets the largest size that keeps this machine off the disk. `method` is how it is rounded. With None a
    conversion by any method serves, and a first one is calibrated.
    `confirm` is called with a question before hours of converting or 50 GB of download. False stops the load.
    `drafts`, `snapshot_memory` and `cache_disk`, both in bytes, and `parallel`, the most replies at once, change only
    the speed.
    Raises DamagedModel if the model's files do not match their stored checksums.
    """
    # Imported here because torch takes a second, and `ling-edge --help` imports this package.
    from ling_edge.cache_use import claim
    from ling_edge.chat.files import ChatFiles
    from ling_edge.chat.model import Model
    from ling_edge.engine.cache.prefix_cache import SNAPSHOT_BYTES
    from ling_edge.format.folder import ModelFolder
    from ling_edge.offload.plan import checked_context
    from ling_edge.quant.cache import runnable_folder
    from ling_edge.runtime.devices import check_device
    from ling_edge.runtime.startup import Limits, start_engine

    check_device(device)
    notify = functools.cache(notify)  # a conversion chooses a device too
    snapshots = SNAPSHOT_BYTES if snapshot_memory is None else snapshot_memory
    limits = Limits(
        context,
        gpu_memory,
        binding=bool(context or gpu_memory),
        drafts=drafts,
        snapshot_bytes=snapshots,
        disk_bytes=cache_disk,
        parallel=parallel,
    )
    size = None if bits == "auto" else bits
    folder = ModelFolder(runnable_folder(path, device, notify, progress, limits, size, method, confirm))
    claim(folder.path, folder)
    checked_context(folder.architecture, context)  # before the files are read, which can take minutes
    folder.verify(notify, progress)
    files = ChatFiles(folder.path, folder.config)
    return Model(folder, files, start_engine(folder, device, limits, notify, progress))
